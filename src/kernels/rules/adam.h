// Adam and AdamW (Kingma and Ba, 2015; Loshchilov and Hutter, 2019).
#pragma once

#include "kernels/rules/rule.h"

namespace ampengine::kernels {

struct Adam : RuleDefaults {
  static constexpr const char* kName = "Adam";
  static constexpr const char* kState[] = {"exp_avg", "exp_avg_sq"};
  static constexpr int kExpAvg = 0;
  static constexpr int kExpAvgSq = 1;

  struct Options {
    double lr = 1e-3;
    double beta1 = 0.9;
    double beta2 = 0.999;
    double eps = 1e-8;
    double weight_decay = 0;
    bool bias_correction = true;
    bool adamw_mode = true;

    void fields(const auto& visit) {
      visit("lr", lr, kNotNegative);
      visit("eps", eps, kNotNegative);
      visit("weight_decay", weight_decay, kNotNegative);
      visit("beta1", beta1, kBelowOne);
      visit("beta2", beta2, kBelowOne);
      visit("bias_correction", bias_correction, kSwitch);
      visit("adamw_mode", adamw_mode, kSwitch);
    }
  };

  struct Factors {
    double first_correction = 1;   ///< 1 / (1 - beta1^t)
    double second_correction = 1;  ///< 1 / sqrt(1 - beta2^t)
  };

  static AMPENGINE_INLINE Factors begin_step(const Options& options, const ParamRow& /*row*/,
                                             std::int64_t step) {
    if (!options.bias_correction) return {};
    const auto t = static_cast<double>(step);
    return {.first_correction = 1 / (1 - pow(options.beta1, t)),
            .second_correction = 1 / sqrt(1 - pow(options.beta2, t))};
  }

  /// The update in `T`, float or double. LAMB and compact state use its parts.
  template <class T>
  struct Update {
    AMPENGINE_INLINE Update(const Options& options, const Factors& factors,
                            const StepDecision& decision)
        : coupled_decay(static_cast<T>(options.adamw_mode ? 0 : options.weight_decay)),
          decoupled_decay(static_cast<T>(options.adamw_mode ? options.weight_decay : 0)),
          beta1(static_cast<T>(options.beta1)),
          grad_share(static_cast<T>(1 - options.beta1)),
          beta2(static_cast<T>(options.beta2)),
          square_share(static_cast<T>(1 - options.beta2)),
          first_correction(static_cast<T>(factors.first_correction)),
          second_correction(static_cast<T>(factors.second_correction)),
          eps(static_cast<T>(options.eps)),
          step_size(static_cast<T>(options.lr * decision.lr_factor)) {}

    template <class At>
    AMPENGINE_INLINE void operator()(At& at) const {
      const auto w = at.weight();
      at.set_weight(descend(w, advance(at, w)));
    }

    /// Updates the moments, and returns the direction in which the weight `w` should fall.
    template <class At, class V>
    AMPENGINE_INLINE V advance(At& at, const V& w) const {
      V m = at.state(kExpAvg);
      V v = at.state(kExpAvgSq);
      V g = at.grad();
      // A decay of zero is skipped, not multiplied: an infinite weight, as in a mask, must stay so.
      if (coupled_decay != 0) g = g + w * coupled_decay;
      m = m * beta1 + g * grad_share;
      v = v * beta2 + g * square_share * g;
      at.set_state(kExpAvg, m);
      at.set_state(kExpAvgSq, v);
      return direction(w, m, At::Maths::root(v));
    }

    /// `root` is the square root of the second moment.
    template <class V>
    [[nodiscard]] AMPENGINE_INLINE V direction(const V& w, const V& m, const V& root) const {
      const V u = (m * first_correction) / (root * second_correction + eps);
      return decoupled_decay != 0 ? u + w * decoupled_decay : u;
    }

    template <class V>
    [[nodiscard]] AMPENGINE_INLINE V descend(const V& w, const V& u) const {
      return w - u * step_size;
    }

    T coupled_decay, decoupled_decay;
    T beta1, grad_share, beta2, square_share;
    T first_correction, second_correction, eps, step_size;
  };

  using Passes = List<Elementwise<Adam, Update>>;
};

}  // namespace ampengine::kernels
