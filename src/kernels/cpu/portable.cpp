#include "kernels/cpu/instruction_set.h"
#include "kernels/cpu/simd_kernels.h"
#include "kernels/simd/generic_vectors.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace ampengine::kernels::cpu {
namespace {

/// The compiler's own 128-bit vectors, which become SSE2, NEON or scalar code.
struct Portable {
  using Floats = float __attribute__((vector_size(16)));
  using Words = std::uint32_t __attribute__((vector_size(16)));
  using Doubles = double __attribute__((vector_size(16)));
  static constexpr int kMr = 4;
};

#ifdef __x86_64__
/// Not every compiler's `__builtin_cpu_supports` knows it.
bool has_avx_vnni() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax & bit_AVXVNNI) != 0;
}
#endif

}  // namespace

constinit const InstructionSet kPortable =
    make_instruction_set<GenericVectors<Portable>>("portable");

std::vector<const InstructionSet*> supported_instruction_sets() {
  std::vector<const InstructionSet*> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
      if (__builtin_cpu_supports("avx512vnni")) {
        if (__builtin_cpu_supports("avx512bf16")) sets.push_back(&kAvx512Bf16);
        sets.push_back(&kAvx512Vnni);
      }
      sets.push_back(&kAvx512);
    }
    if (has_avx_vnni()) sets.push_back(&kAvxVnni);
    sets.push_back(&kAvx2);
  }
#endif
  sets.push_back(&kPortable);
  return sets;
}

}  // namespace ampengine::kernels::cpu
