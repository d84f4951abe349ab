// The CUDA passes of the rules besides Adam and LAMB, run as in kernels_test.cpp.
#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "cuda/emulator/blocks.h"
#include "cuda/launches.h"
#include "kernels/simd/pack.h"
#include "kernels/simd/scalar_lanes.h"
#include "kernels/storage/elementwise.h"

namespace ampengine::test {
namespace {

using kernels::BF16;
using kernels::Dtype;
using kernels::widen;

constexpr std::size_t kSizes[] = {1, 7, 31, 32, 33, 255, 2047, 2048, 2080, 8191, 8192, 8193, 16421};

/// One row, whose gradient starts `skip` elements into its allocation.
template <class Grad>
struct OneRow {
  OneRow(std::size_t size, std::size_t skip)
      : grads(size + skip), weights(size), grad(grads.data() + skip) {
    std::mt19937 random(static_cast<unsigned>(size));
    std::uniform_real_distribution<float> draw(-1, 1);
    for (std::size_t i = 0; i < size; ++i) {
      kernels::narrow(draw(random), grad[i]);
      kernels::narrow(draw(random), weights[i]);
    }
    row = {.grad = grad,
           .weight = weights.data(),
           .step = &step,
           .size = static_cast<std::int64_t>(size),
           .dtype = std::is_same_v<Grad, float> ? Dtype::kF32 : Dtype::kBF16,
           .weight_dtype = Dtype::kBF16};
    kernels::plan_chunks({&row, 1}, chunk_rows);
  }
  kernels::DeviceTable table() {
    return {.rows = &row,
            .chunk_rows = chunk_rows.data(),
            .groups = &options,
            .factors = &factors,
            .row_count = 1,
            .chunk_count = std::ssize(chunk_rows)};
  }

