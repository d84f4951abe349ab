// What each pass does to the elements at one index. A back end adds only the walk over a chunk.
#pragma once

#include <cstdint>

#include "kernels/rules/adam.h"
#include "kernels/rules/compact_adam.h"
#include "kernels/rules/muon.h"
#include "kernels/storage/weights.h"

namespace ampengine::kernels {

/// `kLambSums` forms the sums of `kLambMoments` again, and writes nothing.
enum class Pass : std::uint8_t {
  kScan,
  kMultiply,
  kAdam,
  kLambMoments,
  kLambSums,
  kLambApply,
  kCompactAdam,
  kMuonMomentum,
  kMuonApply
};

template <Pass Which>
inline constexpr bool kPassHasSums =
    Which == Pass::kScan || Which == Pass::kLambMoments || Which == Pass::kLambSums;

/// The slots that an update's pass is for. It leaves the others alone.
template <Pass Which>
inline constexpr Method kMethodOf =
    Which == Pass::kCompactAdam                                 ? Method::kCompactAdam
    : Which == Pass::kMuonMomentum || Which == Pass::kMuonApply ? Method::kMuon
                                                                : Method::kAdam;

template <Pass Which, class S>
class GradientPass {
 public:
  using Stored = S;
  static constexpr bool kReadOnly = Which == Pass::kScan;

  AMPENGINE_INLINE GradientPass(const Slot& slot, std::int64_t offset, const Verdict* verdict)
      : grad_(static_cast<S*>(slot.grad) + offset),
        multiplier_(Which == Pass::kMultiply ? verdict->multiplier : 1) {}

  [[nodiscard]] AMPENGINE_INLINE bool aligned() const { return is_aligned(grad_); }

  template <class Lanes>
  AMPENGINE_INLINE void operator()(Lanes& lanes, int i) const {
    const auto g = Lanes::load(grad_ + i);
    if constexpr (Which == Pass::kScan) {
      lanes.add_squares(g);
      lanes.add_peak(g);
    } else {
      Lanes::store(grad_ + i, multiplier_(g));
    }
  }

 private:
  S* grad_;
  Multiplier<Real<S>> multiplier_;
};

/// Adam is one pass. LAMB needs |u| before it can move a weight, so it takes two, and the second
/// works u out again from the moments, which costs no memory.
template <Pass Which, class Grad, class Weights>
class UpdatePass {
 public:
  using Stored = Real<Grad>;  ///< The widest of the arrays.
  static constexpr bool kReadOnly = false;

  AMPENGINE_INLINE UpdatePass(const Slot& slot, std::int64_t offset,
                              const AdamMaths<Real<Grad>>& maths)
      : grad_(static_cast<const Grad*>(slot.grad) + offset),
        weights_(slot, offset),
        exp_avg_(static_cast<Real<Grad>*>(slot.exp_avg) + offset),
        exp_avg_sq_(static_cast<Real<Grad>*>(slot.exp_avg_sq) + offset),
        maths_(maths) {}

  [[nodiscard]] AMPENGINE_INLINE bool aligned() const {
    return is_aligned(grad_) && weights_.aligned() && is_aligned(exp_avg_) &&
           is_aligned(exp_avg_sq_);
  }

  template <class Lanes>
  AMPENGINE_INLINE void operator()(Lanes& lanes, int i) const {
    const auto w = weights_.template load<Lanes>(i);
    auto m = Lanes::load(exp_avg_ + i);
    auto v = Lanes::load(exp_avg_sq_ + i);
    if constexpr (Which == Pass::kAdam || Which == Pass::kLambMoments) {
      maths_.advance(Lanes::load(grad_ + i), w, m, v);
      Lanes::store(exp_avg_ + i, m);
      Lanes::store(exp_avg_sq_ + i, v);
    }
    const auto u = maths_.direction(w, m, Lanes::root(v));
    if constexpr (kPassHasSums<Which>) {
      lanes.add_squares(w);
      lanes.add_direction_squares(u);
    } else {
      weights_.template store<Lanes>(i, maths_.descend(w, u));
    }
  }

