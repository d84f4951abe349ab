#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

// Shared kernel code is compiled once per instruction set. Forcing it inline leaves the linker no
// AVX-512 copy of a function that it could hand to the portable path.
#ifdef __CUDACC__
#define AMPENGINE_INLINE __host__ __device__ __forceinline__
#else
#define AMPENGINE_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define AMPENGINE_UNROLL _Pragma("unroll")
#define AMPENGINE_UNROLL_FOUR _Pragma("unroll 4")
#elif defined(__CUDACC__)
#define AMPENGINE_UNROLL
#define AMPENGINE_UNROLL_FOUR
#else
#define AMPENGINE_UNROLL _Pragma("GCC unroll 8")
#define AMPENGINE_UNROLL_FOUR
#endif

namespace ampengine::kernels {

enum class Dtype : std::uint8_t { kF32, kF16, kBF16, kF64 };

struct F16 {
  std::uint16_t bits;
};
struct BF16 {
  std::uint16_t bits;
};

/// The type of the arithmetic, and of optimizer state, for values stored as `Stored`.
template <class Stored>
  requires std::is_floating_point_v<Stored> || std::is_same_v<Stored, F16> ||
               std::is_same_v<Stored, BF16>
using Real = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

template <class To, class From>
AMPENGINE_INLINE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

AMPENGINE_INLINE float widen(float value) { return value; }
AMPENGINE_INLINE double widen(double value) { return value; }
AMPENGINE_INLINE float widen(BF16 value) {
  return same_bits<float>(static_cast<std::uint32_t>(value.bits) << 16U);
}
AMPENGINE_INLINE float widen(F16 value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const std::uint32_t sign = (value.bits & 0x8000U) << 16U;
  const std::uint32_t rest = value.bits & 0x7fffU;
  if (rest < 0x400U) {
    return same_bits<float>(sign | same_bits<std::uint32_t>(static_cast<float>(rest) * 0x1p-24F));
  }
  // Moves the exponent from bias 15 to bias 127, or from all ones to all ones.
  const std::uint32_t rebias = rest >= 0x7c00U ? 224U : 112U;
  return same_bits<float>(sign | ((rest << 13U) + (rebias << 23U)));
#endif
}

// Each `narrow` rounds to nearest, ties to even.
AMPENGINE_INLINE void narrow(float value, float& to) { to = value; }
AMPENGINE_INLINE void narrow(double value, double& to) { to = value; }
AMPENGINE_INLINE void narrow(float value, BF16& to) {
#ifdef __CUDA_ARCH__
  to.bits = __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  const auto bits = same_bits<std::uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  const std::uint32_t rounded = (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U;
  to.bits = static_cast<std::uint16_t>(is_nan ? 0x7fc0U : rounded);
#endif
}
AMPENGINE_INLINE void narrow(float value, F16& to) {
#ifdef __CUDA_ARCH__
  to.bits = __half_as_ushort(__float2half_rn(value));
#else
  const auto bits = same_bits<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  std::uint32_t rest = 0;
  if (magnitude >= 0x477ff000U) {  // 65520 and up
    rest = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
  } else if (magnitude < 0x38800000U) {
    // Floats near 0.5 are 2^-24 apart, as fp16's subnormals are, so the addition does the rounding.
    rest = same_bits<std::uint32_t>(same_bits<float>(magnitude) + 0.5F) - 0x3f000000U;
  } else {
    rest = (magnitude - (112U << 23U) + 0xfffU + ((magnitude >> 13U) & 1U)) >> 13U;
  }
  to.bits = static_cast<std::uint16_t>(((bits >> 16U) & 0x8000U) | rest);
#endif
}

/// The largest finite value of a type.
AMPENGINE_INLINE double largest(Dtype dtype) {
  switch (dtype) {
    case Dtype::kF16:
      return 65504.0;
    case Dtype::kBF16:
      return 0x1.fep127;
    case Dtype::kF32:
      return 0x1.fffffep127;
    case Dtype::kF64:
      return 0x1.fffffffffffffp1023;
  }
  return 0;
}

}  // namespace ampengine::kernels
