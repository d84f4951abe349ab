// Runs passes on the real CUDA back end, as `ParamTable` does.
#pragma once

#include "kernels/cuda/cuda_backend.h"
#include "kernels/passes.h"

namespace ampengine::test {

template <class Pass>
void launch(const kernels::PassInputs& inputs, kernels::Stream stream = nullptr) {
  kernels::cuda::backend().run(kernels::kPassId<Pass>, inputs, stream);
}

inline void launch_scan(const kernels::DeviceTable& table, kernels::Stream stream = nullptr) {
  launch<kernels::ScanGradients>({table}, stream);
  launch<kernels::SumTotal>({table}, stream);
}

/// It leaves out Muon's matmuls.
template <class Rule>
void launch_update(const kernels::DeviceTable& table, const kernels::StepDecision& decision,
                   kernels::Stream stream = nullptr) {
  kernels::PassesOf<Rule>::for_each([&]<class Pass>() {
    launch<Pass>({.table = table, .decision = &decision, .rule = kernels::kRuleId<Rule>}, stream);
  });
}

}  // namespace ampengine::test
