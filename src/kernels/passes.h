// The list of all passes, and those that are the same for every optimizer. A back end calls
// - `run(inputs, chunk, walk)` on a pass over chunks, where `walk` is its way through a chunk;
// - `run(inputs, row)` on a pass over rows;
// - `finish(inputs, i, sums)` on a pass over sums, for each of its `count` ranges of `chunks`.
#pragma once

#include "kernels/decide.h"
#include "kernels/rules/all.h"

namespace ampengine::kernels {

/// Adds up the sums that `ScanGradients` left for each chunk.
struct SumTotal : PassOver<Over::kSums, When::kAlways> {
  static AMPENGINE_INLINE std::int64_t count(const DeviceTable& /*table*/) { return 1; }
  static AMPENGINE_INLINE Span chunks(const DeviceTable& table, std::int64_t /*index*/) {
    return {.offset = 0, .length = table.chunk_count};
  }
  static AMPENGINE_INLINE void finish(const PassInputs& in, std::int64_t /*index*/,
                                      const Sums& sums) {
    *in.table.total = sums;
  }
};

/// With sharded state, this comes before each `UseSums`.
struct StoreRowSums : PassOverRowSums {
  static AMPENGINE_INLINE void finish(const PassInputs& in, std::int64_t index, const Sums& sums) {
    in.table.row_sums[index] = sums;
  }
};

/// Notes which gradients caused a skip. It must run before any pass overwrites the scan's sums.
struct CountOverflows : PassOver<Over::kRows, When::kIfSkipped> {
  static AMPENGINE_INLINE void run(const PassInputs& in, std::int64_t index) {
    const ParamRow& row = in.table.rows[index];
    const std::int64_t skip = in.decision->skip_number;
    if (skip == 0 || row.overflows == nullptr || row.overflows->last_skip == skip) return;
    for (std::int64_t i = 0; i < chunks_in(row.size); ++i) {
      if (!overflows(in.table.chunk_sums[row.first_chunk + i], in.decision->inv_scale)) continue;
      *row.overflows = {.skips = row.overflows->skips + 1, .last_skip = skip};
      return;
    }
  }
};

/// Comes before a rule's own passes: counts the update, and works out the rule's `Factors`.
template <class Rule>
struct BeginStep : PassOver<Over::kRows> {
  static AMPENGINE_INLINE void run(const PassInputs& in, std::int64_t index) {
    const ParamRow& row = in.table.rows[index];
    if (row.rule != in.rule) return;
    in.table.factors[index].template as<typename Rule::Factors>() = Rule::begin_step(
        in.table.groups[row.group].template as<typename Rule::Options>(), row, ++*row.step);
  }
};

template <class Rule>
using PassesOf = decltype(List<BeginStep<Rule>>() + typename Rule::Passes());

template <class... Rule>
auto with_passes_of(List<Rule...>)
    -> decltype((List<ScanGradients, SumTotal, StoreRowSums, CountOverflows, MultiplyGradients>() +
                 ... + PassesOf<Rule>()));
using AllPasses = decltype(with_passes_of(Rules()));

template <class Pass>
inline constexpr int kPassId = AllPasses::index_of<Pass>();

}  // namespace ampengine::kernels
