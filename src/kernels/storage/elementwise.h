// Loads and stores a chunk for a pass: its gradient, its state, and its weight in whichever way
// that is stored. A pass is written once, for "lanes" that are a scalar, a SIMD vector or a CUDA
// pack.
#pragma once

#include <cmath>
#include <cstdint>
#include <iterator>

#include "kernels/storage/compact_codes.h"
#include "kernels/tables.h"

namespace ampengine::kernels {

AMPENGINE_INLINE bool is_aligned(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % 16 == 0;
}

/// `StepDecision::grad_factor` split into two factors, because clipping a gradient near fp32's
/// largest value takes a factor that would underflow in fp32.
template <class T>
struct GradFactor {
  AMPENGINE_INLINE explicit GradFactor(double value)
      : first(fabs(value) < 0x1p-100 ? static_cast<T>(0x1p-100) : T{1}),
        second(static_cast<T>(fabs(value) < 0x1p-100 ? value * 0x1p100 : value)) {}

  template <class V>
  AMPENGINE_INLINE V operator()(const V& grad) const {
    return grad * first * second;
  }

  T first;
  T second;
};

/// Weights that are updated as they are stored.
template <class S>
class PlainWeights {
 public:
  AMPENGINE_INLINE PlainWeights(const ParamRow& row, std::int64_t offset)
      : weight_(static_cast<S*>(row.weight) + offset) {}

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

/// 16-bit weights with fp32 masters. If a weight differs from its rounded master, the user has
/// written to it, and its value replaces the master's.
template <class S>
class MasteredWeights {
 public:
  AMPENGINE_INLINE MasteredWeights(const ParamRow& row, std::int64_t offset)
      : weight_(static_cast<S*>(row.weight) + offset), master_(row.master + offset) {}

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

/// bf16 weights, each with an int8 remainder that holds 8 more bits. A remainder is at most half a
/// bf16 ulp, so a value that the user writes to a weight is kept here too.
class SplitWeights {
 public:
  AMPENGINE_INLINE SplitWeights(const ParamRow& row, std::int64_t offset)
      : weight_(static_cast<BF16*>(row.weight) + offset), remainder_(row.remainder + offset) {}

  [[nodiscard]] AMPENGINE_INLINE bool aligned() const {
    return is_aligned(weight_) && is_aligned(remainder_);
  }

  template <class Lanes>
  [[nodiscard]] AMPENGINE_INLINE auto load(int i) const {
    return with_remainder<Lanes>(Lanes::load(weight_ + i), Lanes::load_bytes(remainder_ + i));
  }
  template <class Lanes, class V, class Words>
  AMPENGINE_INLINE void store(int i, const V& w, const Words& dither) const {
    // Rounding adds to the bits, which would turn a GPU's NaN, 0x7fffffff, into -0. Its replacement
    // is made from bits, since any arithmetic there gives that NaN again.
    const V plain_nan = Lanes::from_bits(Words{} + 0x7fc00000U);
    const Words bits = Lanes::bits(Lanes::unless_nan(w, plain_nan)) + (dither & 0xffU);
    Lanes::template store_byte<1>(remainder_ + i, bits);
    Lanes::store_top_half(weight_ + i, bits + 0x8000U);
  }

 private:
  BF16* weight_;
  std::int8_t* remainder_;
};

/// The moving average of the weights, if one is kept.
template <class T>
class MovingAverage {
 public:
  AMPENGINE_INLINE MovingAverage(const ParamRow& row, std::int64_t offset)
      : values_(row.average != nullptr ? static_cast<T*>(row.average) + offset : nullptr),
        share_(static_cast<T>(row.average_share)) {}

  [[nodiscard]] AMPENGINE_INLINE bool aligned() const { return is_aligned(values_); }

  template <class Lanes, class V>
  AMPENGINE_INLINE void add(int i, const V& w) const {
    if (values_ == nullptr) return;
    const V old = Lanes::load(values_ + i);
    Lanes::store(values_ + i, old + (w - old) * share_);
  }

 private:
  T* values_;
  T share_;
};

/// A rule's `Body` on the arrays of one chunk, which a back end walks.
template <class Rule, class Body, class Grad, class Weights>
class RuleOnChunk {
 public:
  using Stored = Real<Grad>;  ///< The widest of the arrays.
  static constexpr bool kReadOnly = false;

