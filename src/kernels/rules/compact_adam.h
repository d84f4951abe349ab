// Adam on compact state. A group's codes can be written only when its scales are known, so the pass
// comes in phases, between which a back end finds the group's largest moments.
#pragma once

#include "kernels/rules/adam.h"
#include "kernels/simd/scalar_lanes.h"

namespace ampengine::kernels {

static_assert(kChunkSize % kGroupSize == 0);

/// The position of one element, or of the first of a vector of them.
struct Place {
  int group;          ///< In the chunk.
  int element;        ///< In the group.
  std::uint32_t key;  ///< The group's seed for this step's stochastic rounding.

  [[nodiscard]] AMPENGINE_INLINE int index() const { return group * kGroupSize + element; }
};

struct CompactFactors : Adam::Factors {
  double root_decay;  ///< sqrt(beta2)
  std::int64_t step;
};

template <class Grad, class Weights>
class CompactPass {
 public:
  AMPENGINE_INLINE CompactPass(const ParamRow& row, std::int64_t offset,
                               const Adam::Update<float>& adam, const CompactFactors& factors,
                               const StepDecision& decision)
      : grad_(static_cast<const Grad*>(row.grad) + offset),
        weights_(row, offset),
        average_(row, offset),
        first_codes_(static_cast<std::int8_t*>(row.state[0]) + offset),
        root_codes_(static_cast<std::uint8_t*>(row.state[1]) + offset),
        scales_(static_cast<std::uint32_t*>(row.state[2]) + offset / kGroupSize),
        adam_(adam),
        grad_factor_(decision.grad_factor),
        root_decay_(static_cast<float>(factors.root_decay)),
        key_(dither_key(factors.step) +
             static_cast<std::uint32_t>((row.first_element + offset) / kGroupSize)),
        scale_dither_(scale_dither(factors.step)) {}

  [[nodiscard]] AMPENGINE_INLINE bool aligned() const {
    return is_aligned(grad_) && weights_.aligned() && average_.aligned() &&
           is_aligned(first_codes_) && is_aligned(root_codes_);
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
    return {.first = scales.first * adam_.beta1, .root = scales.root * root_decay_};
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
    auto g = grad_factor_(Lanes::load(grad_ + i));
    if (adam_.coupled_decay != 0) g = g + weights_.template load<Lanes>(i) * adam_.coupled_decay;
    auto m = first_moment_of<Lanes>(Lanes::load_bytes(first_codes_ + i), old.first);
    auto root = root_of<Lanes>(Lanes::load_bytes(root_codes_ + i), old.root);
    root = Lanes::root(root * root + g * adam_.square_share * g);
    m = m + g * adam_.grad_share;
    return Moments<decltype(m)>{.first = m, .root = root};
  }

  template <class Lanes, class Floats>
  AMPENGINE_INLINE void move_weights(Place at, const Moments<Floats>& moments) const {
    const int i = at.index();
    const Floats w = weights_.template load<Lanes>(i);
    const Floats moved = adam_.descend(w, adam_.direction(w, moments.first, moments.root));
    if constexpr (std::is_same_v<Weights, SplitWeights>) {
      weights_.template store<Lanes>(i, moved, dither_words<Lanes>(at.key, at.element));
    } else {
      weights_.template store<Lanes>(i, moved);
    }
    average_.template add<Lanes>(i, moved);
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
      // Clamped again, as the compiler may round the moments differently the second time.
      store_codes<Lanes>({group, i, key}, within<Lanes>(update<Lanes>({group, i, key}, old), next),
                         next);
    }
  }

 private:
  const Grad* grad_;
  Weights weights_;
  MovingAverage<float> average_;
  std::int8_t* first_codes_;
  std::uint8_t* root_codes_;
  std::uint32_t* scales_;
  Adam::Update<float> adam_;
  GradFactor<float> grad_factor_;
  float root_decay_;
  std::uint32_t key_;
  std::uint32_t scale_dither_;
};

/// The rule for a parameter in a group of Adam's with `compact_state`.
struct CompactAdam : Adam {
  static constexpr const char* kState[] = {"first_codes", "root_codes", "scales"};
  using Factors = CompactFactors;

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): a rule is never used as its base
  static AMPENGINE_INLINE Factors begin_step(const Options& options, const ParamRow& row,
                                             std::int64_t step) {
    return {Adam::begin_step(options, row, step), sqrt(options.beta2), step};
  }

  struct UpdateGroups : WeightPass<UpdateGroups> {
    static constexpr bool kInGroups = true;

    template <class Grad, class Weights, class Walk>
    static AMPENGINE_INLINE Sums run_on(const PassInputs& in, std::int32_t index, Span span,
                                        const Walk& walk) {
      if constexpr (!std::is_same_v<Grad, double>) {  // fp64 weights keep full state
        const ParamRow& row = in.table.rows[index];
        const auto& factors = in.table.factors[index].template as<Factors>();
        const Update<float> adam(in.table.groups[row.group].template as<Options>(), factors,
                                 *in.decision);
        walk.in_groups(CompactPass<Grad, Weights>(row, span.offset, adam, factors, *in.decision),
                       static_cast<int>(span.length));
      }
      return {};
    }
  };

  using Passes = List<UpdateGroups>;
};

}  // namespace ampengine::kernels
