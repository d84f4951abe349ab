// What the files behind gemm.h share.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/cpu/instruction_set.h"
#include "kernels/gemm/blocking.h"
#include "kernels/gemm/gemm.h"

namespace ampengine::kernels::cpu {

/// This thread's `T`, uninitialised, so that only the pages in use take memory.
template <class T>
T& thread_scratch() {
  // A plain pointer, since a global object's destructor may still multiply after those of the main
  // thread's `thread_local` objects have run.
  thread_local T* scratch = nullptr;
  if (scratch == nullptr) {
    struct FreeWithThread {
      ~FreeWithThread() { delete std::exchange(scratch, nullptr); }
    };
    thread_local const FreeWithThread free_with_thread;
    scratch = new T;
  }
  return *scratch;
}

/// Room for a block on its way from a source to the packed operand.
struct alignas(64) BlockScratch {
  float read[kMostBlockValues];
  BF16 rounded[kMostBlockValues];
};

/// A block of the operand as its source gives it. `block` counts from the operand's first row.
Matrix read_block(const InstructionSet& set, const Operand& operand, Block block,
                  BlockScratch& scratch);
/// The block with its values rounded to `dtype`. It also fills the operand's `cast`.
Matrix read_rounded(const InstructionSet& set, const Operand& operand, const Block& block,
                    Dtype dtype, BlockScratch& scratch);
/// Rounds the `values` that `read_block` gave to `dtype`.
Matrix rounded_block(const InstructionSet& set, const Operand& operand, const Block& block,
                     const Matrix& values, Dtype dtype, BlockScratch& scratch);

/// Reading or writing a value takes about as long as this many multiply-adds.
inline constexpr std::int64_t kCostOfValue = 8;
/// This many take about 3 microseconds: twice as long as starting and joining the threads.
inline constexpr std::int64_t kLeastWork = 1 << 17;
/// How many threads are worth waking for this many fp32 multiply-adds, or work as long as those.
int threads_for(const Threads& threads, std::int64_t multiply_adds);

/// For one matrix of a batch, as is `packed_gemm`.
void thin_gemm(const InstructionSet& set, const Threads& threads, const GemmProblem& problem);
void packed_gemm(const InstructionSet& set, const Threads& threads, const GemmFormat& format,
                 const GemmProblem& problem);

}  // namespace ampengine::kernels::cpu
