#include "runtime/gemm.h"

#include <ATen/cpu/Utils.h>

#include <algorithm>

#include "ampengine/runtime/kernel_info.h"
#include "kernels/gemm/blocking.h"
#include "kernels/layers/strided_copy.h"
#include "runtime/devices.h"
#include "runtime/layout.h"
#include "runtime/libtorch_gemm.h"
#include "runtime/quantized_data.h"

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

/// The format of one of our own kernels, or null if this processor lacks it.
const kernels::cpu::GemmFormat* format_of(GemmKernel kernel, c10::ScalarType dtype) {
  const kernels::cpu::InstructionSet& set = cpu_instruction_set();
  if (kernel == GemmKernel::kFp32) return set.fp32;
  if (kernel == GemmKernel::kBf16) return dtype == at::kBFloat16 ? set.bf16 : nullptr;
  if (kernel == GemmKernel::kInt8)
    return dtype == at::kBFloat16 ? set.int8_for_bf16 : set.int8_for_fp16;
  return dtype == at::kBFloat16 ? set.int16_for_bf16
         : dtype == at::kHalf   ? set.int16_for_fp16
                                : nullptr;
}

/// An integer format saves time on each of the M N K multiply-adds, and spends some on each of the
/// M K + K N operands and M N results. Measured, the saving of 48 pays for one.
bool repays_conversion(GemmShape shape) {
  constexpr double kCostOfValue = 48;
  const auto inverse = [](std::int64_t size) { return 1 / static_cast<double>(size); };
  return kCostOfValue * (inverse(shape.m) + inverse(shape.n) + inverse(shape.k)) < 1;
}

GemmKernel choose_format(c10::ScalarType dtype, GemmShape shape, bool int8 = false) {
  const auto has = [&](GemmKernel kernel) { return format_of(kernel, dtype) != nullptr; };
  const bool takes_integers =
      forced_16_bit_mode() != Forced16Bit::kWiden && repays_conversion(shape);
  if (int8 && takes_integers && has(GemmKernel::kInt8)) return GemmKernel::kInt8;
  if (has(GemmKernel::kBf16)) return GemmKernel::kBf16;
  return takes_integers && has(GemmKernel::kInt16) ? GemmKernel::kInt16 : GemmKernel::kFp32;
}

/// Works out the blocks on and below the diagonal, and mirrors them.
void symmetric_gemm(const kernels::cpu::GemmFormat& format,
                    const kernels::cpu::GemmProblem& whole) {
  constexpr std::int64_t kBlock = 128;
  const kernels::cpu::InstructionSet& set = cpu_instruction_set();
  const kernels::cpu::Matrix& out = whole.epilogue.out;
  for (std::int64_t batch = 0; batch < whole.batches; ++batch) {
    for (std::int64_t row = 0; row < whole.m; row += kBlock) {
      const std::int64_t rows = std::min(kBlock, whole.m - row);
      kernels::cpu::gemm(set, libtorch_threads(), format,
                         whole.piece(batch, row, rows, 0, row + rows));
      if (row == 0) continue;
      std::array<kernels::cpu::CopyAxis, 2> axes = {
          {{rows, out.row_stride, out.column_stride}, {row, out.column_stride, out.row_stride}}};
      kernels::cpu::copy_strided(set, libtorch_threads(), {out.from(row, 0, batch).data, out.dtype},
                                 {out.from(0, row, batch).data, out.dtype}, axes);
    }
  }
}

constexpr GemmShape kTypicalShape = {512, 512, 512};

}  // namespace

void gemm(const kernels::cpu::GemmProblem& problem) {
  const c10::ScalarType dtype = problem.dtype == kernels::Dtype::kF16 ? at::kHalf : at::kBFloat16;
  const GemmKernel kernel = choose_format(dtype, {problem.m, problem.n, problem.k()});
  kernels::cpu::gemm(cpu_instruction_set(), libtorch_threads(), *format_of(kernel, dtype), problem);
}

bool has_own_matmul(c10::ScalarType dtype) {
  return is_own(choose_kernel(at::kCPU, dtype, dtype, kTypicalShape));
}

void gemm_in(const kernels::cpu::GemmFormat& format, const Gemm& product, const MatrixRef& out) {
  using kernels::cpu::StridedSource;
  // Like any output, it may not share its memory with a lazy copy.
  static_cast<void>(out.base().mutable_data_ptr());
  const kernels::Dtype dtype = kernel_dtype(product.dtype).value_or(kernels::Dtype::kF32);
  std::optional<kernels::cpu::QuantizedSource> quantized;
  if (is_quantized(product.b.base()))
    quantized.emplace(quantized_matrix(product.b.base()), !product.b.is_transposed(), dtype);
  const StridedSource sources[] = {
      StridedSource(product.a.for_kernel()),
      quantized ? StridedSource() : StridedSource(product.b.for_kernel().t()),
      StridedSource(product.a2.for_kernel()), StridedSource(product.b2.for_kernel().t())};
  const auto term = [](const MatrixRef& a, const MatrixRef& b, const StridedSource* pair) {
    return kernels::cpu::Term{.a = {.source = pair, .cast = a.cast_for_kernel()},
                              .b = {.source = pair + 1, .cast = b.cast_for_kernel().t()},
                              .k = a.defined() ? a.columns() : 0};
  };
  kernels::cpu::GemmProblem problem{
      .m = out.rows(),
      .n = out.columns(),
      .batches = out.batches(),
      .terms = {term(product.a, product.b, sources), term(product.a2, product.b2, sources + 2)},
      .dtype = dtype,
      .epilogue = {
          .out = out.for_kernel(),
          .addend = product.beta != 0 ? product.addend.for_kernel() : kernels::cpu::Matrix(),
          .alpha = static_cast<float>(product.alpha),
          .beta = static_cast<float>(product.beta),
          .overflows_as_fp16 = product.overflows_as_fp16,
          .gelu = product.gelu,
          .before_gelu = product.before_gelu.for_kernel()}};
  if (quantized) problem.terms[0].b.source = &*quantized;
  constexpr std::int64_t kFewestSymmetricRows = 256;
  if (product.is_symmetric && problem.m >= kFewestSymmetricRows)
    return symmetric_gemm(format, problem);
  kernels::cpu::gemm(cpu_instruction_set(), libtorch_threads(), format, problem);
}

