// What each pass does to the elements at one index. A back end adds only the walk over a chunk.
#pragma once

#include <cstdint>

#include "kernels/adam_maths.h"

namespace ampengine::kernels {

/// `kLambSums` forms the sums of `kLambMoments` again, and writes nothing.
enum class Pass : std::uint8_t { kScan, kMultiply, kAdam, kLambMoments, kLambSums, kLambApply };

template <Pass Which>
inline constexpr bool kPassHasSums =
    Which == Pass::kScan || Which == Pass::kLambMoments || Which == Pass::kLambSums;

AMPENGINE_INLINE bool is_aligned(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % 16 == 0;
}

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

/// Weights that are updated as they are stored.
template <class S>
class PlainWeights {
 public:
  AMPENGINE_INLINE PlainWeights(const Slot& slot, std::int64_t offset)
      : weight_(static_cast<S*>(slot.weight) + offset) {}

  [[nodiscard]] AMPENGINE_INLINE bool aligned() const { return is_aligned(weight_); }

  template <class Lanes>
  [[nodiscard]] AMPENGINE_INLINE auto load(int i) const {
    return Lanes::load(weight_ + i);
  }
  template <class Lanes, class V>
  AMPENGINE_INLINE void store(int i, const V& w) const {
    Lanes::store(weight_ + i, w);
  }

 private:
  S* weight_;
};

/// 16-bit weights with fp32 masters. A weight that is not its rounded master was written by the
/// user, and takes the master's place.
template <class S>
class MasteredWeights {
 public:
  AMPENGINE_INLINE MasteredWeights(const Slot& slot, std::int64_t offset)
      : weight_(static_cast<S*>(slot.weight) + offset), master_(slot.master + offset) {}

  [[nodiscard]] AMPENGINE_INLINE bool aligned() const {
    return is_aligned(weight_) && is_aligned(master_);
  }

  template <class Lanes>
  [[nodiscard]] AMPENGINE_INLINE auto load(int i) const {
    return Lanes::template refine<S>(Lanes::load(weight_ + i), Lanes::load(master_ + i));
  }
  template <class Lanes, class V>
  AMPENGINE_INLINE void store(int i, const V& w) const {
    Lanes::store(master_ + i, w);
    Lanes::store(weight_ + i, w);
  }

 private:
  S* weight_;
  float* master_;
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
    const auto u = maths_.template direction<Lanes>(w, m, v);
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
  } else {
    const AdamMaths<Real<S>> maths(batch.groups[slot.group], batch.factors[index], *verdict);
    if constexpr (std::is_same_v<S, float>) {
      if (slot.weight_dtype == Dtype::kF16) {
        return walk(UpdatePass<Which, S, MasteredWeights<F16>>(slot, span.offset, maths),
                    span.length);
      }
      if (slot.weight_dtype == Dtype::kBF16) {
        return walk(UpdatePass<Which, S, MasteredWeights<BF16>>(slot, span.offset, maths),
                    span.length);
      }
    } else if constexpr (!std::is_same_v<S, double>) {
      if (slot.master != nullptr) {
        return walk(UpdatePass<Which, S, MasteredWeights<S>>(slot, span.offset, maths),
                    span.length);
      }
    }
    return walk(UpdatePass<Which, S, PlainWeights<S>>(slot, span.offset, maths), span.length);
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
