// The real .cu files, compiled for the host with emulator/. This program is built once with
// ThreadSanitizer, and once with AddressSanitizer and UBSan, for which each array is an allocation
// of exactly its own size.
#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "cuda/emulator/blocks.h"
#include "cuda/launches.h"
#include "support/reference_optimizer.h"

namespace ampengine::test {
namespace {

using kernels::Dtype;
using kernels::kChunkSize;
using kernels::ParamRow;

/// An array that ends where its allocation ends, and starts `offset` elements into it.
template <class T>
struct Array {
  Array(std::size_t size, std::size_t skip) : storage(size + skip), offset(skip) {}
  T* data() { return storage.data() + offset; }
  double at(std::size_t i) { return kernels::widen(data()[i]); }
  std::vector<T> storage;
  std::size_t offset;
};

template <class Stored, class Grad = Stored>
struct Problem {
  using Real = kernels::Real<Stored>;
  struct Arrays {
    Array<Grad> grad;
    Array<Stored> weight;
    Array<Real> m, v;
    Array<float> master;
    std::int64_t step = 0;
  };

  /// Each of the first five tensors has one of its five arrays misaligned.
  Problem(const std::vector<std::size_t>& sizes, Dtype dtype, bool masters = false) {
    std::mt19937 random(static_cast<unsigned>(sizes.size()));
    std::uniform_real_distribution<Real> draw(-1, 1);
    tensors.reserve(sizes.size());
    for (const std::size_t size : sizes) {
      const auto skip = [&](std::size_t which) { return tensors.size() == which ? 1U : 0U; };
      Arrays& t = tensors.emplace_back(Arrays{
          {size, skip(0)}, {size, skip(1)}, {size, skip(2)}, {size, skip(3)}, {size, skip(4)}});
      auto& expected = reference.parameters.emplace_back();
      expected.options = {.lr = 0.25, .beta1 = 0.9, .beta2 = 0.99, .eps = 1e-3, .decay = 0.1};
      for (std::size_t i = 0; i < size; ++i) {
        kernels::narrow(draw(random), t.grad.data()[i]);
        const Real exact = draw(random);
        kernels::narrow(exact, t.weight.data()[i]);
        // Every third master is stale.
        t.master.data()[i] = i % 3 == 0 ? 7 : static_cast<float>(exact);
        expected.g.push_back(t.grad.at(i));
        expected.w.push_back(masters && i % 3 != 0 ? exact : t.weight.at(i));
      }
      rows.push_back({.grad = t.grad.data(),
                      .weight = t.weight.data(),
                      .master = masters ? t.master.data() : nullptr,
                      .state = {t.m.data(), t.v.data()},
                      .step = &t.step,
                      .size = static_cast<std::int64_t>(size),
                      .dtype = std::is_same_v<Grad, Stored> ? dtype : Dtype::kF32,
                      .weight_dtype = dtype});
    }
    kernels::plan_chunks(rows, chunk_rows);
    rows.shrink_to_fit();
    chunk_rows.shrink_to_fit();
    factors.resize(rows.size());
    chunk_sums.resize(chunk_rows.size());
  }

  template <class Rule>
  void update(const kernels::StepDecision& decision, kernels::Stream stream = nullptr) {
    auto* own = new (options.bytes) Rule::Options();
    static_cast<kernels::Adam::Options&>(*own) = {
        .lr = 0.25, .beta1 = 0.9, .beta2 = 0.99, .eps = 1e-3, .weight_decay = 0.1};
    for (ParamRow& row : rows) row.rule = kernels::kRuleId<Rule>;
    launch_update<Rule>(table(), decision, stream);
  }

  kernels::DeviceTable table() {
    return {.rows = rows.data(),
            .chunk_rows = chunk_rows.data(),
            .groups = &options,
            .factors = factors.data(),
            .chunk_sums = chunk_sums.data(),
            .total = &total,
            .row_count = std::ssize(rows),
            .chunk_count = std::ssize(chunk_rows)};
  }