  std::vector<Grad> grads;
  std::vector<BF16> weights;
  Grad* grad;
  std::int64_t step = 0;
  kernels::ParamRow row;
  std::vector<std::int32_t> chunk_rows;
  kernels::StepFactors factors;
  kernels::GroupOptions options;
  kernels::StepDecision decision{.grad_factor = 2};
};

template <class Grad>
void check_compact(std::size_t size, std::size_t skip) {
  OneRow<Grad> one(size, skip);
  const std::vector<BF16> start = one.weights;
  std::vector<std::int8_t> first(size), remainder(size);
  std::vector<std::uint8_t> root(size);
  std::vector<std::uint32_t> scales((size + 31) / 32);
  new (one.options.bytes) kernels::Adam::Options{
      .lr = 0.25, .beta1 = 0.5, .beta2 = 0.75, .eps = 0.125, .weight_decay = 0.5};
  one.row.rule = kernels::kRuleId<kernels::CompactAdam>;
  one.row.state[0] = first.data();
  one.row.state[1] = root.data();
  one.row.remainder = remainder.data();
  one.row.state[2] = scales.data();
  launch_update<kernels::CompactAdam>(one.table(), one.decision);
  for (std::size_t i = 0; i < size; ++i) {
    const double g = 2.0 * widen(one.grad[i]);
    const double w = widen(start[i]) * 0.875 - 0.25 * g / (std::abs(g) + 0.125);
    const auto bits = (std::uint32_t{one.weights[i].bits} << 16U) +
                      static_cast<std::uint32_t>(remainder[i] * 256);
    ASSERT_NEAR(kernels::same_bits<float>(bits), w, 0x1p-15 * std::abs(w) + 2e-7)
        << size << ' ' << i;
    const auto pair = kernels::same_bits<kernels::Pack<BF16, 2>>(scales[i / 32]);
    ASSERT_NEAR(first[i], 254 * g / (std::abs(g) + 2 * widen(pair.at[0])), 1.001)
        << size << ' ' << i;
    ASSERT_NEAR(root[i], 255 * std::abs(g) / 2 / widen(pair.at[1]), 1.001) << size << ' ' << i;
  }
}

template <class Grad>
void check_muon(std::size_t size, std::size_t skip) {
  OneRow<Grad> one(size, skip);
  const std::vector<BF16> start = one.weights;
  std::vector<float> momentum(size, 1), master(size, 7);
  std::vector<BF16> direction(size);
  new (one.options.bytes) kernels::Muon::Options{.lr = 0.25, .weight_decay = 0.5, .momentum = 0.5};
  one.row.rule = kernels::kRuleId<kernels::Muon>;
  one.row.state[0] = momentum.data();
  one.row.master = master.data();
  one.row.scratch = direction.data();
  one.row.shape[0] = 9;  // which triples the learning rate
  one.row.shape[1] = 1;
  launch_update<kernels::Muon>(one.table(), one.decision);
  for (std::size_t i = 0; i < size; ++i) {
    const double g = 2.0 * widen(one.grad[i]);
    ASSERT_NEAR(momentum[i], (1 + g) / 2, 4e-7) << size << ' ' << i;
    ASSERT_NEAR(widen(direction[i]), (g + momentum[i]) / 2, 0x1p-8 + 4e-7) << size << ' ' << i;
    ASSERT_NEAR(master[i], widen(start[i]) * 0.875 - 0.75 * widen(direction[i]), 4e-7)
        << size << ' ' << i;
  }
}

/// For a rule with one array of state, which starts at 1. `expected(w, g)` gives the new weight and
/// state.
template <class Rule>
void check_one_state(const typename Rule::Options& options, const auto& expected) {
  for (const std::size_t size : kSizes) {
    for (const std::size_t skip : {0, 1}) {
      OneRow<BF16> one(size, skip);
      const std::vector<BF16> start = one.weights;
      std::vector<float> state(size, 1), master(size, 7);
      new (one.options.bytes) Rule::Options(options);
      one.row.rule = kernels::kRuleId<Rule>;
      one.row.state[0] = state.data();
      one.row.master = master.data();
      launch_update<Rule>(one.table(), one.decision);
      for (std::size_t i = 0; i < size; ++i) {
        const auto [w, m] = expected(widen(start[i]), 2.0 * widen(one.grad[i]));
        ASSERT_NEAR(master[i], w, 4e-7) << size << ' ' << i;
        ASSERT_NEAR(state[i], m, 4e-7) << size << ' ' << i;
      }
    }
  }
}

TEST(Grid, Sgd) {
  check_one_state<kernels::Sgd>({.lr = 0.25, .momentum = 0.5}, [](double w, double g) {
    return std::pair(w - (0.5 + g) / 4, 0.5 + g);
  });
}

TEST(Grid, Lion) {
  check_one_state<kernels::Lion>({.lr = 0.25, .beta1 = 0.5, .beta2 = 0.75}, [](double w, double g) {
    return std::pair(g == -1 ? w : w - std::copysign(0.25, 1 + g), 0.75 + g / 4);
  });
}

TEST(Grid, CompactStateAndMuon) {
  for (const std::size_t size : kSizes) {
    for (const std::size_t skip : {0, 1}) {
      check_compact<BF16>(size, skip);
      check_compact<float>(size, skip);
      check_muon<BF16>(size, skip);
      check_muon<float>(size, skip);
    }
  }
}

#ifdef __SANITIZE_THREAD__
TEST(PlantedFaultDeathTest, AShuffleWithoutItsWarpBarrierIsFound) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto update_without_barriers = [] {
    emulator::dropped_barrier = emulator::Barrier::kWarp;
    check_compact<BF16>(2048, 0);
  };
  EXPECT_DEATH(update_without_barriers(), "data race.*update_as_team");
}
#endif

/// x86 keeps a NaN's bits through arithmetic. A GPU makes all of them 0x7fffffff.
struct GpuFloat {
  [[maybe_unused]] GpuFloat operator+(float term) const {
    return {std::isnan(value + term) ? kernels::same_bits<float>(0x7fffffffU) : value + term};
  }
  float value = 0;
};

struct GpuLanes : kernels::ScalarLanes<float> {
  static std::uint32_t bits(GpuFloat x) { return kernels::same_bits<std::uint32_t>(x.value); }
  static GpuFloat from_bits(std::uint32_t word) { return {kernels::same_bits<float>(word)}; }
  static GpuFloat unless_nan(GpuFloat x, GpuFloat otherwise) {
    return std::isnan(x.value) ? otherwise : x;
  }
};

TEST(SplitWeights, StoreEveryNaNAsANaNWithAGpusArithmetic) {
  for (const std::uint32_t nan : {0x7fc00000U, 0x7fffffffU, 0xffffffffU, 0x7f800001U}) {
    for (const std::uint32_t dither : {0U, 1U, 255U}) {
      BF16 weight{};
      std::int8_t remainder = 0;
      const kernels::SplitWeights weights({.weight = &weight, .remainder = &remainder}, 0);
      weights.store<GpuLanes>(0, GpuLanes::from_bits(nan), dither);
      EXPECT_TRUE(std::isnan(widen(weight))) << nan << " became " << widen(weight);
      EXPECT_TRUE(std::isnan(weights.load<kernels::ScalarLanes<float>>(0)));
    }
  }
}

}  // namespace
}  // namespace ampengine::test
