// Adagrad (Duchi et al., 2011), as in `torch.optim.Adagrad`.
#pragma once

#include "kernels/rules/rule.h"

namespace ampengine::kernels {

struct Adagrad : RuleDefaults {
  static constexpr const char* kName = "Adagrad";
  /// Without `initial_accumulator_value`, so that it starts at zero as all state does.
  static constexpr const char* kState[] = {"sum_of_squares"};

  struct Options {
    double lr = 1e-2;
    double eps = 1e-10;
    double weight_decay = 0;
    double lr_decay = 0;
    double initial_accumulator_value = 0;

    void fields(const auto& visit) {
      visit("lr", lr, kNotNegative);
      visit("eps", eps, kNotNegative);
      visit("weight_decay", weight_decay, kNotNegative);
      visit("lr_decay", lr_decay, kNotNegative);
      visit("initial_accumulator_value", initial_accumulator_value, kNotNegative);
    }
  };

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): a rule hides the defaults
  static SparseStep sparse_step(const Options& options) {
    return options.weight_decay == 0 ? SparseStep::kRows : SparseStep::kDense;
  }

  struct Factors {
    double lr_scale;
  };

  static AMPENGINE_INLINE Factors begin_step(const Options& options, const ParamRow& /*row*/,
                                             std::int64_t step) {
    return {1 / (1 + static_cast<double>(step - 1) * options.lr_decay)};
  }

  template <class T>
  struct Update {
    AMPENGINE_INLINE Update(const Options& options, const Factors& factors,
                            const StepDecision& decision)
        : decay(static_cast<T>(options.weight_decay)),
          start(static_cast<T>(options.initial_accumulator_value)),
          eps(static_cast<T>(options.eps)),
          step_size(static_cast<T>(options.lr * decision.lr_factor * factors.lr_scale)) {}

    template <class At>
    AMPENGINE_INLINE void operator()(At& at) const {
      const auto w = at.weight();
      auto g = at.grad();
      if (decay != 0) g = g + w * decay;
      const auto sum = at.state(0) + g * g;
      at.set_state(0, sum);
      at.set_weight(w - g / (At::Maths::root(sum + start) + eps) * step_size);
    }

    T decay, start, eps, step_size;
  };

  using Passes = List<Elementwise<Adagrad, Update>>;
};

}  // namespace ampengine::kernels
