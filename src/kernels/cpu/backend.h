// Runs the optimizer's passes on the CPU: shares out the chunks, and walks each in SIMD vectors.
#pragma once

#include <type_traits>

#include "kernels/backend.h"
#include "kernels/cpu/instruction_set.h"
#include "kernels/cpu/threads.h"
#include "kernels/passes.h"
#include "kernels/rules/compact_adam.h"
#include "kernels/simd/pack.h"
#include "kernels/simd/simd_lanes.h"

namespace ampengine::kernels::cpu {

/// Vectors enough for one quantisation group, as one vector's chain of divisions would stall.
template <class Isa, class Inner = SimdLanes<Isa>, int N = kGroupSize / Inner::kWidth>
struct GroupLanes : PackMaths<Inner, N> {
  using Floats = Pack<typename Isa::Floats, N>;
  using Words = Pack<typename Isa::Words, N>;
  static constexpr std::ptrdiff_t kStride = Inner::kWidth;

  template <class Stored>
  static AMPENGINE_INLINE Floats load(const Stored* from) {
    Floats values;
    AMPENGINE_UNROLL
    for (int i = 0; i < N; ++i) values.at[i] = Inner::load(from + i * kStride);
    return values;
  }
  template <class Stored>
  static AMPENGINE_INLINE void store(Stored* to, const Floats& values) {
    AMPENGINE_UNROLL
    for (int i = 0; i < N; ++i) Inner::store(to + i * kStride, values.at[i]);
  }

  template <class Byte>
  static AMPENGINE_INLINE Words load_bytes(const Byte* from) {
    Words words;
    AMPENGINE_UNROLL
    for (int i = 0; i < N; ++i) words.at[i] = Isa::load_bytes(from + i * kStride);
    return words;
  }
  template <unsigned Which, class Byte>
  static AMPENGINE_INLINE void store_byte(Byte* to, const Words& words) {
    Isa::template store_32_bytes<Which>(to, words.at);
  }
  static AMPENGINE_INLINE void store_top_half(BF16* to, const Words& words) {
    AMPENGINE_UNROLL
    for (int i = 0; i < N; ++i) Isa::store_halfwords(to + i * kStride, words.at[i] >> 16U);
  }

  static AMPENGINE_INLINE Floats unless_nan(const Floats& values, const Floats& otherwise) {
    if (!Isa::any_nan_in_32(values.at)) [[likely]]
      return values;
    return PackMaths<Inner, N>::unless_nan(values, otherwise);
  }

  /// One vector with the largest magnitudes. They are compared as words, so a NaN counts as
  /// largest.
  static AMPENGINE_INLINE Moments<typename Isa::Words> fold(const Moments<Floats>& moments) {
    Moments<typename Isa::Words> top = {};
    AMPENGINE_UNROLL
    for (int i = 0; i < N; ++i) {
      const auto first = Inner::bits(Inner::magnitude(moments.first.at[i]));
      const auto root = Inner::bits(moments.root.at[i]);  // a sum of squares has no -0
      top = {.first = first > top.first ? first : top.first,
             .root = root > top.root ? root : top.root};
    }
    return top;
  }
};

/// Takes as many groups at a time as a vector has lanes, and works out their scales together.
template <class Isa>
class GroupWalk {
 public:
  template <class GroupPass>
  AMPENGINE_INLINE void in_groups(const GroupPass& pass, int length) const {
    const int whole = length / kGroupSize;
    for (int first = 0; first < whole; first += kGroups)
      run(pass, first, whole - first < kGroups ? whole - first : kGroups);
    if (whole * kGroupSize < length) pass.update_group(whole, length);
  }

 private:
  using InGroup = GroupLanes<Isa>;
  using Across = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using Group = Moments<typename InGroup::Floats>;
  static constexpr int kGroups = Across::kWidth;

