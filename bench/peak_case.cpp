// The most that the processor can do: independent multiply-adds that never leave the registers.
#include <torch/utils.h>

#include <thread>

#include "cases.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace bench {
namespace {

#ifdef __x86_64__
/// Enough independent sums to hide the latency of two multiply-add units.
constexpr int kChains = 12;

// Each function does `flops` operations. The empty `asm` keeps the compiler from dropping them.
__attribute__((target("avx2,fma"))) void spin_avx2(std::int64_t flops) {
  const __m256 factor = _mm256_set1_ps(0.5F);
  __m256 sums[kChains] = {};
  for (; flops > 0; flops -= std::int64_t{kChains} * 16) {
#pragma GCC unroll kChains
    for (__m256& chain : sums) {
      __m256 sum = _mm256_fmadd_ps(factor, factor, chain);
      asm volatile("" : "+v"(sum));
      chain = sum;
    }
  }
}

__attribute__((target("avx512f"))) void spin_avx512(std::int64_t flops) {
  const __m512 factor = _mm512_set1_ps(0.5F);
  __m512 sums[kChains] = {};
  for (; flops > 0; flops -= std::int64_t{kChains} * 32) {
#pragma GCC unroll kChains
    for (__m512& chain : sums) {
      __m512 sum = _mm512_fmadd_ps(factor, factor, chain);
      asm volatile("" : "+v"(sum));
      chain = sum;
    }
  }
}

/// `vdpbf16ps` takes longer than a multiply-add, and so needs more sums.
__attribute__((target("avx512f,avx512bf16"))) void spin_avx512_bf16(std::int64_t flops) {
  const __m512bh factor = _mm512_cvtne2ps_pbh(_mm512_set1_ps(0.5F), _mm512_set1_ps(0.5F));
  __m512 sums[2 * kChains] = {};
  for (; flops > 0; flops -= std::int64_t{2} * kChains * 64) {
#pragma GCC unroll 2 * kChains
    for (__m512& chain : sums) {
      __m512 sum = _mm512_dpbf16_ps(chain, factor, factor);
      asm volatile("" : "+v"(sum));
      chain = sum;
    }
  }
}
#endif

using Spin = void (*)(std::int64_t);

Spin widest_spin() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bf16")) return spin_avx512_bf16;
  if (__builtin_cpu_supports("avx512f")) return spin_avx512;
  if (__builtin_cpu_supports("fma")) return spin_avx2;
#endif
  throw std::runtime_error("the peak is measured only on x86 with AVX2 or better");
}

}  // namespace

Work multiply_adds(const Json& spec, torch::Device /*device*/) {
  const Spin spin = widest_spin();
  const int count = torch::get_num_threads();
  const auto flops = spec.at("flops").get<std::int64_t>();
  return [=] {
    std::vector<std::jthread> threads;
    threads.reserve(count);
    for (int i = 0; i < count; ++i) threads.emplace_back(spin, flops / count);
    return torch::Tensor();
  };
}

}  // namespace bench
