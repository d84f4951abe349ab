#include "kernels/cpu/simd_kernels.h"
#include "kernels/simd/avx512_vectors.h"

namespace ampengine::kernels::cpu {
namespace {

/// Needs AVX-512 F, BW, VNNI and BF16.
struct Avx512Bf16 : Avx512Vectors<Avx512Bf16> {
  static constexpr int kMr = 8;

  /// Adds to each lane the products of its two pairs of bf16 values.
  static Floats dot_bf16(Floats sums, Words a, Words b) {
    return _mm512_dpbf16_ps(sums, same_bits<__m512bh>(a), same_bits<__m512bh>(b));
  }
  static void store_bf16(void* to, Floats values) {
    store_half(to, same_bits<__m256i>(_mm512_cvtneps_pbh(values)));
  }
  /// Rounds to bf16. Each word gets its lane of `low` in its low half, and of `high` in the other.
  static Words bf16_pairs(Floats low, Floats high) {
    // The conversion puts all of `low` in halfwords 0 to 15, and `high` in 16 to 31.
    const Words order = SimdLanes<Avx512Vectors>::lane_numbers() * 0x10001U + (16U << 16U);
    return same_bits<Words>(_mm512_permutexvar_epi16(
        same_bits<__m512i>(order), same_bits<__m512i>(_mm512_cvtne2ps_pbh(high, low))));
  }
};

/// The optimizers do not use the bf16 instructions, so that they give the same bits on every
/// processor with AVX-512.
void run_avx512_pass(int pass, const PassInputs& in, std::int64_t begin, std::int64_t end) {
  kAvx512.run_pass(pass, in, begin, end);
}

}  // namespace

constinit const InstructionSet kAvx512Bf16 =
    make_instruction_set<Avx512Bf16, Avx512Bf16::Vnni>("AVX-512 BF16", run_avx512_pass);

}  // namespace ampengine::kernels::cpu
