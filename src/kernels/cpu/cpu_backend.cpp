#include "kernels/cpu/cpu_backend.h"

namespace ampengine::kernels::cpu {
namespace {

/// Fewer chunks than this are not worth waking a thread for.
constexpr std::int64_t kGrainChunks = 4;

Partial sum(const Partial* partials, std::int64_t count) {
  Partial total;
  for (std::int64_t i = 0; i < count; ++i) total = merge(total, partials[i]);
  return total;
}

void begin_steps(const Batch& batch) {
  for (std::int64_t i = 0; i < batch.slot_count; ++i) begin_step(batch, i);
}

}  // namespace

void CpuBackend::run(Pass pass, const Batch& batch, const Verdict* verdict) const {
  share_out(threads_, batch.chunk_count, kGrainChunks, [&](std::int64_t begin, std::int64_t end) {
    set_->run_pass(pass, batch, verdict, begin, end);
  });
}

void CpuBackend::scan(const Batch& batch, Stream /*stream*/) const {
  run(Pass::kScan, batch, nullptr);
  *batch.total = sum(batch.partials, batch.chunk_count);
}

void CpuBackend::decide(const Decision& decision, Stream /*stream*/) const {
  kernels::decide(decision);
}

void CpuBackend::blame(const Batch& batch, const Verdict* verdict, Stream /*stream*/) const {
  for (std::int64_t i = 0; verdict->skip && i < batch.slot_count; ++i)
    blame_slot(batch, *verdict, i);
}

void CpuBackend::update_scale(ScalerState* state, const ScalerRule* rule, Stream /*stream*/) const {
  kernels::update_scale(*state, *rule);
}

void CpuBackend::multiply(const Batch& batch, const Verdict* verdict, Stream /*stream*/) const {
  run(Pass::kMultiply, batch, verdict);
}

void CpuBackend::adam(const Batch& batch, const Verdict* verdict, Stream /*stream*/) const {
  if (verdict->skip) return;
  begin_steps(batch);
  if (batch.any_full) run(Pass::kAdam, batch, verdict);
  if (batch.any_compact) run(Pass::kCompactAdam, batch, verdict);
}

void CpuBackend::lamb(const Batch& batch, const Verdict* verdict, Stream /*stream*/) const {
  if (verdict->skip) return;
  begin_steps(batch);
  run(Pass::kLambMoments, batch, verdict);
  for (std::int64_t i = 0; i < batch.slot_count; ++i) {
    const Slot& slot = batch.slots[i];
    set_trust(batch, i, sum(batch.partials + slot.first_chunk, chunks_in(slot.size)));
  }
  run(Pass::kLambApply, batch, verdict);
}

void CpuBackend::muon_momentum(const Batch& batch, const Verdict* verdict,
                               Stream /*stream*/) const {
  if (!verdict->skip) run(Pass::kMuonMomentum, batch, verdict);
}

void CpuBackend::muon_apply(const Batch& batch, const Verdict* verdict, Stream /*stream*/) const {
  if (!verdict->skip) run(Pass::kMuonApply, batch, verdict);
}

}  // namespace ampengine::kernels::cpu
