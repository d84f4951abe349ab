// Adam on compact state. A group's codes can be written only when its scales are known, so the pass
// comes in phases, between which a back end finds the group's largest moments.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/rules/adam.h"
#include "kernels/simd/scalar_lanes.h"
#include "kernels/storage/compact_codes.h"
#include "kernels/storage/weights.h"

namespace ampengine::kernels {

static_assert(kChunkSize % kGroupSize == 0);

struct Place {
  int group;          ///< In the chunk.
  int element;        ///< In the group.
  std::uint32_t key;  ///< The group's.

  [[nodiscard]] AMPENGINE_INLINE int index() const { return group * kGroupSize + element; }
};

template <class Grad, class Weights>
class CompactPass {
 public:
  AMPENGINE_INLINE CompactPass(const Slot& slot, std::int64_t offset, const AdamMaths<float>& maths,
                               const SlotFactors& factors)
      : grad_(static_cast<const Grad*>(slot.grad) + offset),
        weights_(slot, offset),
        first_codes_(static_cast<std::int8_t*>(slot.exp_avg) + offset),
        root_codes_(static_cast<std::uint8_t*>(slot.exp_avg_sq) + offset),
        scales_(slot.scales + offset / kGroupSize),
        maths_(maths),
        root_decay_(static_cast<float>(factors.root_decay)),
        key_(dither_key(factors.step) + static_cast<std::uint32_t>(offset / kGroupSize)),
        scale_dither_(scale_dither(factors.step)) {}

  [[nodiscard]] AMPENGINE_INLINE bool aligned() const {
    return is_aligned(grad_) && weights_.aligned() && is_aligned(first_codes_) &&
           is_aligned(root_codes_);
  }

  // In these three, each lane is a group.
  template <class Lanes>
  [[nodiscard]] AMPENGINE_INLINE auto keys(int first_group) const {
    return murmur_mix(Lanes::lane_numbers() + (key_ + static_cast<std::uint32_t>(first_group)));
  }
  /// The scales times this step's decay. They give the moments before the gradient is added.
  template <class Lanes, class Words>
  [[nodiscard]] AMPENGINE_INLINE Moments<typename Lanes::Floats> decayed(
      const Words& stored) const {
    const auto scales = scales_of<Lanes>(stored);
    return {.first = scales.first * maths_.beta1(), .root = scales.root * root_decay_};
  }
  template <class Lanes, class Floats>
  [[nodiscard]] AMPENGINE_INLINE auto stored(const Moments<Floats>& scales) const {
    return stored_scales<Lanes>(scales, scale_dither_);
  }
  [[nodiscard]] AMPENGINE_INLINE std::uint32_t* scales_at(int group) const {
    return scales_ + group;
  }

  /// The moments with this step's gradient in them. It writes nothing.
  template <class Lanes>
  [[nodiscard]] AMPENGINE_INLINE auto advance(Place at, const Moments<float>& old) const {
    const int i = at.index();
    auto g = maths_.unscaled(Lanes::load(grad_ + i));
    if (maths_.has_penalty()) g = maths_.with_penalty(g, weights_.template load<Lanes>(i));
    auto m = first_moment_of<Lanes>(Lanes::load_bytes(first_codes_ + i), old.first);
    auto root = root_of<Lanes>(Lanes::load_bytes(root_codes_ + i), old.root);
    maths_.template add_to_decayed<Lanes>(g, m, root);
    return Moments<decltype(m)>{.first = m, .root = root};
  }

  template <class Lanes, class Floats>
  AMPENGINE_INLINE void move_weights(Place at, const Moments<Floats>& moments) const {
    const int i = at.index();
    const Floats w = weights_.template load<Lanes>(i);
    const Floats moved = maths_.descend(w, maths_.direction(w, moments.first, moments.root));
    if constexpr (std::is_same_v<Weights, SplitWeights>) {
      weights_.template store<Lanes>(i, moved, dither_words<Lanes>(at.key, at.element));
    } else {
      weights_.template store<Lanes>(i, moved);
    }
  }

  /// The two phases above. Returns the moments for `store_codes`.
  template <class Lanes>
  [[nodiscard]] AMPENGINE_INLINE auto update(Place at, const Moments<float>& old) const {
    const auto moments = advance<Lanes>(at, old);
    move_weights<Lanes>(at, moments);
    return within<Lanes>(moments);
  }

  /// The moments must be within the scales.
  template <class Lanes, class Floats>
  AMPENGINE_INLINE void store_codes(Place at, const Moments<Floats>& moments,
                                    const Moments<float>& scales) const {
    const int i = at.index();
    const auto words = dither_words<Lanes>(at.key, at.element);
    Lanes::template store_byte<2>(first_codes_ + i,
                                  first_moment_code<Lanes>(moments.first, scales.first, words));
    Lanes::template store_byte<2>(root_codes_ + i,
                                  root_code<Lanes>(moments.root, scales.root, words));
  }

  /// All phases, an element at a time, for a group that may end early at the chunk's `length`. The
  /// moments are worked out twice, as a CUDA thread has no room to keep them.
  AMPENGINE_INLINE void update_group(int group, int length) const {
    using Lanes = ScalarLanes<float>;
    const int left = length - group * kGroupSize;
    const int size = left < kGroupSize ? left : kGroupSize;
    const Moments<float> old = decayed<Lanes>(scales_[group]);
    const std::uint32_t key = keys<Lanes>(group);
    Moments<float> peaks = {};
    for (int i = 0; i < size; ++i) {
      const Moments<float> moments = within<Lanes>(advance<Lanes>({group, i, key}, old));
      peaks = larger(peaks, {.first = fabsf(moments.first), .root = moments.root});
    }
    const Moments<float> next = next_scales<Lanes>(old, peaks);
    scales_[group] = stored<Lanes>(next);
    for (int i = 0; i < size; ++i) {
      // The compiler is free to round them otherwise the second time.
      store_codes<Lanes>({group, i, key}, within<Lanes>(update<Lanes>({group, i, key}, old), next),
                         next);
    }
  }

 private:
  const Grad* grad_;
  Weights weights_;
  std::int8_t* first_codes_;
  std::uint8_t* root_codes_;
  std::uint32_t* scales_;
  AdamMaths<float> maths_;
  float root_decay_;
  std::uint32_t key_;
  std::uint32_t scale_dither_;
};

}  // namespace ampengine::kernels
