#pragma once

#include <ATen/core/Tensor.h>

#include <initializer_list>
#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

#include "ampengine/amp/autocast.h"
#include "ampengine/diagnostics/profiler.h"

namespace torch::nn {
class Module;
}

namespace ampengine::detail {

/// How a wrapper runs its forward.
struct ForwardMode {
  std::optional<c10::ScalarType> dtype;  ///< Checked; unset for no autocast.
  bool fast_cpu_matmul = false;
  std::optional<c10::ScalarType> matmul_dtype = std::nullopt;
};

/// Throws what a forward of the model in this mode would throw for its `matmul_dtype`.
void check_mode(const ForwardMode& mode, const torch::nn::Module& model, const char* call);

/// `Autocast` for several types of device at once.
class AutocastScopes {
 public:
  AutocastScopes(const std::vector<c10::DeviceType>& devices, const ForwardMode& mode);
  ~AutocastScopes();
  AutocastScopes(const AutocastScopes&) = delete;
  AutocastScopes& operator=(const AutocastScopes&) = delete;

 private:
  void close();

  ProfileScope phase_{"forward"};
  std::vector<std::unique_ptr<Autocast>> scopes_;
  std::optional<WideningScope> outer_widening_;
};

/// The device types of the model's parameters. Where it has none, or is null, those of the
/// arguments that are not null; failing that, the CPU.
std::vector<c10::DeviceType> device_types(const torch::nn::Module* model,
                                          std::initializer_list<const at::Tensor*> arguments);

template <class T>
const at::Tensor* if_tensor(const T& value) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    return &value;
  } else {
    return nullptr;
  }
}

class BufferWatch;
std::shared_ptr<BufferWatch> watch_buffers(std::shared_ptr<torch::nn::Module> model);
/// Warns, at the first evaluation after training, about buffers that stopped being finite.
void note_forward(BufferWatch& watch);

}  // namespace ampengine::detail
