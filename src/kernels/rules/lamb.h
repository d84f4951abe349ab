// LAMB (You et al., 2020): Adam's direction u, times the trust ratio |w| / |u| of each tensor. No
// weight can move until |u| is known, so u is worked out twice, which takes no memory.
#pragma once

#include "kernels/rules/adam.h"

namespace ampengine::kernels {

struct Lamb : Adam {
  static constexpr const char* kName = "LAMB";

  struct Options : Adam::Options {
    Options() : Adam::Options{.eps = 1e-6, .weight_decay = 0.01} {}

    double max_grad_norm = 1;
    bool grad_averaging = true;
    bool use_nvlamb = false;

    // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): templates cannot be virtual
    void fields(const auto& visit) {
      Adam::Options::fields(visit);
      visit("max_grad_norm", max_grad_norm,
            Range{0x1p-1074, HUGE_VAL, "above 0, or infinity for no clipping"});
      visit("grad_averaging", grad_averaging, kSwitch);
      visit("use_nvlamb", use_nvlamb, kSwitch);
    }
  };

  struct Factors : Adam::Factors {
    double trust_ratio = 1;
  };

  static AMPENGINE_INLINE Factors begin_step(const Options& options, const ParamRow& row,
                                             std::int64_t step) {
    return {Adam::begin_step(options, row, step)};
  }

  static AMPENGINE_INLINE void use_sums(const Options& options, const Sums& sums,
                                        Factors& factors) {
    const bool adapts = options.weight_decay != 0 || options.use_nvlamb;
    if (adapts && sums.squares != 0 && sums.direction_squares != 0)
      factors.trust_ratio = sqrt(sums.squares) / sqrt(sums.direction_squares);
  }

  /// What the three bodies below share.
  template <class T>
  struct Body {
    AMPENGINE_INLINE Body(const Options& options, const Factors& factors,
                          const StepDecision& decision)
        : adam(options, factors, decision) {
      if (!options.grad_averaging) adam.grad_share = 1;
      adam.step_size = static_cast<T>(options.lr * decision.lr_factor * factors.trust_ratio);
    }

    /// From moments that already have this step's gradient.
    template <class At, class V>
    AMPENGINE_INLINE V direction(const At& at, const V& w) const {
      return adam.direction(w, at.state(kExpAvg), At::Maths::root(at.state(kExpAvgSq)));
    }

    Adam::Update<T> adam;
  };

  template <class T>
  struct UpdateMoments : Body<T> {
    using Body<T>::Body;
    template <class At>
    AMPENGINE_INLINE void operator()(At& at) const {
      const auto w = at.weight();
      at.add_squares(w, this->adam.advance(at, w));
    }
  };

  template <class T>
  struct SumAgain : Body<T> {
    using Body<T>::Body;
    template <class At>
    AMPENGINE_INLINE void operator()(At& at) const {
      const auto w = at.weight();
      at.add_squares(w, this->direction(at, w));
    }
  };

  template <class T>
  struct MoveWeights : Body<T> {
    using Body<T>::Body;
    template <class At>
    AMPENGINE_INLINE void operator()(At& at) const {
      const auto w = at.weight();
      at.set_weight(this->adam.descend(w, this->direction(at, w)));
    }
  };

  using Passes = List<ElementwiseWithSums<Lamb, UpdateMoments, SumAgain>, UseSums<Lamb>,
                      Elementwise<Lamb, MoveWeights>>;
};

}  // namespace ampengine::kernels
