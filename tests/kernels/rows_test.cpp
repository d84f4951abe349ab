// The row kernels against fp64, without LibTorch. The same tests run on each set of CPU kernels,
// and on the real .cu files under the sanitizers (see cuda/CMakeLists.txt).
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#ifdef AMPENGINE_TEST_EMULATED
#include "cuda/emulator/blocks.h"
#include "kernels/cuda/cuda_backend.h"
#else
#include "runtime/devices.h"
#include "support/fixtures.h"
#endif

namespace ampengine::test {
namespace {

using kernels::Dtype;
using Exact = std::vector<double>;

#ifdef AMPENGINE_TEST_EMULATED
class RowKernels : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Emulated, RowKernels, testing::Values(0));
void launch_rows(const kernels::AnyRowKernel& kernel) { kernels::cuda::run_rows(kernel, nullptr); }
#else
class RowKernels : public OnKernels {};
AMPENGINE_TEST_ON_CPU_SETS(RowKernels);
void launch_rows(const kernels::AnyRowKernel& kernel) { detail::run_rows(kernel, torch::kCPU); }
#endif

/// Random values, in an allocation that ends with them and starts `skip` elements before them.
class RandomArray {
 public:
  RandomArray(Dtype dtype, std::int64_t size, std::int64_t skip = 0, float spread = 1)
      : dtype_(dtype), skip_(skip), bytes_((size + skip) * element_size()) {
    static std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): tests are seeded
    std::uniform_real_distribution<float> draw(-spread, spread);
    for (std::int64_t i = 0; i < size; ++i)
      at(i, [&](auto& to) { kernels::narrow(draw(random), to); });
  }

  template <class T = void>
  T* data() {
    return reinterpret_cast<T*>(bytes_.data() + skip_ * element_size());
  }
  double operator[](std::int64_t i) {
    double value = 0;
    at(i, [&](const auto& stored) { value = kernels::widen(stored); });
    return value;
  }

  /// Each value must be the exact one, rounded once, give or take `absolute`.
  testing::AssertionResult holds(const Exact& exact, double absolute) {
    const double rounding = dtype_ == Dtype::kF32   ? 0x1p-24
                            : dtype_ == Dtype::kF16 ? 0x1p-11
                                                    : 0x1p-8;
    for (std::int64_t i = 0; i < std::ssize(exact); ++i) {
      if (std::abs((*this)[i] - exact[i]) <= rounding * std::abs(exact[i]) + absolute) continue;
      return testing::AssertionFailure()
             << "element " << i << " is " << (*this)[i] << ", not " << exact[i];
    }
    return testing::AssertionSuccess();
  }

 private:
  [[nodiscard]] std::int64_t element_size() const { return dtype_ == Dtype::kF32 ? 4 : 2; }
  void at(std::int64_t i, const auto& use) {
    if (dtype_ == Dtype::kF32) return use(data<float>()[i]);
    dtype_ == Dtype::kF16 ? use(data<kernels::F16>()[i]) : use(data<kernels::BF16>()[i]);
  }

  Dtype dtype_;
  std::int64_t skip_;
  std::vector<std::byte> bytes_;
};

struct RowsCase {
  Dtype dtype;
  std::int64_t count;
  std::int64_t width;
  std::int64_t skip = 0;  ///< Misaligns the input.

  [[nodiscard]] std::int64_t size() const { return count * width; }
  [[nodiscard]] kernels::Rows rows(std::int64_t per_item = 1) const {
    return {dtype, count, width, per_item};
  }
};

/// The widths take part of a thread, a warp, two warps, and a block more than once, with whole
/// pieces, a short last one, and a misaligned start.
void for_each_case(const std::function<void(const RowsCase&)>& check) {
  for (const Dtype dtype : {Dtype::kF32, Dtype::kF16, Dtype::kBF16}) {
    for (const RowsCase& each : {RowsCase{dtype, 3, 5},
                                 {dtype, 37, 64},
                                 {dtype, 6, 259},
                                 {dtype, 2, 512, 1},
                                 {dtype, 2, 4088}}) {
      SCOPED_TRACE(testing::Message() << "type " << static_cast<int>(dtype) << ", " << each.count
                                      << " x " << each.width);
      check(each);
    }
  }
}

