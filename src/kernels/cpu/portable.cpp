#include "kernels/cpu/simd_kernels.h"

namespace ampengine::kernels::cpu {
namespace {

/// The compiler's own 128-bit vectors, which become SSE2, NEON or scalar code.
struct Portable {
  using Floats = float __attribute__((vector_size(16)));
  using Words = std::uint32_t __attribute__((vector_size(16)));
  using Doubles = double __attribute__((vector_size(16)));
  static constexpr int kBlockRows = 4;

  static Floats load_f16(const F16* from) {
    return Floats{widen(from[0]), widen(from[1]), widen(from[2]), widen(from[3])};
  }
  static void store_f16(F16* to, Floats values) {
    for (int i = 0; i < 4; ++i) narrow(values[i], to[i]);
  }
  static Words load_halfwords(const BF16* from) {
    return Words{from[0].bits, from[1].bits, from[2].bits, from[3].bits};
  }
  static void store_halfwords(BF16* to, Words words) {
    for (int i = 0; i < 4; ++i) to[i].bits = static_cast<std::uint16_t>(words[i]);
  }
  static Floats root(Floats x) {
    return Floats{sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])};
  }
  static Doubles low_half(Floats x) { return Doubles{x[0], x[1]}; }
  static Doubles high_half(Floats x) { return Doubles{x[2], x[3]}; }
};

}  // namespace

constinit const InstructionSet kPortable = make_instruction_set<Portable>("portable");

}  // namespace ampengine::kernels::cpu
