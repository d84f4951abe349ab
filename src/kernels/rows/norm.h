// Layer norm and RMS norm, each with or without a residual sum before it. Rows are contiguous.
//
// The residual stream, its sum and their gradients have the type `Stream`. The branch, the result
// and their gradients have the type `Stored`. `Stream` is either fp32 or the same.
#pragma once

#include <cmath>

#include "kernels/rows/rows.h"

namespace ampengine::kernels {

struct RowStatistics {
  float mean;  ///< 0 in an RMS norm.
  float rstd;  ///< 1 / standard deviation
};

struct NormForward {
  static constexpr bool kReduces = true;

  Rows rows;
  bool fp32_stream;
  bool centred;  ///< Layer norm if so, and else RMS norm.
  float eps;
  void* input;
  void* branch;  ///< May be null. Else `sum` gets `input` plus this, and is what is normalised.
  void* sum;
  const float* weight;  ///< May be null, as may the bias.
  const float* bias;
  void* output;
  RowStatistics* statistics;

  [[nodiscard]] AMPENGINE_INLINE bool aligned() const {
    return start_aligned(input, branch, sum, weight, bias, output) && stay_aligned(rows.width);
  }

  template <class Stored, class Stream, class Team>
  AMPENGINE_INLINE void run(const Team& team, std::int64_t row) const {
    using Floats = typename Team::Floats;
    const Stream* residual = row_of<Stream>(input, row, rows.width);
    const Stored* addend = row_of<Stored>(branch, row, rows.width);
    auto* sums = row_of<Stream>(sum, row, rows.width);
    const Stream* x = addend != nullptr ? sums : residual;

    Floats first = {};
    team.over(rows.width, [&](const auto& at) {
      if (addend != nullptr) at.store(sums, at.load(residual) + at.load(addend));
      const Floats value = at.load(x);  // as it was rounded, which is how backward will see it
      first = first + (centred ? value : value * value);
    });
    const float average = team.sum(first) / static_cast<float>(rows.width);
    const RowStatistics found =
        centred ? around(average, team, x) : RowStatistics{0, 1 / sqrtf(average + eps)};
    if (team.is_first()) statistics[row] = found;

    auto* y = row_of<Stored>(output, row, rows.width);
    team.over(rows.width, [&](const auto& at) {
      Floats value = (at.load(x) - found.mean) * found.rstd;
      if (weight != nullptr) value = value * at.load(weight);
      if (bias != nullptr) value = value + at.load(bias);
      at.store(y, value);
    });
  }

  /// A second pass, for the variance. It also finds the first one's rounding error, which matters
  /// where the mean is far larger than the spread.
  template <class Team, class Stream>
  AMPENGINE_INLINE RowStatistics around(float rough_mean, const Team& team, const Stream* x) const {
    typename Team::Floats errors = {};
    typename Team::Floats squares = {};
    team.over(rows.width, [&](const auto& at) {
      const auto deviation = at.load(x, rough_mean) - rough_mean;
      errors = errors + deviation;
      squares = squares + deviation * deviation;
    });
    const auto width = static_cast<float>(rows.width);
    const float error = team.sum(errors) / width;
    const float variance = team.sum(squares) / width - error * error;
    return {rough_mean + error, 1 / sqrtf((variance < 0 ? 0 : variance) + eps)};
  }
};

/// An item is a run of rows, which adds up its own share of the parameters' gradients. The caller
/// sums those shares, so the order of the additions depends on nothing but `Rows::per_item`.
struct NormBackward {
  static constexpr bool kReduces = true;

  Rows rows;
  bool fp32_stream;
  bool centred;
  void* input;  ///< What was normalised.
  const float* weight;
  const RowStatistics* statistics;
  void* grad_output;
  // Each of the rest may be null.
  void* grad_sum;
  void* grad_input;
  void* grad_branch;     ///< The same values as `grad_input`, in the branch's type.
  float* weight_shares;  ///< [items, width], as are the bias's.
  float* bias_shares;

  [[nodiscard]] AMPENGINE_INLINE bool aligned() const {
    return start_aligned(input, weight, grad_output, grad_sum, grad_input, grad_branch,
                         weight_shares, bias_shares) &&
           stay_aligned(rows.width);
  }

  template <class Stored, class Stream, class Team>
  AMPENGINE_INLINE void run(const Team& team, std::int64_t item) const {
    auto* weight_share = row_of<float>(weight_shares, item, rows.width);
    auto* bias_share = row_of<float>(bias_shares, item, rows.width);
    team.over(rows.width, [&](const auto& at) {
      if (weight_share != nullptr) at.store(weight_share, typename Team::Floats{});
      if (bias_share != nullptr) at.store(bias_share, typename Team::Floats{});
    });
    const std::int64_t first = item * rows.per_item;
    for (std::int64_t row = first; row < first + rows.per_item && row < rows.count; ++row)
      run_row<Stored, Stream>(team, row, weight_share, bias_share);
  }

  template <class Stored, class Stream, class Team>
  AMPENGINE_INLINE void run_row(const Team& team, std::int64_t row, float* weight_share,
                                float* bias_share) const {
    using Floats = typename Team::Floats;
    const Stream* x = row_of<Stream>(input, row, rows.width);
    const Stored* grad_y = row_of<Stored>(grad_output, row, rows.width);
    const RowStatistics found = statistics[row];
    const auto normalised = [&](const auto& at) {
      return (at.load(x, found.mean) - found.mean) * found.rstd;
    };
    const auto weights = [&](const auto& at) {
      return weight != nullptr ? at.load(weight) : Floats{} + 1.0F;
    };

    Floats grads = {};
    Floats products = {};
    team.over(rows.width, [&](const auto& at) {
      const Floats grad = at.load(grad_y);
      const Floats product = grad * normalised(at);
      const Floats factor = weights(at);
      grads = grads + grad * factor;
      products = products + product * factor;
      if (weight_share != nullptr) at.store(weight_share, at.load(weight_share) + product);
      if (bias_share != nullptr) at.store(bias_share, at.load(bias_share) + grad);
    });
    if (grad_input == nullptr && grad_branch == nullptr) return;
    const auto width = static_cast<float>(rows.width);
    const float mean_grad = centred ? team.sum(grads) / width : 0;
    const float mean_product = team.sum(products) / width;

    const Stream* from_sum = row_of<Stream>(grad_sum, row, rows.width);
    auto* to_input = row_of<Stream>(grad_input, row, rows.width);
    auto* to_branch = row_of<Stored>(grad_branch, row, rows.width);
    team.over(rows.width, [&](const auto& at) {
      // It ends in a subtraction, so the next addition cannot be fused with a product. An fp32
      // stream then gets the same bits as from a separate sum and norm.
      Floats grad = (at.load(grad_y) * weights(at) - mean_grad) * found.rstd -
                    normalised(at) * (mean_product * found.rstd);
      if (from_sum != nullptr) grad = grad + at.load(from_sum);
      if (to_input != nullptr) at.store(to_input, grad);
      if (to_branch != nullptr) at.store(to_branch, grad);
    });
  }
};

}  // namespace ampengine::kernels
