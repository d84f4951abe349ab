// RMSprop (Tieleman and Hinton, 2012), as in `torch.optim.RMSprop`.
#pragma once

#include "kernels/rules/rule.h"

namespace ampengine::kernels {

struct RmsProp : RuleDefaults {
  static constexpr const char* kName = "RMSprop";
  static constexpr const char* kState[] = {"square_avg", "momentum_buffer", "grad_avg"};
  static constexpr int kSquareAvg = 0;
  static constexpr int kMomentumBuffer = 1;
  static constexpr int kGradAvg = 2;

  struct Options {
    double lr = 1e-2;
    double eps = 1e-8;
    double weight_decay = 0;
    double alpha = 0.99;
    double momentum = 0;
    bool centered = false;

    void fields(const auto& visit) {
      visit("lr", lr, kNotNegative);
      visit("eps", eps, kNotNegative);
      visit("weight_decay", weight_decay, kNotNegative);
      visit("alpha", alpha, kBelowOne);
      visit("momentum", momentum, kNotNegative);
      visit("centered", centered, kSwitch);
    }
  };

  static std::size_t state_in_use(const Options& options) {
    return options.centered ? 3 : options.momentum != 0 ? 2 : 1;
  }

  /// Every element's mean square decays in every step.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): a rule hides the defaults
  static SparseStep sparse_step(const Options& /*options*/) { return SparseStep::kDense; }

  template <class T>
  struct Update {
    AMPENGINE_INLINE Update(const Options& options, const Factors& /*factors*/,
                            const StepDecision& decision)
        : decay(static_cast<T>(options.weight_decay)),
          alpha(static_cast<T>(options.alpha)),
          share(static_cast<T>(1 - options.alpha)),
          momentum(static_cast<T>(options.momentum)),
          eps(static_cast<T>(options.eps)),
          step_size(static_cast<T>(options.lr * decision.lr_factor)),
          centered(options.centered) {}

    template <class At>
    AMPENGINE_INLINE void operator()(At& at) const {
      const auto w = at.weight();
      auto g = at.grad();
      if (decay != 0) g = g + w * decay;
      auto square = at.state(kSquareAvg) * alpha + g * share * g;
      at.set_state(kSquareAvg, square);
      if (centered) {
        const auto mean = at.state(kGradAvg) * alpha + g * share;
        at.set_state(kGradAvg, mean);
        // With a steady gradient, rounding can leave the variance below 0, and its root NaN.
        square = square - mean * mean;
        square = square * At::Maths::sign(square);
      }
      auto direction = g / (At::Maths::root(square) + eps);
      if (momentum != 0) {
        direction = at.state(kMomentumBuffer) * momentum + direction;
        at.set_state(kMomentumBuffer, direction);
      }
      at.set_weight(w - direction * step_size);
    }

    T decay, alpha, share, momentum, eps, step_size;
    bool centered;
  };

  using Passes = List<Elementwise<RmsProp, Update>>;
};

}  // namespace ampengine::kernels
