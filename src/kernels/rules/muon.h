// Muon (Jordan et al., 2024), as in `torch.optim.Muon`: momentum, orthogonalised for each matrix.
#pragma once

#include "kernels/rules/rule.h"

namespace ampengine::kernels {

struct Muon : RuleDefaults {
  static constexpr const char* kName = "Muon";
  static constexpr const char* kState[] = {"momentum_buffer"};
  static constexpr bool kHasScratch = true;  ///< For the direction.

  struct Options {
    double lr = 1e-3;
    double eps = 1e-7;
    double weight_decay = 0.1;
    double momentum = 0.95;
    double ns_a = 3.4445, ns_b = -4.775, ns_c = 2.0315;
    std::int64_t ns_steps = 5;
    bool nesterov = true;
    bool match_rms_adamw = false;

    void fields(const auto& visit) {
      constexpr Range kFinite = {-kNotNegative.most, kNotNegative.most, "finite"};
      visit("lr", lr, kNotNegative);
      visit("eps", eps, kNotNegative);
      visit("weight_decay", weight_decay, kNotNegative);
      visit("momentum", momentum, kBelowOne);
      visit("nesterov", nesterov, kSwitch);
      visit("ns_steps", ns_steps, Range{0, 99, "from 0 to 99"});
      visit("ns_a", ns_a, kFinite);
      visit("ns_b", ns_b, kFinite);
      visit("ns_c", ns_c, kFinite);
      visit("match_rms_adamw", match_rms_adamw, kSwitch);
    }
  };

  struct Factors {
    double lr_scale;  ///< Fits the learning rate to the matrix's shape.
  };

  static AMPENGINE_INLINE Factors begin_step(const Options& options, const ParamRow& row,
                                             std::int64_t /*step*/) {
    const auto rows = static_cast<double>(row.shape[0]);
    const double columns = fmax(1.0, static_cast<double>(row.shape[1]));
    return {options.match_rms_adamw ? 0.2 * sqrt(fmax(rows, columns))
                                    : sqrt(fmax(1.0, rows / columns))};
  }

  template <class T>
  struct UpdateMomentum {
    AMPENGINE_INLINE UpdateMomentum(const Options& options, const Factors& /*factors*/,
                                    const StepDecision& /*decision*/)
        : grad_share(static_cast<T>(1 - options.momentum)), nesterov(options.nesterov) {}

    template <class At>
    AMPENGINE_INLINE void operator()(At& at) const {
      const auto g = at.grad();
      auto m = at.state(0);
      m = m + (g - m) * grad_share;
      at.set_state(0, m);
      at.set_scratch(nesterov ? m + (g - m) * grad_share : m);
    }

    T grad_share;
    bool nesterov;
  };

  /// This pass is matmuls, which the host queues: see optim/newton_schulz.cpp.
  struct Orthogonalise : PassOver<Over::kHost> {};

  template <class T>
  struct MoveWeights {
    AMPENGINE_INLINE MoveWeights(const Options& options, const Factors& factors,
                                 const StepDecision& decision)
        : decay(static_cast<T>(options.lr * decision.lr_factor * options.weight_decay)),
          step_size(static_cast<T>(options.lr * decision.lr_factor * factors.lr_scale)) {}

    template <class At>
    AMPENGINE_INLINE void operator()(At& at) const {
      const auto w = at.weight();
      const auto move = at.scratch() * step_size;
      at.set_weight(w - (decay != 0 ? move + w * decay : move));
    }

    T decay, step_size;
  };

  using Passes =
      List<Elementwise<Muon, UpdateMomentum>, Orthogonalise, Elementwise<Muon, MoveWeights>>;
};

}  // namespace ampengine::kernels
