#include "kernels/cpu/simd_kernels.h"
#include "kernels/simd/avx512_vectors.h"

namespace ampengine::kernels::cpu {
namespace {

struct Avx512 : Avx512Vectors<Avx512> {
  static constexpr int kMr = 12;
};

}  // namespace

constinit const InstructionSet kAvx512 = make_instruction_set<Avx512>("AVX-512");
constinit const InstructionSet kAvx512Vnni =
    make_instruction_set<Avx512, Avx512::Vnni>("AVX-512 VNNI");

}  // namespace ampengine::kernels::cpu
