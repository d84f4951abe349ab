#include "kernels/cpu/instruction_set.h"
#include "kernels/cpu/simd_kernels.h"
#include "kernels/simd/generic_vectors.h"

namespace ampengine::kernels::cpu {
namespace {

/// The compiler's own 128-bit vectors, which become SSE2, NEON or scalar code.
struct Portable {
  using Floats = float __attribute__((vector_size(16)));
  using Words = std::uint32_t __attribute__((vector_size(16)));
  using Doubles = double __attribute__((vector_size(16)));
  static constexpr int kBlockRows = 4;
};

}  // namespace

constinit const InstructionSet kPortable =
    make_instruction_set<GenericVectors<Portable>>("portable");

std::vector<const InstructionSet*> supported_instruction_sets() {
  std::vector<const InstructionSet*> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw"))
      sets.push_back(&kAvx512Bf16);
    if (__builtin_cpu_supports("avx512f")) sets.push_back(&kAvx512);
    sets.push_back(&kAvx2);
  }
#endif
  sets.push_back(&kPortable);
  return sets;
}

}  // namespace ampengine::kernels::cpu
