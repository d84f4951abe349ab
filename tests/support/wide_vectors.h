#pragma once

#include "kernels/cpu/instruction_set.h"

namespace ampengine::test {

/// The shared SIMD code at AVX-512's width and register block, on the compiler's generic vectors,
/// so that any processor can test all of that path but its few intrinsics.
extern const kernels::cpu::InstructionSet kWideVectors;
/// The same for AVX-512 BF16, with its three instructions written out lane by lane.
extern const kernels::cpu::InstructionSet kWideBf16;

}  // namespace ampengine::test
