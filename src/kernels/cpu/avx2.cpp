#include <immintrin.h>

#include "kernels/cpu/simd_kernels.h"

namespace ampengine::kernels::cpu {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Words = std::uint32_t __attribute__((vector_size(32)));
  using Doubles = double __attribute__((vector_size(32)));
  static constexpr int kBlockRows = 6;

  static __m128i load_half(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i*>(from));
  }
  static void store_half(void* to, __m128i bits) {
    _mm_storeu_si128(static_cast<__m128i*>(to), bits);
  }

  static Floats load_f16(const F16* from) { return _mm256_cvtph_ps(load_half(from)); }
  static void store_f16(F16* to, Floats values) {
    store_half(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
  static Words load_halfwords(const BF16* from) {
    return same_bits<Words>(_mm256_cvtepu16_epi32(load_half(from)));
  }
  static void store_halfwords(BF16* to, Words words) {
    const auto bits = same_bits<__m256i>(words);
    store_half(to,
               _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
  }
  static Floats root(Floats x) { return _mm256_sqrt_ps(x); }
  static Doubles low_half(Floats x) { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); }
  static Doubles high_half(Floats x) { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); }
};

}  // namespace

constinit const InstructionSet kAvx2 = make_instruction_set<Avx2>("AVX2");

}  // namespace ampengine::kernels::cpu
