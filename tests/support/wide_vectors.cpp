#include "support/wide_vectors.h"

#include "kernels/cpu/generic_vectors.h"
#include "kernels/cpu/simd_kernels.h"

namespace ampengine::test {
namespace {

struct Types {
  using Floats = float __attribute__((vector_size(64)));
  using Words = std::uint32_t __attribute__((vector_size(64)));
  using Doubles = double __attribute__((vector_size(64)));
  static constexpr int kBlockRows = 12;
};

}  // namespace

constinit const kernels::cpu::InstructionSet kWideVectors =
    kernels::cpu::make_instruction_set<kernels::cpu::GenericVectors<Types>>("wide");

}  // namespace ampengine::test