struct NormCase {
  NormCase(const RowsCase& sizes, bool centred, bool fp32_stream, bool adds)
      : in(sizes), centred(centred), adds(adds), stream(fp32_stream ? Dtype::kF32 : in.dtype) {}

  void forward() {
    launch_rows(kernels::NormForward{.rows = in.rows(),
                                     .fp32_stream = stream == Dtype::kF32,
                                     .centred = centred,
                                     .eps = kEps,
                                     .input = input.data(),
                                     .branch = adds ? branch.data() : nullptr,
                                     .sum = adds ? sum.data() : nullptr,
                                     .weight = weight.data<float>(),
                                     .bias = centred ? bias.data<float>() : nullptr,
                                     .output = output.data(),
                                     .statistics = statistics.data()});
    Exact sums(in.size());
    Exact results(in.size());
    for (std::int64_t row = 0; row < in.count; ++row) {
      const auto [mean, rstd] = exact_statistics(row);
      for (std::int64_t j = 0, i = row * in.width; j < in.width; ++j, ++i) {
        sums[i] = input[i] + branch[i];
        results[i] = (x()[i] - mean) * rstd * weight[j] + (centred ? bias[j] : 0);
      }
    }
    EXPECT_TRUE(!adds || sum.holds(sums, 2e-7));
    EXPECT_TRUE(output.holds(results, 1e-6));
  }

  /// Without `with_input`, only the parameters get gradients.
  void backward(std::int64_t per_item, bool with_input) {
    const kernels::Rows rows = in.rows(per_item);
    RandomArray upstream(in.dtype, in.size());
    RandomArray from_sum(stream, in.size());
    RandomArray grad_input(stream, in.size());
    RandomArray grad_branch(in.dtype, in.size());
    RandomArray weight_shares(Dtype::kF32, rows.items() * in.width);
    RandomArray bias_shares(Dtype::kF32, rows.items() * in.width);
    Exact of_input(in.size());
    Exact of_weight(rows.items() * in.width);
    Exact of_bias(of_weight.size());
    for (std::int64_t row = 0; row < in.count; ++row) {
      const auto [mean, rstd] = exact_statistics(row);
      statistics[row] = {static_cast<float>(mean), static_cast<float>(rstd)};
      double grads = 0;
      double products = 0;
      for (std::int64_t j = 0, i = row * in.width; j < in.width; ++j, ++i) {
        const double product = upstream[i] * (x()[i] - mean) * rstd;
        of_weight[row / per_item * in.width + j] += product;
        of_bias[row / per_item * in.width + j] += upstream[i];
        grads += centred ? upstream[i] * weight[j] / static_cast<double>(in.width) : 0;
        products += product * weight[j] / static_cast<double>(in.width);
      }
      for (std::int64_t j = 0, i = row * in.width; j < in.width; ++j, ++i) {
        of_input[i] = rstd * (upstream[i] * weight[j] - grads - (x()[i] - mean) * rstd * products) +
                      (adds ? from_sum[i] : 0);
      }
    }
    launch_rows(kernels::NormBackward{.rows = rows,
                                      .fp32_stream = stream == Dtype::kF32,
                                      .centred = centred,
                                      .input = x().data(),
                                      .weight = weight.data<float>(),
                                      .statistics = statistics.data(),
                                      .grad_output = upstream.data(),
                                      .grad_sum = adds ? from_sum.data() : nullptr,
                                      .grad_input = with_input ? grad_input.data() : nullptr,
                                      .grad_branch = adds ? grad_branch.data() : nullptr,
                                      .weight_shares = weight_shares.data<float>(),
                                      .bias_shares = bias_shares.data<float>()});
    EXPECT_TRUE(!with_input || grad_input.holds(of_input, 2e-6));
    EXPECT_TRUE(!adds || grad_branch.holds(of_input, 2e-6));
    // Each addition rounds a sum of about the root of the count, and the errors add up at random.
    const double error = 1e-6 + 2e-7 * static_cast<double>(per_item);
    EXPECT_TRUE(weight_shares.holds(of_weight, error));
    EXPECT_TRUE(bias_shares.holds(of_bias, error));
  }

