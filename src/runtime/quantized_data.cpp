#include "runtime/quantized_data.h"

#include <ATen/TensorOperators.h>
#include <ATen/TracerMode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include "runtime/devices.h"
#include "runtime/layout.h"

namespace ampengine::detail {

at::Tensor dequantized_by_aten(const at::Tensor& data, std::int64_t columns, c10::ScalarType type) {
  using kernels::cpu::kScaleBytes;
  const at::Tensor scales =
      data.slice(2, 0, kScaleBytes).clone(at::MemoryFormat::Contiguous).view(at::kBFloat16);
  const at::Tensor codes = data.slice(2, kScaleBytes);
  const at::Tensor levels =
      bits_of(data) == 8 ? codes.view(at::kChar).to(at::kFloat)
                         : kernels::cpu::level_of(
                               at::cat({codes & 15, codes.__rshift__(4)}, 2).to(at::kFloat) - 8);
  return levels.mul_(scales).flatten(1).slice(1, 0, columns).to(type).contiguous();
}

at::Tensor dequantized(const at::Tensor& data, std::int64_t columns, c10::ScalarType type) {
  const at::tracer::impl::NoTracerDispatchMode untraced;  // a trace keeps the result as a constant
  if (!data.is_cpu() || type == at::kDouble) return dequantized_by_aten(data, columns, type);
  at::Tensor out = at::empty({data.size(0), columns}, data.options().dtype(type));
  const kernels::cpu::QuantizedMatrix from = quantized_matrix(data);
  const kernels::cpu::Matrix to{out.mutable_data_ptr(), dtype_of(out), columns, 1};
  kernels::cpu::share_out(libtorch_threads(), data.size(0), 1 + kernels::kChunkSize / columns,
                          [&](std::int64_t begin, std::int64_t end) {
                            for (std::int64_t row = begin; row < end; ++row)
                              cpu_instruction_set().dequantize(
                                  from, {0, row, 1, 0, static_cast<int>(columns)},
                                  {to.from(row, 0).data, to.dtype});
                          });
  return out;
}

}  // namespace ampengine::detail
