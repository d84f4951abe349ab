// Adam's and LAMB's formulas, once, for scalars, SIMD vectors and CUDA.
#pragma once

#include <cmath>

#include "kernels/tables.h"

namespace ampengine::kernels {

/// A multiplier as two factors. Clipping a gradient near the top of fp32's range takes a
/// multiplier below the bottom of it.
template <class T>
struct Multiplier {
  AMPENGINE_INLINE explicit Multiplier(double value)
      : first(fabs(value) < 0x1p-100 ? static_cast<T>(0x1p-100) : T{1}),
        second(static_cast<T>(fabs(value) < 0x1p-100 ? value * 0x1p100 : value)) {}

  template <class V>
  AMPENGINE_INLINE V operator()(const V& value) const {
    return value * first * second;
  }

  T first;
  T second;
};

/// One slot's update at one step, in the precision of its arithmetic.
template <class T>
class AdamMaths {
 public:
  AMPENGINE_INLINE AdamMaths(const Hyper& hyper, const SlotFactors& factors, const Verdict& verdict)
      : multiplier_(verdict.multiplier),
        coupled_decay_(static_cast<T>(hyper.adamw_mode ? 0 : hyper.weight_decay)),
        decoupled_decay_(static_cast<T>(hyper.adamw_mode ? hyper.weight_decay : 0)),
        beta1_(static_cast<T>(hyper.beta1)),
        grad_share_(static_cast<T>(hyper.grad_averaging ? 1 - hyper.beta1 : 1)),
        beta2_(static_cast<T>(hyper.beta2)),
        square_share_(static_cast<T>(1 - hyper.beta2)),
        first_correction_(static_cast<T>(factors.first_correction)),
        second_correction_(static_cast<T>(factors.second_correction)),
        eps_(static_cast<T>(hyper.eps)),
        step_size_(static_cast<T>(hyper.lr * verdict.lr_factor * factors.trust)) {}

  template <class V>
  [[nodiscard]] AMPENGINE_INLINE V unscaled(const V& grad) const {
    return multiplier_(grad);
  }
  // A decay of zero is skipped, not multiplied: an infinite weight, as in a mask, must stay so.
  [[nodiscard]] AMPENGINE_INLINE bool has_penalty() const { return coupled_decay_ != 0; }
  template <class V>
  [[nodiscard]] AMPENGINE_INLINE V with_penalty(const V& g, const V& w) const {
    return g + w * coupled_decay_;
  }

  template <class V>
  AMPENGINE_INLINE void advance(const V& scaled_grad, const V& w, V& m, V& v) const {
    V g = unscaled(scaled_grad);
    if (has_penalty()) g = with_penalty(g, w);
    m = m * beta1_ + g * grad_share_;
    v = v * beta2_ + g * square_share_ * g;
  }

  /// The same for a first moment and a root of the second that have already decayed.
  template <class Lanes, class V>
  AMPENGINE_INLINE void add_to_decayed(const V& g, V& m, V& root) const {
    root = Lanes::root(root * root + g * square_share_ * g);
    m = m + g * grad_share_;
  }
  [[nodiscard]] AMPENGINE_INLINE T beta1() const { return beta1_; }

  /// `root` is the second moment's.
  template <class V>
  [[nodiscard]] AMPENGINE_INLINE V direction(const V& w, const V& m, const V& root) const {
    const V u = (m * first_correction_) / (root * second_correction_ + eps_);
    return decoupled_decay_ != 0 ? u + w * decoupled_decay_ : u;
  }

  template <class V>
  [[nodiscard]] AMPENGINE_INLINE V descend(const V& w, const V& u) const {
    return w - u * step_size_;
  }

 private:
  Multiplier<T> multiplier_;
  T coupled_decay_;
  T decoupled_decay_;
  T beta1_;
  T grad_share_;
  T beta2_;
  T square_share_;
  T first_correction_;
  T second_correction_;
  T eps_;
  T step_size_;
};

/// Counts a step for one slot and works out its bias corrections.
AMPENGINE_INLINE void begin_step(const Batch& batch, std::int64_t index) {
  const Slot& slot = batch.slots[index];
  const Hyper& hyper = batch.groups[slot.group];
  SlotFactors factors{.root_decay = sqrt(hyper.beta2), .step = ++*slot.step};
  const auto t = static_cast<double>(factors.step);
  if (hyper.bias_correction) {
    factors.first_correction = 1 / (1 - pow(hyper.beta1, t));
    factors.second_correction = 1 / sqrt(1 - pow(hyper.beta2, t));
  }
  batch.factors[index] = factors;
}

/// LAMB's ratio for one slot, from the sum of its chunks' partials.
AMPENGINE_INLINE void set_trust(const Batch& batch, std::int64_t index, const Partial& sum) {
  const Hyper& hyper = batch.groups[batch.slots[index].group];
  const bool adapts = hyper.weight_decay != 0 || hyper.use_nvlamb;
  if (adapts && sum.squares != 0 && sum.direction_squares != 0) {
    batch.factors[index].trust = sqrt(sum.squares) / sqrt(sum.direction_squares);
  }
}

}  // namespace ampengine::kernels
