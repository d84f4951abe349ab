// Muon's element-wise work, before and after the matmuls that orthogonalise its direction.
#pragma once

#include <cstdint>

#include "kernels/rules/adam.h"
#include "kernels/storage/weights.h"

namespace ampengine::kernels {

template <class Grad>
class MuonMomentumPass {
 public:
  using Stored = Real<Grad>;
  static constexpr bool kReadOnly = false;

  AMPENGINE_INLINE MuonMomentumPass(const Slot& slot, std::int64_t offset, const Hyper& hyper,
                                    const Verdict& verdict)
      : grad_(static_cast<const Grad*>(slot.grad) + offset),
        momentum_(static_cast<Stored*>(slot.exp_avg) + offset),
        direction_(slot.direction + offset),
        multiplier_(verdict.multiplier),
        grad_share_(static_cast<Stored>(1 - hyper.momentum)),
        nesterov_(hyper.nesterov) {}

  [[nodiscard]] AMPENGINE_INLINE bool aligned() const {
    return is_aligned(grad_) && is_aligned(momentum_) && is_aligned(direction_);
  }

  template <class Lanes>
  AMPENGINE_INLINE void operator()(Lanes& /*lanes*/, int i) const {
    const auto g = multiplier_(Lanes::load(grad_ + i));
    auto m = Lanes::load(momentum_ + i);
    m = m + (g - m) * grad_share_;
    Lanes::store(momentum_ + i, m);
    Lanes::store(direction_ + i, nesterov_ ? m + (g - m) * grad_share_ : m);
  }

 private:
  const Grad* grad_;
  Stored* momentum_;
  BF16* direction_;
  Multiplier<Stored> multiplier_;
  Stored grad_share_;
  bool nesterov_;
};

template <class T, class Weights>
class MuonApplyPass {
 public:
  using Stored = T;
  static constexpr bool kReadOnly = false;

  AMPENGINE_INLINE MuonApplyPass(const Slot& slot, std::int64_t offset, const Hyper& hyper,
                                 const Verdict& verdict)
      : weights_(slot, offset),
        direction_(slot.direction + offset),
        decay_(static_cast<T>(hyper.lr * verdict.lr_factor * hyper.weight_decay)),
        step_size_(static_cast<T>(hyper.lr * verdict.lr_factor * slot.lr_scale)) {}

  [[nodiscard]] AMPENGINE_INLINE bool aligned() const {
    return weights_.aligned() && is_aligned(direction_);
  }

  template <class Lanes>
  AMPENGINE_INLINE void operator()(Lanes& /*lanes*/, int i) const {
    const auto w = weights_.template load<Lanes>(i);
    const auto move = Lanes::load(direction_ + i) * step_size_;
    weights_.template store<Lanes>(i, w - (decay_ != 0 ? move + w * decay_ : move));
  }

 private:
  Weights weights_;
  const BF16* direction_;
  T decay_;
  T step_size_;
};

}  // namespace ampengine::kernels
