#include "runtime/gemm.h"

#include <ATen/ExpandUtils.h>
#include <ATen/cpu/Utils.h>

#include <algorithm>

#include "ampengine/diagnostics/kernel_info.h"
#include "runtime/devices.h"
#include "runtime/layout.h"

namespace ampengine::detail {
namespace {

struct Processor {
  bool is_amd;
  bool has_fp16_unit;
  bool has_bf16_unit;
};

const Processor& processor() {
  static const Processor found = [] {
    const auto capabilities = at::cpu::get_cpu_capabilities();
    const auto has = [&](const char* name) {
      const auto item = capabilities.find(name);
      return item != capabilities.end() && item->second.isBool() && item->second.toBool();
    };
    return Processor{.is_amd = has("sse4a"),  // an extension that only AMD has
                     .has_fp16_unit = has("amx_fp16") || has("avx512_fp16") || has("fp16_arith"),
                     .has_bf16_unit = has("amx_bf16") || has("avx512_bf16") || has("bf16")};
  }();
  return found;
}

bool is_readable(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.numel() > 0 && !tensor.is_neg() &&
         !tensor._is_zerotensor();
}

}  // namespace

bool cpu_needs_widening(c10::ScalarType dtype) {
  if (dtype != at::kHalf && dtype != at::kBFloat16) return false;
  if (forced_16_bit_mode() != Forced16Bit::kNo) return forced_16_bit_mode() == Forced16Bit::kWiden;
  return !(dtype == at::kHalf ? processor().has_fp16_unit : processor().has_bf16_unit);
}

Gemm choose_gemm(c10::ScalarType dtype, std::int64_t rows, std::int64_t depth,
                 std::int64_t columns) {
  const kernels::cpu::InstructionSet& set = cpu_instruction_set();
  const bool has_wide_vectors = &set != &kernels::cpu::kPortable;
  // Without 16-bit instructions, LibTorch's 16-bit matmuls are up to 100 times slower than fp32.
  if (cpu_needs_widening(dtype)) return has_wide_vectors ? Gemm::kOwn : Gemm::kLibTorchInFp32;
  // MKL, and oneDNN with AMX, are tuned for Intel's processors. On AMD's our kernel is faster.
  const bool contested = forced_16_bit_mode() == Forced16Bit::kNo
                             ? processor().is_amd
                             : forced_16_bit_mode() == Forced16Bit::kWiden;
  if (!contested || !has_wide_vectors) return Gemm::kLibTorch;
  constexpr std::int64_t kShortestSide = 16;  // below this, a register block is mostly padding
  if (std::min(depth, columns) < kShortestSide) return Gemm::kLibTorch;
  const bool on_unit = dtype == at::kBFloat16 && set.has_bf16_unit && rows >= kShortestSide;
  return dtype == at::kFloat || on_unit ? Gemm::kOwn : Gemm::kLibTorch;
}

Gemm choose_gemm(const GemmOperands& operands, std::int64_t dimensions) {
  const at::Tensor& a = operands.a;
  if (operands.fit_kernel(dimensions))
    return choose_gemm(a.scalar_type(), a.size(-2), a.size(-1), operands.b.size(-1));
  return c10::isReducedFloatingType(a.scalar_type()) ? Gemm::kLibTorchInFp32 : Gemm::kLibTorch;
}

kernels::cpu::Matrix matrix_of(const at::Tensor& tensor) {
  return {.data = const_cast<void*>(tensor.const_data_ptr()),  // only `out` is written
          .dtype = dtype_of(tensor),
          .row_stride = tensor.stride(-2),
          .column_stride = tensor.stride(-1),
          .batch_stride = tensor.dim() == 3 ? tensor.stride(0) : 0};
}

at::DimVector GemmOperands::out_shape() const {
  at::DimVector shape(a.sizes());
  shape.back() = b.size(-1);
  return shape;
}

bool GemmOperands::fit_kernel(std::int64_t dimensions) const {
  return a.dim() == dimensions && b.dim() == dimensions && a.size(-1) == b.size(-2) &&
         (dimensions == 2 || a.size(0) == b.size(0)) && is_readable(a) && is_readable(b) &&
         alpha != 0 &&  // then BLAS does not read a and b, and so ignores their NaNs
         (!addend.defined() ||
          (is_readable(addend) && at::is_expandable_to(addend.sizes(), out_shape())));
}

void cpu_gemm(const GemmOperands& operands, const at::Tensor& out) {
  kernels::cpu::GemmProblem gemm{.a = matrix_of(operands.a),
                                 .b = matrix_of(operands.b),
                                 .out = matrix_of(out),
                                 .rows = out.size(-2),
                                 .columns = out.size(-1),
                                 .depth = operands.a.size(-1),
                                 .batches = out.dim() == 3 ? out.size(0) : 1,
                                 .alpha = static_cast<float>(operands.alpha),
                                 .beta = static_cast<float>(operands.beta),
                                 .overflows_as_fp16 = operands.overflows_as_fp16};
  gemm.out.data = out.mutable_data_ptr();
  if (operands.addend.defined() && operands.beta != 0) {
    gemm.addend = matrix_of(operands.addend.expand(out.sizes()));
  }
  kernels::cpu::matmul(cpu_instruction_set(), libtorch_threads(), gemm);
}

}  // namespace ampengine::detail

namespace ampengine {

std::string describe_kernels(c10::Device device, c10::ScalarType dtype) {
  const kernels::Backend* backend = detail::backend_for(device);
  const std::string optimizer = backend != nullptr ? backend->name() : "plain ATen";
  if (!device.is_cpu()) return "optimizer " + optimizer + ", matmuls LibTorch's";

  const kernels::cpu::InstructionSet& set = detail::cpu_instruction_set();
  constexpr std::int64_t kTypicalSize = 512;
  const detail::Gemm gemm = detail::choose_gemm(dtype, kTypicalSize, kTypicalSize, kTypicalSize);
  std::string matmuls = gemm == detail::Gemm::kOwn ? set.name : "LibTorch's";
  if (gemm == detail::Gemm::kOwn)
    matmuls += dtype == c10::kFloat ? " (with fast_cpu_matmul)" : " (16-bit operands, fp32 sums)";
  if (gemm == detail::Gemm::kLibTorchInFp32) matmuls += " (widened to fp32)";
  return "optimizer " + optimizer + ", matmuls " + matmuls + ", attention " + set.name;
}

}  // namespace ampengine
