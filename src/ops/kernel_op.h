// What the operators with kernels of our own share.
#pragma once

#include <ATen/autocast_mode.h>
#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "hooks/operator_watch.h"
#include "runtime/devices.h"
#include "runtime/layout.h"

namespace ampengine::detail {

/// The dtype to which autocast would cast this floating-point tensor for a matmul.
inline c10::ScalarType type_under_autocast(const at::Tensor& tensor) {
  const c10::DeviceType device = tensor.device().type();
  const bool casts = tensor.scalar_type() != at::kDouble &&
                     at::autocast::is_autocast_available(device) &&
                     at::autocast::is_autocast_enabled(device);
  return casts ? at::autocast::get_autocast_dtype(device) : tensor.scalar_type();
}

/// 64 bits from LibTorch's default generator, so that seeding or restoring it covers our masks too.
/// They are drawn by an operator, which an activation checkpoint sees.
inline std::int64_t draw_seed() {
  return *at::empty({}, at::kLong)
              .random_(INT64_MIN, std::optional<std::int64_t>())
              .const_data_ptr<std::int64_t>();
}

/// These two pass an undefined tensor on.
inline at::Tensor dense(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.resolve_neg().contiguous() : tensor;
}
inline at::Tensor dense_fp32(const at::Tensor& tensor) {
  return tensor.defined() ? dense(tensor.to(at::kFloat)) : tensor;
}

/// The tensor, or a copy, with a stride of 1 in its last dimension.
inline at::Tensor with_dense_rows(const at::Tensor& tensor) {
  return tensor.stride(-1) == 1 ? tensor.resolve_neg() : plain_copy(tensor, tensor.scalar_type());
}

/// An optional input of an autograd function, which cannot take an undefined tensor.
inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

/// For kernels, which take inputs and outputs alike. Null for an undefined tensor.
template <class T = void>
T* address_of(const at::Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(const_cast<void*>(tensor.const_data_ptr())) : nullptr;
}

/// Tells an activation checkpoint about the tensors among these. It sees what LibTorch's operators
/// read, but not what our kernels do.
void note_reads(const auto&... arguments) {
  const auto note = []<class T>(const T& argument) {
    if constexpr (std::is_same_v<T, at::Tensor>) {
      OperatorWatch::note_read(argument);
    } else if constexpr (std::is_same_v<T, std::optional<at::Tensor>>) {
      if (argument) OperatorWatch::note_read(*argument);
    }
  };
  (note(arguments), ...);
}

/// If not, an operator should do without an autograd node, which takes longer than a small layer.
bool needs_history(const auto&... inputs) {
  return at::GradMode::is_enabled() && ((inputs.defined() && inputs.requires_grad()) || ...);
}

/// For fp32 sums of a gradient of this type. They are rounded to fp16, so that an overflow becomes
/// inf and the scaler skips the step, as it does for a matmul's.
inline at::Tensor as_product_gradient(const at::Tensor& sums, c10::ScalarType dtype) {
  return dtype == at::kHalf ? sums.to(at::kHalf) : sums;
}

/// The autograd function of a `Kernel` that has a `forward`, with one result, and a `backward`.
/// Like LibTorch's own nodes, and unlike custom functions, it passes an undefined gradient on as
/// one, so that a parameter behind a stopped gradient gets no `.grad` and is not updated.
template <class Kernel>
struct LikeBuiltIn : torch::autograd::Function<LikeBuiltIn<Kernel>> {
  template <class... Args>
  static at::Tensor forward(torch::autograd::AutogradContext* context, Args&&... args) {
    static_assert(sizeof...(Args) <= kMostInputs);
    context->set_materialize_grads(false);
    note_reads(args...);
    return Kernel::forward(context, std::forward<Args>(args)...);
  }

  /// The kernel may leave out the undefined gradients of its last inputs.
  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& grads) {
    std::vector<at::Tensor> result;
    if (grads[0].defined()) result = Kernel::backward(context, grads);
    result.resize(kMostInputs);  // autograd drops the surplus
    return result;
  }

  static constexpr std::size_t kMostInputs = 7;
};

/// Uninitialised CPU tensors, for a kernel to fill.
at::Tensor empty_output(at::IntArrayRef sizes, c10::ScalarType type,
                        at::MemoryFormat format = at::MemoryFormat::Contiguous);
at::Tensor empty_output(at::IntArrayRef sizes, at::IntArrayRef strides, c10::ScalarType type);
/// An uninitialised result on the device of `other`.
at::Tensor empty_beside(const at::Tensor& other, at::IntArrayRef sizes, c10::ScalarType type);

/// A sum over rows is cut into parts of this many, whatever the number of CPU threads.
std::int64_t rows_in_partial_sum(std::int64_t rows, std::int64_t width);
/// `matrix.sum(0)` in fp32, for a CPU matrix that is not empty.
at::Tensor sum_of_rows(const at::Tensor& matrix);

/// The same operator composed of LibTorch's operators, for fp32 inputs.
using PlainForm = c10::function_ref<at::Tensor(const std::vector<at::Tensor>& inputs)>;
/// A backward for what kernels cannot do, `create_graph` above all: it runs the plain form again,
/// and lets autograd differentiate that. Inputs may be undefined.
std::vector<at::Tensor> differentiate(std::vector<at::Tensor> inputs, const at::Tensor& grad_output,
                                      PlainForm plain_form);

/// One chunk of dense tensors that have the same size and order in memory.
struct Piece {
  kernels::Dtype dtype;
  std::int64_t chunk;
  std::int64_t size;

  [[nodiscard]] void* of(const at::Tensor& tensor) const {
    return static_cast<std::byte*>(address_of(tensor)) +
           chunk * kernels::kChunkSize * tensor.element_size();
  }
};

/// Calls `body(piece)` for each chunk of `x`, on all threads.
void over_pieces(const at::Tensor& x, const auto& body) {
  const kernels::Dtype dtype = dtype_of(x);
  kernels::cpu::share_out(
      libtorch_threads(), kernels::chunks_in(x.numel()), 2,
      [&](std::int64_t begin, std::int64_t end) {
        for (std::int64_t chunk = begin; chunk < end; ++chunk) {
          body(Piece{dtype, chunk,
                     std::min(kernels::kChunkSize, x.numel() - chunk * kernels::kChunkSize)});
        }
      });
}

}  // namespace ampengine::detail
