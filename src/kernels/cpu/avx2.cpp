#include <immintrin.h>

#include "kernels/cpu/simd_kernels.h"

namespace ampengine::kernels::cpu {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Words = std::uint32_t __attribute__((vector_size(32)));
  using Doubles = double __attribute__((vector_size(32)));
  static constexpr int kMr = 6;

  static __m128i load_half(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i*>(from));
  }
  static void store_half(void* to, __m128i bits) {
    _mm_storeu_si128(static_cast<__m128i*>(to), bits);
  }

  static __m128i to_halfwords(Words words) {
    const auto bits = same_bits<__m256i>(words);
    return _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
  }

  static Floats load_f16(const F16* from) { return _mm256_cvtph_ps(load_half(from)); }
  static void store_f16(F16* to, Floats values) {
    store_half(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
  static Floats widen_f16(Words words) { return _mm256_cvtph_ps(to_halfwords(words)); }
  static Words load_halfwords(const BF16* from) {
    return same_bits<Words>(_mm256_cvtepu16_epi32(load_half(from)));
  }
  static void store_halfwords(BF16* to, Words words) { store_half(to, to_halfwords(words)); }
  static Words load_bytes(const std::int8_t* from) {
    return same_bits<Words>(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
  }
  static Words load_bytes(const std::uint8_t* from) {
    return same_bits<Words>(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
  }
  template <unsigned Which>
  static void store_32_bytes(void* to, const Words* words) {
    // In each half, vector i's four bytes go to word i. An index of 0x80 gives 0.
    Words gathered = {};
    for (int i = 0; i < 4; ++i) {
      Words places = Words{} + 0x80808080U;
      places[i] = places[i + 4] = 0x0c080400U + Which * 0x01010101U;
      gathered |= same_bits<Words>(
          _mm256_shuffle_epi8(same_bits<__m256i>(words[i]), same_bits<__m256i>(places)));
    }
    _mm256_storeu_si256(static_cast<__m256i*>(to),
                        _mm256_permutevar8x32_epi32(same_bits<__m256i>(gathered),
                                                    _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }
  static Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
  static Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
  static bool any_nan_in_32(const Floats* x) {
    return _mm256_movemask_ps(_mm256_or_ps(_mm256_cmp_ps(x[0], x[1], _CMP_UNORD_Q),
                                           _mm256_cmp_ps(x[2], x[3], _CMP_UNORD_Q))) != 0;
  }
  static Words largest_of_each(const Words* rows) {
    __m256i pairs[4];
    for (std::size_t i = 0; i < 4; ++i) {
      const auto a = same_bits<__m256i>(rows[2 * i]);
      const auto b = same_bits<__m256i>(rows[2 * i + 1]);
      pairs[i] = _mm256_max_epu32(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    }
    const auto join = [](__m256i a, __m256i b) {
      return _mm256_max_epu32(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
    };
    const __m256i low = join(pairs[0], pairs[1]);
    const __m256i high = join(pairs[2], pairs[3]);
    return same_bits<Words>(_mm256_max_epu32(_mm256_permute2x128_si256(low, high, 0x20),
                                             _mm256_permute2x128_si256(low, high, 0x31)));
  }
  static Floats root(Floats x) { return _mm256_sqrt_ps(x); }
  static Doubles low_half(Floats x) { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); }
  static Doubles high_half(Floats x) { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); }

  /// These two are in assembly, as compilers regroup integer sums and then run out of registers.
  static void dot_int16(Floats& first, Floats& second, Floats a, Floats left, Floats right) {
    Floats products;
    asm("vpmaddwd %[left], %[a], %[products]\n\t"
        "vpmaddwd %[right], %[a], %[a]\n\t"
        "vpaddd %[products], %0, %0\n\t"
        "vpaddd %[a], %1, %1"
        : "+x"(first), "+x"(second), [a] "+x"(a), [products] "=&x"(products)
        : [left] "x"(left), [right] "x"(right));
  }
  struct Vnni {
    static void dot_int16(Floats& first, Floats& second, Floats a, Floats left, Floats right) {
      asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(first) : "x"(a), "x"(left));
      asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(second) : "x"(a), "x"(right));
    }
    static void dot_int8(Floats& first, Floats& second, Floats a, Floats left, Floats right) {
      asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(first) : "x"(a), "x"(left));
      asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(second) : "x"(a), "x"(right));
    }
  };
};

}  // namespace

constinit const InstructionSet kAvx2 = make_instruction_set<Avx2>("AVX2");
constinit const InstructionSet kAvxVnni = make_instruction_set<Avx2, Avx2::Vnni>("AVX-VNNI");

}  // namespace ampengine::kernels::cpu