  template <class GroupPass>
  static AMPENGINE_INLINE void run(const GroupPass& pass, int first, int count) {
    Words stored = {};
    copy_words(&stored, pass.scales_at(first), count);
    const Moments<Floats> old = pass.template decayed<Across>(stored);
    const Words keys = pass.template keys<Across>(first);

    Group groups[kGroups];
    for (int g = 0; g < count; ++g)
      groups[g] =
          pass.template advance<InGroup>({first + g, 0, keys[g]}, {old.first[g], old.root[g]});
    for (int g = 0; g < count; ++g)
      pass.template move_weights<InGroup>({first + g, 0, keys[g]}, groups[g]);

    const Moments<Floats> next = next_scales<Across>(old, peaks_of(groups, count));
    stored = pass.template stored<Across>(next);
    copy_words(pass.scales_at(first), &stored, count);
    for (int g = 0; g < count; ++g)
      pass.template store_codes<InGroup>({first + g, 0, keys[g]}, groups[g],
                                         {next.first[g], next.root[g]});
  }

  /// Bounds the moments first, in the rare case that any needs it.
  static AMPENGINE_INLINE Moments<Floats> peaks_of(Group* groups, int count) {
    for (;;) {
      Words firsts[kGroups];
      Words roots[kGroups];
      AMPENGINE_UNROLL
      for (int g = 0; g < kGroups; ++g) {
        const Moments<Words> top = InGroup::fold(groups[g < count ? g : 0]);
        firsts[g] = top.first;
        roots[g] = top.root;
      }
      const Words first = Isa::largest_of_each(firsts);
      const Words root = Isa::largest_of_each(roots);
      const Words both = first > root ? first : root;
      std::uint32_t largest = 0;
      for (int g = 0; g < kGroups; ++g) largest = both[g] > largest ? both[g] : largest;
      if (largest <= same_bits<std::uint32_t>(kLargestMoment)) [[likely]]
        return {.first = Across::from_bits(first), .root = Across::from_bits(root)};
      for (int g = 0; g < count; ++g) {
        groups[g] = within<InGroup>(groups[g]);
      }
    }
  }