  /// What a body gets as `at`: the elements from index `i` on, as many as `Lanes` is wide.
  template <class Lanes>
  struct Elements {
    using Maths = Lanes;
    using V = typename Lanes::Floats;

    /// Unscaled and clipped.
    AMPENGINE_INLINE V grad() const { return chunk.grad_factor_(Lanes::load(chunk.grad_ + i)); }
    /// The master's value where there is one. Setting it also rounds it into the weight.
    AMPENGINE_INLINE V weight() const { return chunk.weights_.template load<Lanes>(i); }
    AMPENGINE_INLINE void set_weight(const V& w) {
      chunk.weights_.template store<Lanes>(i, w);
      chunk.average_.template add<Lanes>(i, w);
    }
    /// `n` is an index into the rule's `kState`.
    AMPENGINE_INLINE V state(int n) const { return Lanes::load(chunk.state_[n] + i); }
    AMPENGINE_INLINE void set_state(int n, const V& x) { Lanes::store(chunk.state_[n] + i, x); }
    AMPENGINE_INLINE V scratch() const { return Lanes::load(chunk.scratch_ + i); }
    AMPENGINE_INLINE void set_scratch(const V& x) { Lanes::store(chunk.scratch_ + i, x); }
    /// For an `ElementwiseWithSums` pass.
    AMPENGINE_INLINE void add_squares(const V& w, const V& direction) {
      lanes.add_squares(w);
      lanes.add_direction_squares(direction);
    }

    const RuleOnChunk& chunk;
    Lanes& lanes;
    int i;
  };

  AMPENGINE_INLINE RuleOnChunk(const Body& body, const ParamRow& row, std::int64_t offset,
                               const StepDecision& decision)
      : body_(body),
        grad_factor_(decision.grad_factor),
        grad_(static_cast<const Grad*>(row.grad) + offset),
        weights_(row, offset),
        average_(row, offset),
        scratch_(Rule::kHasScratch ? row.scratch + offset : nullptr) {
    AMPENGINE_UNROLL
    for (int n = 0; n < kStateCount; ++n)
      state_[n] = row.state[n] != nullptr ? static_cast<Stored*>(row.state[n]) + offset : nullptr;
  }

  [[nodiscard]] AMPENGINE_INLINE bool aligned() const {
    bool all =
        is_aligned(grad_) && weights_.aligned() && average_.aligned() && is_aligned(scratch_);
    AMPENGINE_UNROLL
    for (const Stored* array : state_) all = all && is_aligned(array);
    return all;
  }

  template <class Lanes>
  AMPENGINE_INLINE void operator()(Lanes& lanes, int i) const {
    Elements<Lanes> at{*this, lanes, i};
    body_(at);
  }

 private:
  static constexpr int kStateCount = std::size(Rule::kState);
  static_assert(kStateCount <= kMaxState);

  Body body_;
  GradFactor<Stored> grad_factor_;
  const Grad* grad_;
  Weights weights_;
  MovingAverage<Stored> average_;
  Stored* state_[kStateCount];
  BF16* scratch_;
};

/// A pass over chunks. It returns `Pass::run_as<Grad>(...)` for the type of the chunk's gradient.
template <class Pass, When Condition = When::kUnlessSkipped>
struct TypedPass : PassOver<Over::kChunks, Condition> {
  template <class Walk>
  static AMPENGINE_INLINE Sums run(const PassInputs& in, std::int64_t chunk, const Walk& walk) {
    const std::int32_t index = in.table.chunk_rows[chunk];
    const Span span = span_of(in.table.rows[index], chunk);
    switch (in.table.rows[index].dtype) {  // no default, so that a new type is a compile error
      case Dtype::kF32:
        return Pass::template run_as<float>(in, index, span, walk);
      case Dtype::kF16:
        return Pass::template run_as<F16>(in, index, span, walk);
      case Dtype::kBF16:
        return Pass::template run_as<BF16>(in, index, span, walk);
      case Dtype::kF64:
        return Pass::template run_as<double>(in, index, span, walk);
    }
    return {};
  }
};

/// A rule's pass. It returns `Pass::run_on<Grad, Weights>(...)` for the way the weight is stored.
template <class Pass>
struct WeightPass : TypedPass<Pass> {
  template <class Grad, class Walk>
  static AMPENGINE_INLINE Sums run_as(const PassInputs& in, std::int32_t index, Span span,
                                      const Walk& walk) {
    const ParamRow& row = in.table.rows[index];
    if (row.rule != in.rule) return {};
    if constexpr (std::is_same_v<Grad, float> || std::is_same_v<Grad, F16>) {
      if (row.master != nullptr && row.weight_dtype == Dtype::kF16)
        return Pass::template run_on<Grad, MasteredWeights<F16>>(in, index, span, walk);
    }
    if constexpr (std::is_same_v<Grad, float> || std::is_same_v<Grad, BF16>) {
      if (row.master != nullptr)
        return Pass::template run_on<Grad, MasteredWeights<BF16>>(in, index, span, walk);
      if constexpr (Pass::kInGroups) {
        if (row.remainder != nullptr)
          return Pass::template run_on<Grad, SplitWeights>(in, index, span, walk);
      }
    }
    return Pass::template run_on<Grad, PlainWeights<Grad>>(in, index, span, walk);
  }
};

/// The usual pass of a rule. For each chunk it constructs `Body<T>(options, factors, decision)`,
/// where `T` is float, or double for fp64 weights, and calls it on all `RuleOnChunk::Elements`.
template <class Rule, template <class> class Body>
struct Elementwise : WeightPass<Elementwise<Rule, Body>> {
  template <class T>
  using BodyFor = Body<T>;

