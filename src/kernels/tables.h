// What the optimizer's kernels read and write besides the tensors. All of it lives in the memory of
// the device that runs them, so that one launch serves any number of tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/number_formats.h"

namespace ampengine::kernels {

/// Elements in a chunk: the work of one CUDA block or one CPU call. It is fixed, and sums are
/// formed per chunk and then in order, so that no result depends on the thread count.
inline constexpr std::int64_t kChunkSize = 8192;

/// The most arrays of optimizer state that a parameter can have.
inline constexpr int kMaxState = 3;

/// An optimizer's index in the list in rules/all.h.
using RuleId = std::uint8_t;

/// How often one parameter's gradient has caused a skipped step.
struct OverflowCount {
  std::int64_t skips = 0;
  std::int64_t last_skip = 0;  ///< The last such step's `StepDecision::skip_number`.
};

/// One parameter. Its arrays are dense and in the same order. The passes over gradients need only
/// `grad`. It has no hidden padding, so that tables can be compared as bytes.
struct ParamRow {
  void* grad = nullptr;
  void* weight = nullptr;
  float* master = nullptr;           ///< Of a 16-bit weight, or null.
  std::int8_t* remainder = nullptr;  ///< In place of a bf16 weight's master, with compact state.
  void* state[kMaxState] = {};       ///< In the order of the rule's `kState`.
  BF16* scratch = nullptr;           ///< For a rule with `kHasScratch`.
  /// Null, or the weight's moving average, in the type of full state. It moves this share of the
  /// way to each new weight.
  void* average = nullptr;
  double average_share = 0;
  std::int64_t* step = nullptr;  ///< Counts the parameter's updates.
  std::int64_t size = 0;
  /// Where the arrays start in the whole parameter, if they are a rank's shard of it.
  std::int64_t first_element = 0;
  std::int64_t shape[2] = {};  ///< As a matrix whose rows are its first dimension.
  std::int64_t first_chunk = 0;
  OverflowCount* overflows = nullptr;  ///< Optional.
  double norm_share = 1;  ///< Below 1 where other ranks add the same gradient to the norm.
  std::int32_t group = 0;
  Dtype dtype = Dtype::kF32;  ///< Of `grad`; full state is `Real` of it.
  /// Differs from `dtype` only where `grad` is fp32 and there is a master or remainder.
  Dtype weight_dtype = dtype;
  RuleId rule = 0;
  bool is_sparse = false;  ///< The arrays are copies of the rows that a sparse gradient has.
};

/// Room for a struct whose type only the parameter's rule knows.
template <std::size_t Size>
struct RuleData {
  template <class T>
  [[nodiscard]] AMPENGINE_INLINE T& as() {
    static_assert(sizeof(T) <= Size && std::is_trivially_copyable_v<T>);
    return *reinterpret_cast<T*>(bytes);
  }
  template <class T>
  [[nodiscard]] AMPENGINE_INLINE const T& as() const {
    return const_cast<RuleData&>(*this).template as<T>();
  }

  alignas(double) unsigned char bytes[Size] = {};
};
using GroupOptions = RuleData<96>;  ///< Holds a rule's `Options`.
using StepFactors = RuleData<32>;   ///< Holds a rule's `Factors`.

/// What a pass has summed over some elements.
struct Sums {
  double squares = 0;            ///< Of g in a scan, of w in LAMB. NaN if any element is NaN.
  double peak = 0;               ///< Largest |g|, as a share of the largest that does not overflow.
  double direction_squares = 0;  ///< Of LAMB's update direction.
};

AMPENGINE_INLINE Sums merge(const Sums& a, const Sums& b) {
  return {.squares = a.squares + b.squares,
          .peak = a.peak > b.peak ? a.peak : b.peak,
          .direction_squares = a.direction_squares + b.direction_squares};
}

/// What the device has decided about one step, after scanning the gradients.
struct StepDecision {
  double grad_norm = 0;    ///< Unscaled, before clipping.
  double inv_scale = 1;    ///< Unscales the gradients that were scanned.
  double grad_factor = 1;  ///< Unscales and clips them.
  double lr_factor = 1;    ///< The schedule's.
  /// Skipped steps so far, this one included. 0 if this one is not skipped, or if an earlier
  /// scan has already counted it.
  std::int64_t skip_number = 0;
  bool found_inf = false;  ///< The step is skipped.
};

/// All the parameters of one step on one device.
struct DeviceTable {
  const ParamRow* rows = nullptr;
  const std::int32_t* chunk_rows = nullptr;  ///< For each chunk, the row that it is part of.
  const GroupOptions* groups = nullptr;
  StepFactors* factors = nullptr;  ///< One for each row.
  Sums* chunk_sums = nullptr;
  /// Null, or with sharded state one for each row: its sums, which the host adds over the ranks.
  Sums* row_sums = nullptr;
  Sums* total = nullptr;
  std::int64_t row_count = 0;
  std::int64_t chunk_count = 0;
};

/// The arguments of every pass, which is one walk over a table.
struct PassInputs {
  DeviceTable table;
  const StepDecision* decision = nullptr;  ///< Null in the scan, which comes before it.
  RuleId rule = 0;                         ///< An optimizer's pass leaves other rules' rows alone.
};

/// What a pass iterates over. `kSums` reduces ranges of chunks, and `kHost` is not a kernel.
enum class Over : std::uint8_t { kChunks, kRows, kSums, kHost };
enum class When : std::uint8_t { kAlways, kUnlessSkipped, kIfSkipped };

/// The base of every pass. passes.h says what the back ends call on each kind.
template <Over What, When Condition = When::kUnlessSkipped>
struct PassOver {
  static constexpr Over kOver = What;
  static constexpr bool kHasSums = false;   ///< Whether it fills `DeviceTable::chunk_sums`.
  static constexpr bool kInGroups = false;  ///< Whether it works on compact state's groups.

  static AMPENGINE_INLINE bool is_due(const PassInputs& in) {
    return Condition == When::kAlways || in.decision->found_inf == (Condition == When::kIfSkipped);
  }
};

/// Part of an array: the elements of a row in one chunk, or the chunks of one row.
struct Span {
  std::int64_t offset;
  std::int64_t length;
};

AMPENGINE_INLINE std::int64_t chunks_in(std::int64_t size) {
  return (size + kChunkSize - 1) / kChunkSize;
}

AMPENGINE_INLINE Span span_of(const ParamRow& row, std::int64_t chunk) {
  const std::int64_t offset = (chunk - row.first_chunk) * kChunkSize;
  const std::int64_t left = row.size - offset;
  return {.offset = offset, .length = left < kChunkSize ? left : kChunkSize};
}

/// Cuts the rows into chunks: sets each `first_chunk` and fills `DeviceTable::chunk_rows`.
inline void plan_chunks(std::span<ParamRow> rows, std::vector<std::int32_t>& chunk_rows) {
  chunk_rows.clear();
  for (std::size_t i = 0; i < rows.size(); ++i) {
    rows[i].first_chunk = static_cast<std::int64_t>(chunk_rows.size());
    chunk_rows.insert(chunk_rows.end(), static_cast<std::size_t>(chunks_in(rows[i].size)),
                      static_cast<std::int32_t>(i));
  }
}

}  // namespace ampengine::kernels
