// Layer normalisation, with fp32 arithmetic and fp32 sums.
#pragma once

#include <cmath>

#include "kernels/layers/layer_norm.h"
#include "kernels/simd/simd_lanes.h"

namespace ampengine::kernels::cpu {

template <class Isa>
class LayerNormRows {
 public:
  __attribute__((flatten)) static void forward(const LayerNorm norm, void* output,
                                               std::int64_t begin, std::int64_t end) {
    const auto width = static_cast<float>(norm.width);
    with_type(norm.input, norm.dtype, [&]<class S>(const S* input) {
      for (std::int64_t row = begin; row < end; ++row) {
        const S* x = input + row * norm.width;
        Floats sums = {};
        Lanes::over_vectors(
            norm.width, [&](std::int64_t i, auto count) { sums += Lanes::load(x + i, count, 0); });
        const float rough_mean = sum_of_lanes(sums) / width;
        // The second pass also finds the first one's rounding error, which matters where the mean
        // is far larger than the spread.
        Floats errors = {};
        Floats squares = {};
        Lanes::over_vectors(norm.width, [&](std::int64_t i, auto count) {
          const Floats centred = Lanes::load(x + i, count, rough_mean) - rough_mean;
          errors += centred;
          squares += centred * centred;
        });
        const float error = sum_of_lanes(errors) / width;
        const float mean = rough_mean + error;
        const float variance = sum_of_lanes(squares) / width - error * error;
        const float rstd = 1 / sqrtf((variance < 0 ? 0 : variance) + norm.eps);
        norm.statistics[2 * row] = mean;
        norm.statistics[2 * row + 1] = rstd;
        Lanes::over_vectors(norm.width, [&](std::int64_t i, auto count) {
          Floats y = weighted(norm, i, count, (Lanes::load(x + i, count, 0) - mean) * rstd);
          if (norm.bias != nullptr) y += Lanes::load(norm.bias + i, count, 0);
          Lanes::store(static_cast<S*>(output) + row * norm.width + i, count, y);
        });
      }
    });
  }

  __attribute__((flatten)) static void backward(const LayerNorm norm,
                                                const LayerNormGradients grads, std::int64_t begin,
                                                std::int64_t end) {
    const auto width = static_cast<float>(norm.width);
    with_type(norm.input, norm.dtype, [&]<class S>(const S* input) {
      for (std::int64_t row = begin; row < end; ++row) {
        const S* x = input + row * norm.width;
        const S* grad_y = static_cast<const S*>(grads.output) + row * norm.width;
        const float mean = norm.statistics[2 * row];
        const float rstd = norm.statistics[2 * row + 1];
        const auto normalised = [&](std::int64_t i, auto count) {
          return (Lanes::load(x + i, count, mean) - mean) * rstd;
        };
        Floats sums = {};
        Floats products = {};
        Lanes::over_vectors(norm.width, [&](std::int64_t i, auto count) {
          const Floats grad = Lanes::load(grad_y + i, count, 0);
          const Floats product = grad * normalised(i, count);
          sums += weighted(norm, i, count, grad);
          products += weighted(norm, i, count, product);
          Lanes::store(grads.weight + i, count, Lanes::load(grads.weight + i, count, 0) + product);
          Lanes::store(grads.bias + i, count, Lanes::load(grads.bias + i, count, 0) + grad);
        });
        if (grads.input == nullptr) continue;
        const float mean_grad = sum_of_lanes(sums) / width;
        const float mean_product = sum_of_lanes(products) / width;
        Lanes::over_vectors(norm.width, [&](std::int64_t i, auto count) {
          const Floats grad = weighted(norm, i, count, Lanes::load(grad_y + i, count, 0));
          Lanes::store(static_cast<S*>(grads.input) + row * norm.width + i, count,
                       (grad - mean_grad - normalised(i, count) * mean_product) * rstd);
        });
      }
    });
  }

 private:
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;

  static Floats weighted(const LayerNorm& norm, std::int64_t i, auto count, Floats values) {
    return norm.weight != nullptr ? values * Lanes::load(norm.weight + i, count, 0) : values;
  }
};

}  // namespace ampengine::kernels::cpu
