// Stochastic gradient descent with momentum, as `torch::optim::SGD` without dampening.
#pragma once

#include "kernels/rules/rule.h"

namespace ampengine::kernels {

struct Sgd : RuleDefaults {
  static constexpr const char* kName = "SGD";
  static constexpr const char* kState[] = {"momentum_buffer"};

  struct Options {
    double lr = 1e-3;
    double weight_decay = 0;
    double momentum = 0;
    bool nesterov = false;

    void fields(const auto& visit) {
      visit("lr", lr, kNotNegative);
      visit("weight_decay", weight_decay, kNotNegative);
      visit("momentum", momentum, kNotNegative);
      visit("nesterov", nesterov, kSwitch);
    }
  };

  static std::size_t state_in_use(const Options& options) { return options.momentum != 0 ? 1 : 0; }

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): a rule hides the defaults
  static SparseStep sparse_step(const Options& options) {
    return options.momentum == 0 && options.weight_decay == 0 ? SparseStep::kRows
                                                              : SparseStep::kDense;
  }

  static const char* conflict_in(const Options& options) {
    return options.nesterov && options.momentum == 0
               ? "nesterov is on, but momentum is 0; set a momentum, or turn nesterov off"
               : nullptr;
  }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

  template <class T>
  struct Update {
    AMPENGINE_INLINE Update(const Options& options, const Factors& /*factors*/,
                            const StepDecision& decision)
        : decay(static_cast<T>(options.weight_decay)),
          momentum(static_cast<T>(options.momentum)),
          step_size(static_cast<T>(options.lr * decision.lr_factor)),
          has_buffer(options.momentum != 0),
          nesterov(options.nesterov) {}

    template <class At>
    AMPENGINE_INLINE void operator()(At& at) const {
      const auto w = at.weight();
      auto g = at.grad();
      if (decay != 0) g = g + w * decay;
      if (has_buffer) {
        const auto buffer = at.state(0) * momentum + g;
        at.set_state(0, buffer);
        g = nesterov ? g + buffer * momentum : buffer;
      }
      at.set_weight(w - g * step_size);
    }

    T decay, momentum, step_size;
    bool has_buffer, nesterov;
  };

  using Passes = List<Elementwise<Sgd, Update>>;
};

}  // namespace ampengine::kernels
