#include "support/wide_vectors.h"

#include "kernels/cpu/simd_kernels.h"
#include "kernels/simd/generic_vectors.h"

namespace ampengine::test {
namespace {

using kernels::BF16;
using kernels::same_bits;

template <int Mr>
struct Types {
  using Floats = float __attribute__((vector_size(64)));
  using Words = std::uint32_t __attribute__((vector_size(64)));
  using Doubles = double __attribute__((vector_size(64)));
  static constexpr int kMr = Mr;
};

/// The instructions of avx512_bf16.cpp, lane by lane. They take subnormal numbers for 0.
struct WithBf16Unit : kernels::cpu::GenericVectors<Types<8>> {
  __attribute__((noinline)) static Floats flushed(Floats x) {
    const auto bits = same_bits<Words>(x);
    return same_bits<Floats>((bits & 0x7f800000U) == 0 ? bits & 0x80000000U : bits);
  }
  /// A product of two bf16 values is exact in fp32, so each half is rounded once, by its addition.
  __attribute__((noinline)) static Floats dot_bf16(Floats sums, Words a, Words b) {
    const auto product = [](Words x, Words y) {
      return flushed(same_bits<Floats>(x)) * flushed(same_bits<Floats>(y));
    };
    sums = flushed(flushed(sums) + product(a & 0xffff0000U, b & 0xffff0000U));
    return flushed(sums + product(a << 16U, b << 16U));
  }
  __attribute__((noinline)) static void store_bf16(void* to, Floats values) {
    BF16 rounded[16];
    values = flushed(values);
    for (int i = 0; i < 16; ++i) narrow(values[i], rounded[i]);
    memcpy(to, rounded, sizeof(rounded));
  }
  __attribute__((noinline)) static Words bf16_pairs(Floats low, Floats high) {
    BF16 halves[2][16];
    store_bf16(halves[0], low);
    store_bf16(halves[1], high);
    return load_halfwords(halves[0]) | (load_halfwords(halves[1]) << 16U);
  }
};

/// `vpdpwssd`, lane by lane.
struct Int16Unit {
  using Floats = Types<1>::Floats;
  using Integers = std::int32_t __attribute__((vector_size(64)));
  using Words = Types<1>::Words;

  __attribute__((noinline)) static void dot_int16(Floats& first, Floats& second, Floats a,
                                                  Floats left, Floats right) {
    const auto low = [](Floats x) { return same_bits<Integers>(same_bits<Words>(x) << 16U) >> 16; };
    const auto high = [](Floats x) { return same_bits<Integers>(x) >> 16; };
    const auto add = [&](Floats sums, Floats b) {
      return same_bits<Floats>(same_bits<Words>(sums) + same_bits<Words>(low(a) * low(b)) +
                               same_bits<Words>(high(a) * high(b)));
    };
    first = add(first, left);
    second = add(second, right);
  }
};

void run_wide_pass(int pass, const kernels::PassInputs& in, std::int64_t begin, std::int64_t end) {
  kWideVectors.run_pass(pass, in, begin, end);
}

}  // namespace

constinit const kernels::cpu::InstructionSet kWideVectors =
    kernels::cpu::make_instruction_set<kernels::cpu::GenericVectors<Types<12>>, Int16Unit>("wide");
constinit const kernels::cpu::InstructionSet kWideBf16 =
    kernels::cpu::make_instruction_set<WithBf16Unit, Int16Unit>("wide bf16", run_wide_pass);

}  // namespace ampengine::test