bool is_readable(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.numel() > 0 && !tensor.is_neg() &&
         !tensor._is_zerotensor();
}

bool cpu_needs_widening(c10::ScalarType dtype) {
  if (dtype != at::kHalf && dtype != at::kBFloat16) return false;
  if (forced_16_bit_mode() != Forced16Bit::kNo) return forced_16_bit_mode() == Forced16Bit::kWiden;
  return !(dtype == at::kHalf ? processor().has_fp16_unit : processor().has_bf16_unit);
}

GemmKernel choose_kernel(c10::Device device, c10::ScalarType dtype, c10::ScalarType out_dtype,
                         GemmShape shape, bool int8) {
  const bool is_16_bit = c10::isReducedFloatingType(dtype);
  const Forced16Bit mode = forced_16_bit_mode();
  if (!device.is_cpu() || !(is_16_bit || dtype == at::kFloat) || mode == Forced16Bit::kNative ||
      std::min({shape.m, shape.n, shape.k}) == 0) {
    return GemmKernel::kLibTorch;
  }
  const kernels::cpu::InstructionSet& set = cpu_instruction_set();
  if (&set == &kernels::cpu::kPortable)  // it is no match for a tuned library
    return cpu_needs_widening(dtype) ? GemmKernel::kLibTorchInFp32 : GemmKernel::kLibTorch;

  // MKL, and oneDNN with AMX, are tuned for Intel's processors. On AMD's our kernels are faster.
  const bool is_libtorch_tuned = !processor().is_amd && mode == Forced16Bit::kNo;
  if (!is_16_bit) {
    constexpr std::int64_t kShortestSide = 16;  // below this, a register tile is mostly padding
    return is_libtorch_tuned || std::min(shape.k, shape.n) < kShortestSide ? GemmKernel::kLibTorch
                                                                           : GemmKernel::kFp32;
  }
  // Without 16-bit instructions, LibTorch's 16-bit matmuls are up to 100 times slower than fp32. A
  // set without them, on a processor that has them, was asked for by name.
  const bool has_tuned_unit =
      is_libtorch_tuned && !cpu_needs_widening(dtype) && set.bf16 != nullptr;
  // LibTorch would need a cast of the weight, which takes longer than a thin product.
  const bool is_thin = std::min(shape.m, shape.n) <= kernels::cpu::kMostThinRows;
  const bool would_round = out_dtype != dtype && !(dtype == at::kBFloat16 && has_mkl_bf16_gemm());
  // AMX multiplies 16-bit values faster than our kernel does 8-bit ones.
  return has_tuned_unit && !is_thin && !would_round
             ? GemmKernel::kLibTorch
             : choose_format(dtype, shape, int8 && !has_tuned_unit);
}

void gemm(const Gemm& product, const MatrixRef& out) {
  const GemmKernel kernel =
      choose_kernel(out.base().device(), product.dtype, out.dtype(),
                    {out.rows(), out.columns(), product.a.columns()}, product.int8);
  if (is_own(kernel) && is_readable(product.a.base()) && is_readable(product.b.base()))
    return gemm_in(*format_of(kernel, product.dtype), product, out);
  libtorch_gemm(product, out, /*in_fp32=*/kernel != GemmKernel::kLibTorch);
}

}  // namespace ampengine::detail

namespace ampengine {

std::string describe_kernels(c10::Device device, c10::ScalarType dtype,
                             std::optional<c10::ScalarType> matmul_dtype) {
  using detail::GemmKernel;
  const kernels::Backend* backend = detail::backend_for(device);
  const std::string optimizer = backend != nullptr ? backend->name() : "plain ATen";
  if (!device.is_cpu()) return "optimizer " + optimizer + ", matmuls LibTorch's";

  const std::string set = detail::cpu_instruction_set().name;
  const GemmKernel kernel =
      detail::choose_kernel(device, dtype, dtype, detail::kTypicalShape, matmul_dtype == at::kChar);
  std::string matmuls =
      kernel == GemmKernel::kLibTorch ? "LibTorch's" : "LibTorch's (widened to fp32)";
  if (detail::is_own(kernel)) {
    matmuls = dtype == c10::kFloat ? set + " (with fast_cpu_matmul)"
                                   : set + " (16-bit operands, " +
                                         detail::format_of(kernel, dtype)->name + " arithmetic)";
  }
  if (matmul_dtype == at::kChar && kernel != GemmKernel::kInt8)
    matmuls += ", as int8 gains nothing here";
  return "optimizer " + optimizer + ", matmuls " + matmuls + ", attention " + set;
}

}  // namespace ampengine
