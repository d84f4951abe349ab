// A rule is one optimizer: a struct, derived from `RuleDefaults`, with
// - `kName`, which follows "Fused" in the name of its public class;
// - `Options`, with the defaults, and a `fields` that lists them under their saved names;
// - `kState`, the saved names of the arrays that it keeps for each parameter, which start at zero;
//   if some options need only the first few, `state_in_use(options)` says how many;
// - `Passes`, which run in order on each step. See `Elementwise` in storage/elementwise.h.
// The same source is compiled for scalars, SIMD vectors, CUDA and ATen tensors.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/storage/elementwise.h"

namespace ampengine::kernels {

template <class... Types>
struct List {
  static constexpr int kSize = sizeof...(Types);

  /// A type that is not in the list is a compile error.
  template <class T>
  static constexpr int index_of() {
    static_assert((std::is_same_v<T, Types> || ...));
    int index = 0;
    static_cast<void>(((++index, std::is_same_v<T, Types>) || ...));
    return index - 1;
  }

  /// Calls `use.operator()<T>()` for each type, or for the type at `index`.
  static void for_each(const auto& use) { (use.template operator()<Types>(), ...); }
  static void visit(int index, const auto& use) {
    ((index-- == 0 ? use.template operator()<Types>() : void()), ...);
  }

  /// Joins lists, in `decltype`.
  template <class... More>
  List<Types..., More...> operator+(List<More...>) const;
};

/// The values that an option may have, and how an error message describes them.
struct Range {
  double least;
  double most;
  const char* text;
};
inline constexpr Range kNotNegative = {0, 0x1.fffffffffffffp1023, "finite and at least 0"};
inline constexpr Range kBelowOne = {0, 1 - 0x1p-53, "at least 0 and below 1"};
inline constexpr Range kSwitch = {0, 1, "on or off"};

/// What a rule does with a sparse gradient.
enum class SparseStep : std::uint8_t {
  kRefused,
  kRows,   ///< Its passes run on the rows that have a gradient.
  kDense,  ///< Rows without a gradient change too, so they get one of zeros.
};

struct RuleDefaults {
  /// What is worked out once a step for each parameter, in fp64. `step` counts from 1.
  struct Factors {};
  template <class Options>
  static AMPENGINE_INLINE Factors begin_step(const Options& /*options*/, const ParamRow& /*row*/,
                                             std::int64_t /*step*/) {
    return {};
  }

  /// Whether each parameter has a bf16 array that is not saved.
  static constexpr bool kHasScratch = false;
  static SparseStep sparse_step(const auto& /*options*/) { return SparseStep::kRefused; }
  /// The error's text for options that are each in range but do not go together, or null.
  static const char* conflict_in(const auto& /*options*/) { return nullptr; }
};

/// The base of a pass that gets, for each parameter, what the pass before it has summed over it.
struct PassOverRowSums : PassOver<Over::kSums> {
  static AMPENGINE_INLINE std::int64_t count(const DeviceTable& table) { return table.row_count; }
  static AMPENGINE_INLINE Span chunks(const DeviceTable& table, std::int64_t index) {
    return {.offset = table.rows[index].first_chunk, .length = chunks_in(table.rows[index].size)};
  }
};

/// A pass that calls `Rule::use_sums(options, sums, factors)` with those sums or, for a shard, with
/// those over the whole parameter.
template <class Rule>
struct UseSums : PassOverRowSums {
  using Owner = Rule;
  static AMPENGINE_INLINE void finish(const PassInputs& in, std::int64_t index, const Sums& sums) {
    const ParamRow& row = in.table.rows[index];
    if (row.rule != in.rule) return;
    Sums whole = sums;  // a choice between two references would put `sums` into local memory
    if (in.table.row_sums != nullptr) whole = in.table.row_sums[index];
    Rule::use_sums(in.table.groups[row.group].template as<typename Rule::Options>(), whole,
                   in.table.factors[index].template as<typename Rule::Factors>());
  }
};

}  // namespace ampengine::kernels