  template <class Grad, class Weights, class Walk>
  static AMPENGINE_INLINE Sums run_on(const PassInputs& in, std::int32_t index, Span span,
                                      const Walk& walk) {
    const ParamRow& row = in.table.rows[index];
    const Body<Real<Grad>> body(in.table.groups[row.group].template as<typename Rule::Options>(),
                                in.table.factors[index].template as<typename Rule::Factors>(),
                                *in.decision);
    return walk(
        RuleOnChunk<Rule, Body<Real<Grad>>, Grad, Weights>(body, row, span.offset, *in.decision),
        static_cast<int>(span.length));
  }
};

/// A pass whose body calls `add_squares`. The CPU first tries these sums in fp32. Where they
/// overflow or vanish it runs `SumAgain`, which must add the same values and write nothing.
template <class Rule, template <class> class Body, template <class> class SumAgain>
struct ElementwiseWithSums : Elementwise<Rule, Body> {
  static constexpr bool kHasSums = true;
  using Again = Elementwise<Rule, SumAgain>;
};

/// The two passes that touch only gradients. They also run in a skipped step.
template <bool Scans>
struct GradientPass : TypedPass<GradientPass<Scans>, When::kAlways> {
  static constexpr bool kHasSums = Scans;

  template <class Grad>
  struct OnChunk {
    using Stored = Grad;
    static constexpr bool kReadOnly = Scans;

    [[nodiscard]] AMPENGINE_INLINE bool aligned() const { return is_aligned(grad); }

    template <class Lanes>
    AMPENGINE_INLINE void operator()(Lanes& lanes, int i) const {
      const auto g = Lanes::load(grad + i);
      if constexpr (Scans) {
        lanes.add_squares(g);
        lanes.add_peak(g);
      } else {
        Lanes::store(grad + i, factor(g));
      }
    }

    Grad* grad;
    GradFactor<Real<Grad>> factor;
  };

  template <class Grad, class Walk>
  static AMPENGINE_INLINE Sums run_as(const PassInputs& in, std::int32_t index, Span span,
                                      const Walk& walk) {
    const ParamRow& row = in.table.rows[index];
    const GradFactor<Real<Grad>> factor(Scans ? 1 : in.decision->grad_factor);
    const Sums sums = walk(OnChunk<Grad>{static_cast<Grad*>(row.grad) + span.offset, factor},
                           static_cast<int>(span.length));
    return {.squares = sums.squares * row.norm_share, .peak = sums.peak};
  }
};
using ScanGradients = GradientPass<true>;
using MultiplyGradients = GradientPass<false>;

/// Stores the sums over a whole chunk. A gradient that goes to a master is unscaled in fp32, so
/// that is the type which it must not overflow.
AMPENGINE_INLINE void store_sums(const DeviceTable& table, std::int64_t chunk, Sums sums) {
  const ParamRow& row = table.rows[table.chunk_rows[chunk]];
  sums.peak /= largest(row.master != nullptr || row.remainder != nullptr ? Dtype::kF32 : row.dtype);
  table.chunk_sums[chunk] = sums;
}

}  // namespace ampengine::kernels
