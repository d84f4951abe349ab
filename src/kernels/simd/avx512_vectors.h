#pragma once

#include <immintrin.h>

#include <cstdint>

#include "kernels/number_formats.h"

namespace ampengine::kernels::cpu {

/// Needs AVX-512 F and BW. `Local` is a type of the file that uses it, so that files built with
/// other compiler flags share no function.
template <class Local>
struct Avx512Vectors {  // NOLINT(bugprone-crtp-constructor-accessibility): never an object
  using Floats = float __attribute__((vector_size(64)));
  using Words = std::uint32_t __attribute__((vector_size(64)));
  using Doubles = double __attribute__((vector_size(64)));

  static __m256i load_half(const void* from) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(from));
  }
  static void store_half(void* to, __m256i bits) {
    _mm256_storeu_si256(static_cast<__m256i*>(to), bits);
  }

  /// These two copy `count` values to or from room for a whole vector of them, which the compiler
  /// keeps in a register. Reading fills the rest with zeros.
  static void read_first(float* all, const float* from, int count) {
    _mm512_storeu_ps(all, _mm512_maskz_loadu_ps(first_lanes(count), from));
  }
  static void write_first(float* to, const float* all, int count) {
    _mm512_mask_storeu_ps(to, first_lanes(count), _mm512_loadu_ps(all));
  }
  static void read_first(void* all, const void* from, int count) {
    store_half(all, _mm512_castsi512_si256(_mm512_maskz_loadu_epi16(first_lanes(count), from)));
  }
  static void write_first(void* to, const void* all, int count) {
    _mm512_mask_storeu_epi16(to, first_lanes(count), _mm512_castsi256_si512(load_half(all)));
  }
  static __mmask16 first_lanes(int count) {
    return static_cast<__mmask16>((1U << static_cast<unsigned>(count)) - 1);
  }

  static Floats load_f16(const F16* from) { return _mm512_cvtph_ps(load_half(from)); }
  static void store_f16(F16* to, Floats values) {
    store_half(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
  static Floats widen_f16(Words words) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(same_bits<__m512i>(words)));
  }
  static Words load_halfwords(const BF16* from) {
    return same_bits<Words>(_mm512_cvtepu16_epi32(load_half(from)));
  }
  static void store_halfwords(BF16* to, Words words) {
    store_half(to, _mm512_cvtepi32_epi16(same_bits<__m512i>(words)));
  }
  static __m128i load_quarter(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i*>(from));
  }
  static Words load_bytes(const std::int8_t* from) {
    return same_bits<Words>(_mm512_cvtepi8_epi32(load_quarter(from)));
  }
  static Words load_bytes(const std::uint8_t* from) {
    return same_bits<Words>(_mm512_cvtepu8_epi32(load_quarter(from)));
  }
  template <unsigned Which>
  static void store_32_bytes(void* to, const Words* words) {
    for (int i = 0; i < 2; ++i) {
      _mm_storeu_si128(static_cast<__m128i*>(to) + i,
                       _mm512_cvtepi32_epi8(same_bits<__m512i>(words[i] >> (8 * Which))));
    }
  }
  static Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
  static Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
  static bool any_nan_in_32(const Floats* x) {
    return _mm512_cmp_ps_mask(x[0], x[1], _CMP_UNORD_Q) != 0;
  }
  static Words largest_of_each(const Words* rows) {
    Words largest = {};
    for (int i = 0; i < 16; ++i) largest[i] = _mm512_reduce_max_epu32(same_bits<__m512i>(rows[i]));
    return largest;
  }
  static Floats root(Floats x) { return _mm512_sqrt_ps(x); }
  static Doubles low_half(Floats x) { return _mm512_cvtps_pd(_mm512_castps512_ps256(x)); }
  static Doubles high_half(Floats x) {
    return _mm512_cvtps_pd(_mm256_castpd_ps(_mm512_extractf64x4_pd(_mm512_castps_pd(x), 1)));
  }

  /// These two are in assembly, as compilers regroup integer sums and then run out of registers.
  static void dot_int16(Floats& first, Floats& second, Floats a, Floats left, Floats right) {
    Floats products;
    asm("vpmaddwd %[left], %[a], %[products]\n\t"
        "vpmaddwd %[right], %[a], %[a]\n\t"
        "vpaddd %[products], %0, %0\n\t"
        "vpaddd %[a], %1, %1"
        : "+v"(first), "+v"(second), [a] "+v"(a), [products] "=&v"(products)
        : [left] "v"(left), [right] "v"(right));
  }
  struct Vnni {
    static void dot_int16(Floats& first, Floats& second, Floats a, Floats left, Floats right) {
      asm("vpdpwssd %2, %1, %0" : "+v"(first) : "v"(a), "v"(left));
      asm("vpdpwssd %2, %1, %0" : "+v"(second) : "v"(a), "v"(right));
    }
    static void dot_int8(Floats& first, Floats& second, Floats a, Floats left, Floats right) {
      asm("vpdpbusd %2, %1, %0" : "+v"(first) : "v"(a), "v"(left));
      asm("vpdpbusd %2, %1, %0" : "+v"(second) : "v"(a), "v"(right));
    }
  };
};

}  // namespace ampengine::kernels::cpu