 private:
  const Grad* grad_;
  Weights weights_;
  Real<Grad>* exp_avg_;
  Real<Grad>* exp_avg_sq_;
  AdamMaths<Real<Grad>> maths_;
};

template <Pass Which, class Grad, class Weights, class Walk>
AMPENGINE_INLINE Partial walk_update(const Batch& batch, const Verdict& verdict, std::int32_t index,
                                     const Span& span, const Walk& walk) {
  const Slot& slot = batch.slots[index];
  const Hyper& hyper = batch.groups[slot.group];
  if constexpr (Which == Pass::kMuonApply) {
    return walk(MuonApplyPass<Real<Grad>, Weights>(slot, span.offset, hyper, verdict), span.length);
  } else {
    const AdamMaths<Real<Grad>> maths(hyper, batch.factors[index], verdict);
    if constexpr (Which == Pass::kCompactAdam) {
      walk.in_groups(CompactPass<Grad, Weights>(slot, span.offset, maths, batch.factors[index]),
                     span.length);
      return {};
    } else {
      return walk(UpdatePass<Which, Grad, Weights>(slot, span.offset, maths), span.length);
    }
  }
}

/// Picks the way in which the slot's weights are stored. `S` is the type of its gradient.
template <Pass Which, class S, class Walk>
AMPENGINE_INLINE Partial walk_weights(const Batch& batch, const Verdict& verdict,
                                      std::int32_t index, const Span& span, const Walk& walk) {
  const Slot& slot = batch.slots[index];
  if constexpr (std::is_same_v<S, float> || std::is_same_v<S, F16>) {
    if (slot.master != nullptr && slot.weight_dtype == Dtype::kF16)
      return walk_update<Which, S, MasteredWeights<F16>>(batch, verdict, index, span, walk);
  }
  if constexpr (std::is_same_v<S, float> || std::is_same_v<S, BF16>) {
    if (slot.master != nullptr)
      return walk_update<Which, S, MasteredWeights<BF16>>(batch, verdict, index, span, walk);
    if constexpr (Which == Pass::kCompactAdam) {
      if (slot.remainder != nullptr)
        return walk_update<Which, S, SplitWeights>(batch, verdict, index, span, walk);
    }
  }
  return walk_update<Which, S, PlainWeights<S>>(batch, verdict, index, span, walk);
}

template <Pass Which, class S, class Walk>
AMPENGINE_INLINE Partial walk_typed_chunk(const Batch& batch, const Verdict* verdict,
                                          std::int64_t chunk, const Walk& walk) {
  const std::int32_t index = batch.chunk_slots[chunk];
  const Slot& slot = batch.slots[index];
  const Span span = span_of(slot, chunk);
  if constexpr (Which == Pass::kScan || Which == Pass::kMultiply) {
    Partial sums = walk(GradientPass<Which, S>(slot, span.offset, verdict), span.length);
    sums.squares *= slot.norm_share;
    return sums;
  } else if constexpr (Which == Pass::kCompactAdam && std::is_same_v<S, double>) {
    return {};  // fp64 weights keep full state
  } else {
    if (slot.method != kMethodOf<Which>) return {};
    if constexpr (Which == Pass::kMuonMomentum) {
      return walk(MuonMomentumPass<S>(slot, span.offset, batch.groups[slot.group], *verdict),
                  span.length);
    } else {
      return walk_weights<Which, S>(batch, *verdict, index, span, walk);
    }
  }
}

/// Returns `walk(pass, length)` for the pass that fits the chunk's type.
template <Pass Which, class Walk>
AMPENGINE_INLINE Partial walk_chunk(const Batch& batch, const Verdict* verdict, std::int64_t chunk,
                                    const Walk& walk) {
  switch (batch.slots[batch.chunk_slots[chunk]].dtype) {
    case Dtype::kF32:
      return walk_typed_chunk<Which, float>(batch, verdict, chunk, walk);
    case Dtype::kF16:
      return walk_typed_chunk<Which, F16>(batch, verdict, chunk, walk);
    case Dtype::kBF16:
      return walk_typed_chunk<Which, BF16>(batch, verdict, chunk, walk);
    default:
      return walk_typed_chunk<Which, double>(batch, verdict, chunk, walk);
  }
}

/// Stores the sums over a whole chunk, with the peak made relative to the slot's limit.
AMPENGINE_INLINE void store_partial(const Batch& batch, std::int64_t chunk, Partial sums) {
  sums.peak /= gradient_limit(batch.slots[batch.chunk_slots[chunk]]);
  batch.partials[chunk] = sums;
}

}  // namespace ampengine::kernels
