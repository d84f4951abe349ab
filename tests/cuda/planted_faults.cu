// Kernels that machine_code_test.py must object to.

/// Holds 64 sums in at most 32 registers.
extern "C" __global__ void __launch_bounds__(1024, 2)
    spills(const float4* from, float4* to, int rounds) {
  constexpr int kPacks = 16;
  float4 sums[kPacks] = {};
  for (int round = 0; round < rounds; ++round) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const float4 term = from[round * kPacks + i];
      sums[i] = {sums[i].x + term.x, sums[i].y + term.y, sums[i].z + term.z, sums[i].w + term.w};
    }
  }
#pragma unroll
  for (int i = 0; i < kPacks; ++i) to[i] = sums[i];
}

/// An array that is indexed at run time lies in local memory.
extern "C" __global__ void indexes_an_array(const int* from, int* to, int count) {
  int counts[64] = {};
  for (int i = 0; i < count; ++i) ++counts[from[i] % 64];
  *to = counts[count % 64];
}

extern "C" __global__ void moves_single_words(const float* from, float* to) {
  to[threadIdx.x] = from[threadIdx.x];
}
