#include "ampengine/amp/forward_scope.h"

#include <algorithm>

#include "hooks/module_parameters.h"
#include "hooks/widening_scope.h"

namespace ampengine::detail {
namespace {

void add_device(const at::Tensor& tensor, std::vector<c10::DeviceType>& types) {
  if (!tensor.defined() || tensor.is_meta()) return;
  const c10::DeviceType type = tensor.device().type();
  if (std::ranges::find(types, type) == types.end()) types.push_back(type);
}

}  // namespace

void check_mode(const ForwardMode& mode, const torch::nn::Module& model, const char* call) {
  for (const c10::DeviceType device : device_types(&model, {}))
    check_matmul_dtype(mode.matmul_dtype, mode.dtype, device, call);
}

AutocastScopes::AutocastScopes(const std::vector<c10::DeviceType>& devices,
                               const ForwardMode& mode) {
  scopes_.reserve(devices.size());
  try {
    for (const auto device : devices)
      scopes_.push_back(
          std::make_unique<Autocast>(device, mode.dtype, AutocastOptions{mode.matmul_dtype}));
    if (mode.fast_cpu_matmul) outer_widening_ = enter_widening(true);
  } catch (...) {
    close();
    throw;
  }
}

AutocastScopes::~AutocastScopes() { close(); }

// Scopes must end in reverse order, but a vector would destroy the first one first.
void AutocastScopes::close() {
  if (outer_widening_) leave_widening(*outer_widening_);
  while (!scopes_.empty()) scopes_.pop_back();
}

std::vector<c10::DeviceType> device_types(const torch::nn::Module* model,
                                          std::initializer_list<const at::Tensor*> arguments) {
  std::vector<c10::DeviceType> types;
  if (model != nullptr)
    for_each_parameter(*model, [&](const at::Tensor& parameter) { add_device(parameter, types); });
  if (!types.empty()) return types;
  for (const at::Tensor* argument : arguments) {
    if (argument != nullptr) add_device(*argument, types);
  }
  if (types.empty()) types.push_back(c10::kCPU);
  return types;
}

}  // namespace ampengine::detail
