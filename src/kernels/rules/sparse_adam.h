// `torch.optim.SparseAdam` for sparse gradients, and Adam for dense ones.
#pragma once

#include "kernels/rules/adam.h"

namespace ampengine::kernels {

struct SparseAdam : Adam {
  static constexpr const char* kName = "SparseAdam";

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): a rule hides the defaults
  /// The moments of the rows without a gradient stand still, and so do their weights.
  static SparseStep sparse_step(const Options& options) {
    return options.weight_decay == 0 ? SparseStep::kRows : SparseStep::kRefused;
  }

  struct Factors : Adam::Factors {
    double eps_factor = 1;  ///< `SparseAdam` adds eps before the bias correction, and Adam after.
  };

  static AMPENGINE_INLINE Factors begin_step(const Options& options, const ParamRow& row,
                                             std::int64_t step) {
    const Adam::Factors factors = Adam::begin_step(options, row, step);
    return {factors, row.is_sparse ? factors.second_correction : 1};
  }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

  template <class T>
  struct Update : Adam::Update<T> {
    AMPENGINE_INLINE Update(const Options& options, const Factors& factors,
                            const StepDecision& decision)
        : Adam::Update<T>(options, factors, decision) {
      this->eps = static_cast<T>(options.eps * factors.eps_factor);
    }
  };

  using Passes = List<Elementwise<SparseAdam, Update>>;
};

}  // namespace ampengine::kernels