  RandomArray& x() { return adds ? sum : input; }
  std::pair<double, double> exact_statistics(std::int64_t row) {
    const auto mean_of = [&](const auto& term) {
      double total = 0;
      for (std::int64_t j = 0; j < in.width; ++j) total += term(x()[row * in.width + j]);
      return total / static_cast<double>(in.width);
    };
    const double mean = centred ? mean_of([](double value) { return value; }) : 0;
    return {mean,
            1 / std::sqrt(mean_of([&](double value) { return (value - mean) * (value - mean); }) +
                          kEps)};
  }

  static constexpr float kEps = 0.01F;
  RowsCase in;
  bool centred;
  bool adds;
  Dtype stream;
  RandomArray input{stream, in.size(), in.skip};
  RandomArray branch{in.dtype, in.size()};
  RandomArray sum{stream, in.size()};
  RandomArray output{in.dtype, in.size()};
  RandomArray weight{Dtype::kF32, in.width};
  RandomArray bias{Dtype::kF32, in.width};
  std::vector<kernels::RowStatistics> statistics = std::vector<kernels::RowStatistics>(in.count);
};

TEST_P(RowKernels, Norms) {
  for_each_case([](const RowsCase& in) {
    for (const int form : {0, 3, 5, 6}) {  // each pair of the three choices in all four ways
      NormCase norm(in, (form & 1) != 0, (form & 2) != 0, (form & 4) != 0);
      norm.forward();
      norm.backward(4, /*with_input=*/true);
    }
  });
}

TEST_P(RowKernels, ANormsParametersSum8192RowsOnOneThread) {
  NormCase({Dtype::kBF16, 8192, 9}, /*centred=*/true, /*fp32_stream=*/false, /*adds=*/false)
      .backward(8192, /*with_input=*/false);
}

TEST_P(RowKernels, Swiglu) {
  for_each_case([](const RowsCase& in) {
    const std::int64_t size = in.size() - 3;  // the last row is short
    const std::int64_t stride = in.width + 8;
    RandomArray gate(in.dtype, size, in.skip, 8);
    RandomArray up(in.dtype, size + 8 * (in.count - 1));
    RandomArray upstream(in.dtype, size);
    std::vector results(3, RandomArray(in.dtype, size));
    kernels::Swiglu kernel{.rows = in.rows(),
                           .size = size,
                           .gate = gate.data(),
                           .up = up.data(),
                           .gate_stride = in.width,
                           .up_stride = stride,
                           .output = results[0].data()};
    launch_rows(kernel);
    kernel.grad_output = upstream.data();
    kernel.grad_gate = results[1].data();
    kernel.grad_up = results[2].data();
    launch_rows(kernel);
    std::vector exact(3, Exact(size));
    for (std::int64_t i = 0; i < size; ++i) {
      const double factor = up[i / in.width * stride + i % in.width];
      const double sigmoid = 1 / (1 + std::exp(-gate[i]));
      exact[0][i] = gate[i] * sigmoid * factor;
      exact[1][i] = upstream[i] * factor * sigmoid * (1 + gate[i] * (1 - sigmoid));
      exact[2][i] = upstream[i] * gate[i] * sigmoid;
    }
    for (int i = 0; i < 3; ++i) EXPECT_TRUE(results[i].holds(exact[i], 2e-6)) << i;
  });
}

