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

}  // namespace ampengine::kernels::cpu