  void expect_reference(double rounding) {
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      const auto& expected = reference.parameters[t];
      ASSERT_EQ(tensors[t].step, 1);
      for (std::size_t i = 0; i < expected.w.size(); ++i) {
        ASSERT_NEAR(tensors[t].weight.at(i), expected.w[i], rounding) << t << ' ' << i;
        if (rows[t].master != nullptr) {
          ASSERT_NEAR(tensors[t].master.at(i), expected.w[i], 4e-7) << t << ' ' << i;
        }
        ASSERT_NEAR(tensors[t].m.at(i), expected.m[i], 1e-7) << t << ' ' << i;
        ASSERT_NEAR(tensors[t].v.at(i), expected.v[i], 1e-8) << t << ' ' << i;
      }
    }
  }

  std::vector<Arrays> tensors;
  std::vector<ParamRow> rows;
  std::vector<std::int32_t> chunk_rows;
  std::vector<kernels::StepFactors> factors;
  std::vector<kernels::Sums> chunk_sums;
  kernels::Sums total;
  kernels::GroupOptions options;
  ReferenceOptimizer reference;
};

/// Five to be misaligned, and then around every word, block and chunk boundary.
std::vector<std::size_t> awkward_sizes() {
  std::vector<std::size_t> sizes(5, 8193);
  for (const std::size_t edge : {2, 8, 256, 512, 1024, 2048, 8192, 16384}) {
    for (std::size_t size = edge - 2; size <= edge + 1; ++size) sizes.push_back(size);
  }
  return sizes;
}

template <class Stored, class Grad = Stored>
void check_every_pass(Dtype dtype, double rounding, bool masters = false) {
  const kernels::Backend& grid = kernels::cuda::backend();
  for (const bool lamb : {false, true}) {
    Problem<Stored, Grad> problem(awkward_sizes(), dtype, masters);
    kernels::StepDecision decision;
    launch_scan(problem.table());
    grid.decide(
        {.totals = &problem.total, .total_count = 1, .decision = &decision, .max_norm = 100},
        nullptr);
    EXPECT_NEAR(decision.grad_norm, problem.reference.grad_norm(), 1e-9);
    ASSERT_LT(decision.grad_factor, 0.5);

    lamb ? problem.template update<kernels::Lamb>(decision)
         : problem.template update<kernels::Adam>(decision);
    problem.reference.lamb = lamb;
    problem.reference.step(100);
    problem.expect_reference(rounding);

    launch<kernels::MultiplyGradients>({problem.table(), &decision});
    for (std::size_t t = 0; t < problem.tensors.size(); ++t) {
      const std::vector<double>& before = problem.reference.parameters[t].g;
      for (std::size_t i = 0; i < before.size(); ++i) {
        ASSERT_NEAR(problem.tensors[t].grad.at(i), before[i] * decision.grad_factor, rounding);
      }
    }
  }
}

// Weights stay below 2, where half a step of the type is the stated bound.
TEST(Grid, Fp32) { check_every_pass<float>(Dtype::kF32, 4e-7); }
TEST(Grid, Fp16) { check_every_pass<kernels::F16>(Dtype::kF16, 0x1p-11 + 4e-7); }
TEST(Grid, Bf16) { check_every_pass<kernels::BF16>(Dtype::kBF16, 0x1p-8 + 4e-7); }
TEST(Grid, Fp64) { check_every_pass<double>(Dtype::kF64, 1e-13); }

TEST(Grid, Masters) {
  check_every_pass<kernels::F16>(Dtype::kF16, 0x1p-11 + 4e-7, true);
  check_every_pass<kernels::F16, float>(Dtype::kF16, 0x1p-11 + 4e-7, true);
  check_every_pass<kernels::BF16>(Dtype::kBF16, 0x1p-8 + 4e-7, true);
  check_every_pass<kernels::BF16, float>(Dtype::kBF16, 0x1p-8 + 4e-7, true);
}

TEST(Grid, SumsATensorWithMoreChunksThanABlockHasThreads) {
  Problem<float> problem({3, 3, 3, 3, 3, kChunkSize * 257 + 5}, Dtype::kF32);
  const kernels::StepDecision decision;
  launch_scan(problem.table());
  EXPECT_NEAR(std::sqrt(problem.total.squares), problem.reference.grad_norm(), 1e-8);
  problem.update<kernels::Lamb>(decision);
  problem.reference.lamb = true;
  problem.reference.step();
  problem.expect_reference(4e-7);
}

TEST(Grid, CountsOverflowsInMoreRowsThanABlockHasThreads) {
  std::vector<std::size_t> sizes = awkward_sizes();
  sizes.resize(270, 3);
  Problem<float> problem(sizes, Dtype::kF32);
  const auto spoiled = [&](std::size_t i) { return i % 7 == 0 && problem.rows[i].size > 0; };
  std::vector<kernels::OverflowCount> overflows(problem.rows.size());
  for (std::size_t i = 0; i < problem.rows.size(); ++i) {
    problem.rows[i].overflows = &overflows[i];
    if (spoiled(i)) problem.tensors[i].grad.storage.back() = NAN;
  }
  const kernels::DeviceTable table = problem.table();
  const kernels::StepDecision decision{.skip_number = 5, .found_inf = true};
  launch_scan(table);
  for (int twice = 0; twice < 2; ++twice) launch<kernels::CountOverflows>({table, &decision});
  for (std::size_t i = 0; i < overflows.size(); ++i)
    ASSERT_EQ(overflows[i].skips * overflows[i].last_skip, spoiled(i) ? 5 : 0) << i;
}

TEST(Grid, AnAdamStepIsSevenLaunchesOnTheGivenStreamWhateverTheTensorCount) {
  for (const std::size_t count : {1, 260}) {
    Problem<float> problem(std::vector<std::size_t>(count, 9), Dtype::kF32);
    kernels::StepDecision decision;
    kernels::LossScaleState scaler{.scale = 4};
    const kernels::LossScaleOptions rule{.growth_factor = 2, .max_scale = 100, .dynamic = true};
    const kernels::ScheduleOptions schedule{.total_steps = 3, .cosine = true};
    std::int64_t position = 1;
    kernels::Stream stream = &problem;
    const kernels::Backend& grid = kernels::cuda::backend();
    emulator::streams_of_launches.clear();
    launch_scan(problem.table(), stream);
    grid.decide({.totals = &problem.total,
                 .total_count = 1,
                 .decision = &decision,
                 .scaler = &scaler,
                 .schedule = &schedule,
                 .position = &position,
                 .scaled = true},
                stream);
    launch<kernels::CountOverflows>({problem.table(), &decision}, stream);
    problem.update<kernels::Adam>(decision, stream);
    grid.update_scale(&scaler, &rule, stream);
    EXPECT_EQ(emulator::streams_of_launches, std::vector(7, stream));
    EXPECT_NEAR(decision.grad_norm, problem.reference.grad_norm() / 4, 1e-9);
    EXPECT_NEAR(decision.lr_factor, 0.75, 1e-15);
    EXPECT_EQ(problem.tensors.back().step, 1);
    EXPECT_EQ(position, 2);
    EXPECT_EQ(scaler.scale, 8);
  }
}

#ifdef __SANITIZE_THREAD__
TEST(PlantedFaultDeathTest, AMissingBlockBarrierIsFound) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  Problem<float> problem({100}, Dtype::kF32);
  const auto scan_without_barriers = [&] {
    emulator::dropped_barrier = emulator::Barrier::kBlock;
    launch_scan(problem.table());
  };
  EXPECT_DEATH(scan_without_barriers(), "data race.*block_merge");
}
#endif