TEST_P(RowKernels, Rotary) {
  for_each_case([](const RowsCase& in) {
    const std::int64_t half = in.width;
    const std::int64_t rows = 6 * in.count;  // 2 batches of 3 heads
    RandomArray x(in.dtype, rows * 2 * half, in.skip);
    RandomArray output(in.dtype, rows * 2 * half);
    RandomArray cos(Dtype::kF32, in.size());
    RandomArray sin(Dtype::kF32, in.size());
    for (const bool time_is_outer : {false, true}) {
      const std::int64_t inner = time_is_outer ? 3 : in.count;
      const float direction = time_is_outer ? 1 : -1;
      launch_rows(kernels::Rotary{.rows = {in.dtype, rows, half},
                                  .outer_size = static_cast<std::uint32_t>(rows / 2 / inner),
                                  .inner_size = static_cast<std::uint32_t>(inner),
                                  .time_is_outer = time_is_outer,
                                  .direction = direction,
                                  .input = x.data(),
                                  .batch_stride = rows * half,
                                  .outer_stride = inner * 2 * half,
                                  .inner_stride = 2 * half,
                                  .cos = cos.data<float>(),
                                  .sin = sin.data<float>(),
                                  .output = output.data()});
      Exact exact(rows * 2 * half);
      for (std::int64_t row = 0; row < rows; ++row) {
        const std::int64_t time = (time_is_outer ? row / 3 : row) % in.count;
        for (std::int64_t j = time * half, i = row * 2 * half; j < (time + 1) * half; ++j, ++i) {
          exact[i] = x[i] * cos[j] - x[i + half] * sin[j] * direction;
          exact[i + half] = x[i + half] * cos[j] + x[i] * sin[j] * direction;
        }
      }
      EXPECT_TRUE(output.holds(exact, 2e-7));
    }
  });
}

/// The first token is ignored, and the padding after each row must stay.
void check_cross_entropy(const RowsCase& in, double smoothing) {
  const std::int64_t stride = in.skip != 0 ? in.width : (in.width + 63) / 64 * 64;
  RandomArray logits(in.dtype, in.count * stride, in.skip, 6);
  RandomArray losses(Dtype::kF32, in.count);
  RandomArray row_scales(Dtype::kF32, in.count);
  std::vector<std::int64_t> targets(in.count, -100);
  Exact exact_losses(in.count);
  Exact exact(in.count * stride);
  for (std::int64_t i = 0; i < std::ssize(exact); ++i) exact[i] = logits[i];
  std::fill_n(exact.begin(), in.width, 0);
  for (std::int64_t row = 1; row < in.count; ++row) {
    targets[row] = (in.width - 1) * row % in.width;
    double sum = 0;
    for (std::int64_t j = 0; j < in.width; ++j) sum += std::exp(logits[row * stride + j]);
    for (std::int64_t j = 0; j < in.width; ++j) {
      const double chance = std::exp(logits[row * stride + j]) / sum;
      const double wanted =
          smoothing / static_cast<double>(in.width) + (j == targets[row] ? 1 - smoothing : 0);
      exact_losses[row] -= wanted * std::log(chance);
      exact[row * stride + j] = (chance - wanted) * 1024 * row_scales[row];
    }
  }
  kernels::CrossEntropy kernel{.rows = in.rows(),
                               .logits = logits.data(),
                               .stride = stride,
                               .targets = targets.data(),
                               .ignore_index = -100,
                               .smoothing = static_cast<float>(smoothing),
                               .losses = losses.data<float>(),
                               .scale = 0,
                               .row_scales = row_scales.data<float>()};
  launch_rows(kernel);  // which must leave the logits for the next launch
  EXPECT_TRUE(losses.holds(exact_losses, 2e-6));
  kernel.scale = 1024;
  launch_rows(kernel);
  EXPECT_TRUE(losses.holds(exact_losses, 2e-6));
  EXPECT_TRUE(logits.holds(
      exact, 1024 * 3e-6 / static_cast<double>(std::min<std::int64_t>(in.width, 100))));
}

TEST_P(RowKernels, CrossEntropy) {
  for_each_case([](const RowsCase& in) {
    for (const double smoothing : {0.0, 0.125}) check_cross_entropy(in, smoothing);
  });
  check_cross_entropy({Dtype::kBF16, 2, 16'381}, 0);  // twice over the largest block
}

#if defined(AMPENGINE_TEST_EMULATED) && defined(__SANITIZE_THREAD__)
TEST(PlantedFaultDeathTest, ARowKernelsMissingBarrierIsFound) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto without_barriers = [] {
    emulator::dropped_barrier = emulator::Barrier::kBlock;
    NormCase({Dtype::kF32, 1, 512}, true, true, false).forward();
  };
  EXPECT_DEATH(without_barriers(), "data race.*across_block");
}
#endif

}  // namespace
}  // namespace ampengine::test
