// Kernels for 16-bit operators that take much of a small network's time. They sit below autograd,
// so backward stays LibTorch's. See hooks/widening.h.
#include <ATen/native/Pool.h>

#include "hooks/widening.h"
#include "ops/kernel_op.h"

namespace ampengine::detail::widening {
namespace {

bool is_dense_and_narrow(const at::Tensor& x) {
  return is_ordinary_cpu_tensor(x) && is_narrow(x) && is_plain(x) && x.numel() > 0;
}

struct Tanh : Always {
  static bool applies(const Operands& /*operands*/, const at::Tensor& x) {
    return is_dense_and_narrow(x);
  }
  static at::Tensor shortcut(const at::Tensor& x) {
    at::Tensor y = empty_output(x.sizes(), x.strides(), x.scalar_type());
    over_pieces(x, [&](const Piece& piece) {
      cpu_instruction_set().tanh(piece.dtype, piece.of(x), piece.of(y), piece.size);
    });
    return y;
  }
};

class MaxPool : public Always {
 public:
  static bool applies(const Operands& /*operands*/, const at::Tensor& x, const auto&... settings) {
    return is_dense_and_narrow(x) && x.dim() == 4 && x.is_contiguous() &&
           x.suggest_memory_format() == at::MemoryFormat::Contiguous &&
           axis(x, 0, settings...).outputs > 0 && axis(x, 1, settings...).outputs > 0;
  }

  static std::tuple<at::Tensor, at::Tensor> shortcut(const at::Tensor& x, const auto&... settings) {
    const kernels::cpu::PoolAxis rows = axis(x, 0, settings...);
    const kernels::cpu::PoolAxis columns = axis(x, 1, settings...);
    const at::Tensor y =
        empty_output({x.size(0), x.size(1), rows.outputs, columns.outputs}, x.scalar_type());
    const at::Tensor indices = empty_output(y.sizes(), at::kLong);
    const std::int64_t inputs = x.size(2) * x.size(3);
    const std::int64_t outputs = y.size(2) * y.size(3);
    const kernels::Dtype dtype = dtype_of(x);
    auto* const from = address_of<kernels::BF16>(x);
    auto* const to = address_of<kernels::BF16>(y);
    auto* const places = address_of<std::int64_t>(indices);
    kernels::cpu::share_out(
        libtorch_threads(), x.size(0) * x.size(1), 1 + kernels::kChunkSize / inputs,
        [&](std::int64_t begin, std::int64_t end) {
          for (std::int64_t i = begin; i < end; ++i) {
            cpu_instruction_set().max_pool(
                {dtype, rows, columns, from + i * inputs, to + i * outputs, places + i * outputs});
          }
        });
    return {y, indices};
  }

 private:
  /// It has no outputs if the call is invalid, or is left to LibTorch.
  static kernels::cpu::PoolAxis axis(const at::Tensor& x, std::size_t dim, at::IntArrayRef windows,
                                     at::IntArrayRef strides, at::IntArrayRef paddings,
                                     at::IntArrayRef dilations, bool ceil_mode) {
    constexpr std::int64_t kLargest = 1 << 14;  // so that a plane's places fit an int
    const auto read = [&](at::IntArrayRef list) {
      const std::int64_t value = list.size() == 1 ? list[0] : list.size() == 2 ? list[dim] : -1;
      return value > kLargest ? -1 : static_cast<int>(std::max<std::int64_t>(value, -1));
    };
    const int inputs = read(x.sizes().slice(2));
    const int window = read(windows);
    const int stride = strides.empty() ? window : read(strides);
    const int padding = read(paddings);
    if (std::min({inputs, window, stride}) < 1 || padding < 0 || padding > window / 2 ||
        read(dilations) != 1)
      return {};
    return {inputs, at::native::pooling_output_shape(inputs, window, padding, stride, 1, ceil_mode),
            window, stride, padding};
  }
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
AMPENGINE_BELOW_AUTOGRAD(library) {
  add<Tanh, at::_ops::tanh>(library);
  add<MaxPool, at::_ops::max_pool2d_with_indices>(library);
}

}  // namespace
}  // namespace ampengine::detail::widening