  static AMPENGINE_INLINE void copy_words(void* to, const void* from, int count) {
    if (count == kGroups) {
      memcpy(to, from, sizeof(Words));  // one instruction
    } else {
      memcpy(to, from, static_cast<std::size_t>(count) * sizeof(std::uint32_t));
    }
  }
};

/// Whole vectors, then the rest one by one. fp64 is rare and takes the second loop alone.
template <class Lanes>
struct SimdWalk {
  template <class ElementPass>
  AMPENGINE_INLINE Sums operator()(const ElementPass& pass, int length) const {
    using T = Real<typename ElementPass::Stored>;
    Lanes wide;
    ScalarLanes<T> rest;
    int i = 0;
    if constexpr (std::is_same_v<T, float>) {
      constexpr int kWidth = Lanes::kWidth;
      for (; i + kWidth <= length; i += kWidth) pass(wide, i);
    }
    for (; i < length; ++i) pass(rest, i);
    return merge(wide.sums(), rest.sums());
  }
};

/// The processor's own prefetcher needs a few misses to find each new array, which is much of the
/// time that a small parameter takes. So a row's start is asked for during the chunk before it.
template <class Pass>
AMPENGINE_INLINE void prefetch_if_first(const DeviceTable& table, std::int64_t chunk) {
  const ParamRow& row = table.rows[table.chunk_rows[chunk]];
  if (row.first_chunk != chunk) return;
  constexpr bool kIsScan = std::is_same_v<Pass, ScanGradients>;
  const void* const arrays[] = {row.grad, row.weight, row.state[0], row.state[1]};
  const std::int64_t bytes = std::min<std::int64_t>(row.size * 4, kIsScan ? 4096 : 2048);
  for (std::int64_t at = 0; at < bytes; at += 64) {
    for (int i = 0; i < (kIsScan ? 1 : 4); ++i) {
      if (arrays[i] != nullptr) __builtin_prefetch(static_cast<const char*>(arrays[i]) + at);
    }
  }
}

template <class Isa, class Pass>
void run_chunks(const PassInputs& in, std::int64_t begin, std::int64_t end) {
  for (std::int64_t chunk = begin; chunk < end; ++chunk) {
    if (chunk + 1 < end) prefetch_if_first<Pass>(in.table, chunk + 1);
    Sums sums;
    if constexpr (requires { typename Pass::Again; }) {
      // With two sums in fp64, this pass would be bound by arithmetic instead of memory.
      using Quick = QuickLanes<Isa>;
      sums = Pass::run(in, chunk, SimdWalk<Quick>{});
      if (!Quick::in_range(sums.squares) || !Quick::in_range(sums.direction_squares))
        sums = Pass::Again::run(in, chunk, SimdWalk<SimdLanes<Isa>>{});
    } else if constexpr (Pass::kInGroups) {
      Pass::run(in, chunk, GroupWalk<Isa>{});
    } else {
      sums = Pass::run(in, chunk, SimdWalk<SimdLanes<Isa>>{});
    }
    if (Pass::kHasSums) store_sums(in.table, chunk, sums);
  }
}

/// Compiled once for each instruction set, as `InstructionSet::run_pass`.
template <class Isa>
void run_pass(int pass, const PassInputs& in, std::int64_t begin, std::int64_t end) {
  AllPasses::visit(pass, [&]<class Pass>() {
    if constexpr (Pass::kOver == Over::kChunks) run_chunks<Isa, Pass>(in, begin, end);
  });
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(const InstructionSet& set, Threads threads) : set_(&set), threads_(threads) {}

  [[nodiscard]] const char* name() const override { return set_->name; }

  void run(int pass, const PassInputs& in, Stream /*stream*/) const override {
    AllPasses::visit(pass, [&]<class Pass>() {
      if (!Pass::is_due(in)) return;
      if constexpr (Pass::kOver == Over::kChunks) {
        constexpr std::int64_t kGrain = 4;  // fewer chunks are not worth waking a thread for
        const auto work = [&](std::int64_t begin, std::int64_t end) {
          set_->run_pass(pass, in, begin, end);
        };
        needs_subnormals(in) ? share_out_in_own_mode(threads_, in.table.chunk_count, kGrain, work)
                             : share_out(threads_, in.table.chunk_count, kGrain, work);
      } else if constexpr (Pass::kOver == Over::kRows) {
        constexpr std::int64_t kGrain = 512;
        share_out(threads_, in.table.row_count, kGrain, [&](std::int64_t begin, std::int64_t end) {
          for (std::int64_t i = begin; i < end; ++i) Pass::run(in, i);
        });
      } else if constexpr (Pass::kOver == Over::kSums) {
        for (std::int64_t i = 0; i < Pass::count(in.table); ++i) {
          const Span chunks = Pass::chunks(in.table, i);
          Sums sums;
          for (std::int64_t k = 0; k < chunks.length; ++k)
            sums = merge(sums, in.table.chunk_sums[chunks.offset + k]);
          Pass::finish(in, i, sums);
        }
      }
    });
  }

  void decide(const DecisionInputs& inputs, Stream /*stream*/) const override {
    kernels::decide(inputs);
  }
  void update_scale(LossScaleState* state, const LossScaleOptions* options,
                    Stream /*stream*/) const override {
    kernels::update_scale(*state, *options);
  }

 private:
  /// The square of a gradient below 3e-18 is subnormal. Taking it for 0 is harmless only if `eps`
  /// is far larger than that gradient; otherwise Adam would divide by next to nothing.
  static bool needs_subnormals(const PassInputs& in) {
    constexpr double kSmallestSafeEps = 1e-15;
    if (in.decision == nullptr || in.table.groups == nullptr) return false;
    bool found = false;
    Rules::visit(in.rule, [&]<class Rule>() {
      if constexpr (requires(typename Rule::Options options) { options.eps; }) {
        for (const ParamRow& row : std::span(in.table.rows, in.table.row_count)) {
          found = found || (row.rule == in.rule &&
                            in.table.groups[row.group].template as<typename Rule::Options>().eps <
                                kSmallestSafeEps);
        }
      }
    });
    return found;
  }

  const InstructionSet* set_;
  Threads threads_;
};

}  // namespace ampengine::kernels::cpu
