#pragma once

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
