#include "kernels/layers/attention.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "kernels/cpu/instruction_set.h"

namespace ampengine::kernels::cpu {
namespace {

std::int64_t blocks_in(std::int64_t size) { return (size + kAttentionBlock - 1) / kAttentionBlock; }

/// Calls `work(item, scratch)` for each of `items`. Each thread allocates its scratch once.
void with_scratch(const Threads& threads, const Attention& attention, bool backward,
                  std::int64_t items, const auto& work) {
  struct alignas(64) Row {
    float values[kAttentionBlock];
  };
  const std::int64_t block_rows = blocks_in(attention.width) * kAttentionBlock;
  const std::int64_t score_rows = blocks_in(attention.keys) * kAttentionBlock;
  const std::int64_t key_rows = score_rows * blocks_in(attention.width);
  const std::int64_t rows =
      block_rows + (backward ? 3 : 1) * score_rows + (backward ? 5 : 2) * key_rows;
  const auto workers = static_cast<int>(std::clamp<std::int64_t>(items, 1, threads.count()));
  WorkQueue queue(items, 1, workers);
  run_kernel_on(threads, workers, [&](int thread) {
    const auto memory = std::make_unique_for_overwrite<Row[]>(static_cast<std::size_t>(rows));
    Row* unused = memory.get();
    const auto take = [&](std::int64_t count) {
      return reinterpret_cast<float*>(std::exchange(unused, unused + count));
    };
    const auto take_in_backward = [&](std::int64_t count) {
      return backward ? take(count) : nullptr;
    };
    const AttentionScratch scratch{.block = take(block_rows),
                                   .scores = take(score_rows),
                                   .key_rows = take(key_rows),
                                   .by_feature = take(key_rows),
                                   .grads = take_in_backward(score_rows),
                                   .grad_pairs = take_in_backward(score_rows),
                                   .value_rows = take_in_backward(key_rows),
                                   .key_sums = take_in_backward(key_rows),
                                   .value_sums = take_in_backward(key_rows)};
    queue.drain(thread, [&](std::int64_t item, std::int64_t /*end*/) { work(item, scratch); });
  });
}

}  // namespace

void attend(const InstructionSet& set, const Threads& threads, const Attention& attention,
            const Heads& out) {
  // Each part of a head packs the keys again, so heads are cut only while threads lack work.
  const std::int64_t heads = attention.batches * attention.heads;
  const std::int64_t blocks = blocks_in(attention.queries);
  const auto parts = std::clamp<std::int64_t>(std::int64_t{4} * threads.count() / heads, 1, blocks);
  const auto start = [&](std::int64_t part) {
    return std::min(attention.queries, blocks * part / parts * kAttentionBlock);
  };
  with_scratch(threads, attention, /*backward=*/false, heads * parts,
               [&](std::int64_t item, const AttentionScratch& scratch) {
                 const std::int64_t part = item % parts;
                 set.attend_head(attention, item / parts, start(part), start(part + 1), out,
                                 scratch);
               });
}

void attend_backward(const InstructionSet& set, const Threads& threads, const Attention& attention,
                     const Heads& grad_out, const AttentionGradients& gradients) {
  with_scratch(threads, attention, /*backward=*/true,
               attention.batches * attention.heads / attention.key.shared_by,
               [&](std::int64_t head, const AttentionScratch& scratch) {
                 set.attend_head_backward(attention, head, grad_out, gradients, scratch);
               });
}

}  // namespace ampengine::kernels::cpu
