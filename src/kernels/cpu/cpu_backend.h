#pragma once

#include "kernels/backend.h"
#include "kernels/cpu/instruction_set.h"
#include "kernels/cpu/threads.h"

namespace ampengine::kernels::cpu {

class CpuBackend final : public Backend {
 public:
  CpuBackend(const InstructionSet& set, Threads threads) : set_(&set), threads_(threads) {}

  [[nodiscard]] const char* name() const override { return set_->name; }
  void scan(const Batch& batch, Stream stream) const override;
  void decide(const Decision& decision, Stream stream) const override;
  void blame(const Batch& batch, const Verdict* verdict, Stream stream) const override;
  void update_scale(ScalerState* state, const ScalerRule* rule, Stream stream) const override;
  void multiply(const Batch& batch, const Verdict* verdict, Stream stream) const override;
  void adam(const Batch& batch, const Verdict* verdict, Stream stream) const override;
  void lamb(const Batch& batch, const Verdict* verdict, Stream stream) const override;
  void muon_momentum(const Batch& batch, const Verdict* verdict, Stream stream) const override;
  void muon_apply(const Batch& batch, const Verdict* verdict, Stream stream) const override;

 private:
  void run(Pass pass, const Batch& batch, const Verdict* verdict) const;

  const InstructionSet* set_;
  Threads threads_;
};

}  // namespace ampengine::kernels::cpu
