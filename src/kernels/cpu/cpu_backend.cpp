#include "kernels/cpu/cpu_backend.h"

namespace ampengine::kernels::cpu {
namespace {

/// Fewer chunks than this are not worth waking a thread for.
constexpr std::int64_t kGrainChunks = 4;
constexpr std::int64_t kLambElementsPerThread = 1 << 17;

Partial sum(const Partial* partials, std::int64_t count) {
  Partial total;
  for (std::int64_t i = 0; i < count; ++i) total = merge(total, partials[i]);
  return total;
}

void begin_steps(const Batch& batch) {
  for (std::int64_t i = 0; i < batch.slot_count; ++i) begin_step(batch, i);
}

}  // namespace

void CpuBackend::run(Pass pass, const Batch& batch, const Verdict* verdict,
                     std::int64_t first_chunk, std::int64_t end_chunk) const {
  share_out(
      threads_, end_chunk - first_chunk, kGrainChunks, [&](std::int64_t begin, std::int64_t end) {
        // LAMB's second pass starts where its first ended, which is what the cache still holds.
        const std::int64_t first = pass == Pass::kLambApply ? end_chunk - end : first_chunk + begin;
        set_->run_pass(pass, batch, verdict, first, first + end - begin);
      });
}

void CpuBackend::run(Pass pass, const Batch& batch, const Verdict* verdict) const {
  run(pass, batch, verdict, 0, batch.chunk_count);
}

void CpuBackend::scan(const Batch& batch, Stream /*stream*/) const {
  run(Pass::kScan, batch, nullptr);
  *batch.total = sum(batch.partials, batch.chunk_count);
}

void CpuBackend::decide(const Decision& decision, Stream /*stream*/) const {
  kernels::decide(decision);
}

void CpuBackend::update_scale(ScalerState* state, const ScalerRule& rule, Stream /*stream*/) const {
  kernels::update_scale(*state, rule);
}

void CpuBackend::multiply(const Batch& batch, const Verdict* verdict, Stream /*stream*/) const {
  run(Pass::kMultiply, batch, verdict);
}

void CpuBackend::adam(const Batch& batch, const Verdict* verdict, Stream /*stream*/) const {
  if (verdict->skip) return;
  begin_steps(batch);
  run(Pass::kAdam, batch, verdict);
}

void CpuBackend::lamb(const Batch& batch, const Verdict* verdict, Stream /*stream*/) const {
  if (verdict->skip) return;
  begin_steps(batch);
  // A few tensors at a time, so that the second pass finds in cache what the first left there.
  const std::int64_t enough = kLambElementsPerThread * threads_.count();
  for (std::int64_t first = 0, end = 0; first < batch.slot_count; first = end) {
    for (std::int64_t size = 0; end < batch.slot_count && size < enough;)
      size += batch.slots[end++].size;
    const std::int64_t first_chunk = batch.slots[first].first_chunk;
    const std::int64_t end_chunk =
        end < batch.slot_count ? batch.slots[end].first_chunk : batch.chunk_count;
    run(Pass::kLambMoments, batch, verdict, first_chunk, end_chunk);
    for (std::int64_t i = first; i < end; ++i) {
      const Slot& slot = batch.slots[i];
      set_trust(batch, i, sum(batch.partials + slot.first_chunk, chunks_in(slot.size)));
    }
    run(Pass::kLambApply, batch, verdict, first_chunk, end_chunk);
  }
}

}  // namespace ampengine::kernels::cpu
