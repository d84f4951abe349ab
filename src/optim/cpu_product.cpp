#include "optim/cpu_product.h"

#include <ATen/ExpandUtils.h>
#include <ATen/cpu/Utils.h>
#include <c10/util/env.h>

#include "diagnostics/require.h"
#include "optim/devices.h"
#include "optim/layout.h"

namespace ampengine::detail {
namespace {

struct Needs {
  bool own_fp32;
  bool fp16;
  bool bf16;
};

Needs find_needs() {
  const std::string wanted = c10::utils::get_env("AMPENGINE_CPU_16BIT").value_or("");
  if (!wanted.empty()) {
    require(wanted == "widen" || wanted == "native", "ampengine: AMPENGINE_CPU_16BIT is \"", wanted,
            "\"; choose widen or native");
    const bool ours = wanted == "widen";
    return {.own_fp32 = ours, .fp16 = ours, .bf16 = ours};
  }
  const auto capabilities = at::cpu::get_cpu_capabilities();
  const auto has = [&](const char* name) {
    const auto found = capabilities.find(name);
    return found != capabilities.end() && found->second.isBool() && found->second.toBool();
  };
  return {.own_fp32 = has("sse4a"),  // an extension that only AMD has
          .fp16 = !has("amx_fp16") && !has("avx512_fp16") && !has("fp16_arith"),
          .bf16 = !has("amx_bf16") && !has("avx512_bf16") && !has("bf16")};
}

const Needs& needs() {
  static const Needs found = find_needs();
  return found;
}

bool is_readable(const at::Tensor& tensor) {
  return tensor.numel() > 0 && !tensor.is_neg() && !tensor._is_zerotensor();
}

}  // namespace

bool cpu_needs_widening(c10::ScalarType dtype) {
  return dtype == at::kHalf ? needs().fp16 : dtype == at::kBFloat16 && needs().bf16;
}

bool cpu_prefers_own_product(c10::ScalarType dtype) {
  return &cpu_instruction_set() != &kernels::cpu::kPortable &&
         (dtype == at::kFloat ? needs().own_fp32 : cpu_needs_widening(dtype));
}

kernels::cpu::Matrix matrix_of(const at::Tensor& tensor) {
  return {.data = const_cast<void*>(tensor.const_data_ptr()),  // only `out` is written
          .dtype = dtype_of(tensor),
          .row_stride = tensor.stride(-2),
          .column_stride = tensor.stride(-1),
          .batch_stride = tensor.dim() == 3 ? tensor.stride(0) : 0};
}

at::DimVector ProductOperands::out_shape() const {
  at::DimVector shape(a.sizes());
  shape.back() = b.size(-1);
  return shape;
}

bool ProductOperands::fit_kernel(std::int64_t dimensions) const {
  return a.dim() == dimensions && b.dim() == dimensions && a.size(-1) == b.size(-2) &&
         (dimensions == 2 || a.size(0) == b.size(0)) && is_readable(a) && is_readable(b) &&
         alpha != 0 &&  // then BLAS does not read a and b, and so ignores their NaNs
         (!addend.defined() ||
          (is_readable(addend) && at::is_expandable_to(addend.sizes(), out_shape())));
}

void cpu_product(const ProductOperands& operands, const at::Tensor& out) {
  kernels::cpu::Product product{.a = matrix_of(operands.a),
                                .b = matrix_of(operands.b),
                                .out = matrix_of(out),
                                .rows = out.size(-2),
                                .columns = out.size(-1),
                                .depth = operands.a.size(-1),
                                .batches = out.dim() == 3 ? out.size(0) : 1,
                                .alpha = static_cast<float>(operands.alpha),
                                .beta = static_cast<float>(operands.beta)};
  product.out.data = out.mutable_data_ptr();
  if (operands.addend.defined() && operands.beta != 0) {
    product.addend = matrix_of(operands.addend.expand(out.sizes()));
  }
  kernels::cpu::matmul(cpu_instruction_set(), libtorch_threads(), product);
}

}  // namespace ampengine::detail