TEST(PlantedFaultDeathTest, ABarrierThatSomeThreadsSkipIsFound) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto kernel = [] {
    if (emulator::threadIdx.x != 3) emulator::sync_block();
  };
  EXPECT_DEATH(emulator::run_grid(1, 64, kernel), "others never reach");
}

TEST(ChunkPlan, CoversATensorOfMoreThanTwoToThe31Elements) {
  constexpr std::int64_t kSize = (std::int64_t{1} << 31) + 1;
  std::vector<ParamRow> rows = {{.size = 5}, {.size = kSize}, {.size = 0}, {.size = 7}};
  std::vector<std::int32_t> chunk_rows;
  kernels::plan_chunks(rows, chunk_rows);
  std::vector<std::int64_t> covered(rows.size());
  for (std::size_t chunk = 0; chunk < chunk_rows.size(); ++chunk) {
    const auto index = static_cast<std::size_t>(chunk_rows[chunk]);
    const kernels::Span span = kernels::span_of(rows[index], static_cast<std::int64_t>(chunk));
    ASSERT_EQ(span.offset, covered[index]);
    ASSERT_GT(span.length, 0);
    covered[index] += span.length;
  }
  EXPECT_EQ(covered, (std::vector<std::int64_t>{5, kSize, 0, 7}));
}

}  // namespace
}  // namespace ampengine::test
