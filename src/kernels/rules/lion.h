// Lion (Chen et al., 2023): each weight moves by the learning rate, against the sign of a blend of
// its momentum and its gradient. It keeps half of Adam's state.
#pragma once

#include "kernels/rules/rule.h"

namespace ampengine::kernels {

struct Lion : RuleDefaults {
  static constexpr const char* kName = "Lion";
  static constexpr const char* kState[] = {"exp_avg"};

  struct Options {
    double lr = 1e-3;
    double beta1 = 0.9;   ///< The momentum's share in the blend.
    double beta2 = 0.99;  ///< Its share in the next momentum.
    double weight_decay = 0;

    void fields(const auto& visit) {
      visit("lr", lr, kNotNegative);
      visit("beta1", beta1, kBelowOne);
      visit("beta2", beta2, kBelowOne);
      visit("weight_decay", weight_decay, kNotNegative);
    }
  };

  template <class T>
  struct Update {
    AMPENGINE_INLINE Update(const Options& options, const Factors& /*factors*/,
                            const StepDecision& decision)
        : beta1(static_cast<T>(options.beta1)),
          grad_share1(static_cast<T>(1 - options.beta1)),
          beta2(static_cast<T>(options.beta2)),
          grad_share2(static_cast<T>(1 - options.beta2)),
          decay(static_cast<T>(options.weight_decay)),
          step_size(static_cast<T>(options.lr * decision.lr_factor)) {}

    template <class At>
    AMPENGINE_INLINE void operator()(At& at) const {
      const auto w = at.weight();
      const auto g = at.grad();
      const auto m = at.state(0);
      // The sign of a NaN is NaN, so that it shows in the weight, as it does with the other rules.
      const auto u = At::Maths::sign(m * beta1 + g * grad_share1);
      // A decay of zero is skipped, not multiplied: an infinite weight, as in a mask, must stay so.
      at.set_weight(w - (decay != 0 ? u + w * decay : u) * step_size);
      at.set_state(0, m * beta2 + g * grad_share2);
    }

    T beta1, grad_share1, beta2, grad_share2, decay, step_size;
  };

  using Passes = List<Elementwise<Lion, Update>>;
};

}  // namespace ampengine::kernels
