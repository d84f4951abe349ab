#pragma once

#include <cstdint>
#include <vector>

#include "kernels/passes.h"

namespace ampengine::kernels::cpu {

/// The kernels of one instruction set. Each runs on the calling thread.
struct InstructionSet {
  const char* name;
  /// Runs a pass over the chunks from `begin` up to `end`.
  void (*run_pass)(Pass pass, const Batch& batch, const Verdict* verdict, std::int64_t begin,
                   std::int64_t end);
};

extern const InstructionSet kPortable;
#ifdef __x86_64__
extern const InstructionSet kAvx2;
extern const InstructionSet kAvx512;
#endif

/// Those that this processor can run, fastest first.
std::vector<const InstructionSet*> supported_instruction_sets();

}  // namespace ampengine::kernels::cpu
