// `linear` under autocast: its results, its casts of the weight, and its way into `.grad`.
#include <thread>

#include "hooks/allocations.h"
#include "runtime/libtorch_gemm.h"
#include "support/fixtures.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

class LinearKernel : public OnKernels {};
AMPENGINE_TEST_ON_CPU_SETS(LinearKernel);

TEST_P(LinearKernel, MatchesFp64OnTheRoundedOperands) {
  for (const auto dtype : {torch::kBFloat16, torch::kFloat16}) {
    for (const auto& [rows, in, out] :
         {std::tuple{1, 1, 1}, {3, 33, 17}, {131, 129, 70}, {300, 64, 160}}) {
      std::vector<Tensor> leaves = {torch::randn({2, rows, in}), torch::randn({out, in}),
                                    torch::randn({out})};
      std::vector<Tensor> exact;
      for (const Tensor& leaf : leaves) {
        exact.push_back(leaf.to(dtype).to(torch::kFloat64).requires_grad_());
        leaf.requires_grad_();
      }
      const Tensor upstream = torch::randn({2, rows, out}).to(dtype);
      const Tensor want = torch::linear(exact[0], exact[1], exact[2]);
      want.backward(upstream.to(torch::kFloat64));
      SCOPED_TRACE(c10::str(dtype, " ", rows, " x ", in, " x ", out));
      for (const int pass : {1, 2}) {  // the second adds to the gradients of the first
        const Autocast scope(torch::kCPU, dtype);
        const Tensor y = torch::linear(leaves[0], leaves[1], leaves[2]);
        EXPECT_TRUE(close(y, want, epsilon(dtype) / 2, 2e-5));
        y.backward(upstream);
        for (std::size_t i = 0; i < leaves.size(); ++i)
          EXPECT_TRUE(
              close(leaves[i].grad(), pass * exact[i].grad(), i < 2 ? 0 : epsilon(dtype) / 2, 2e-4))
              << i;
      }
    }
  }
}

TEST_P(LinearKernel, TakesOneTensorAsInputAndWeight) {
  const Tensor both = torch::randint(-3, 4, {40, 50}, torch::kFloat32).requires_grad_();
  const Autocast scope(torch::kCPU, torch::kFloat16);
  const Tensor y = torch::linear(both, both);
  y.sum().backward();
  EXPECT_TRUE(close(y, in_fp64(both).mm(in_fp64(both).t()), 0));
  EXPECT_TRUE(close(both.grad(), 2 * in_fp64(both).sum(0).expand({40, 50}), 0));
}

TEST_P(LinearKernel, GeluBehindAFrozenWeightKeepsNoInput) {
  const Tensor leaf = torch::randn({20, 24}).requires_grad_();
  const Tensor weight = torch::randn({24, 24}) / 5;
  const Autocast scope(torch::kCPU, torch::kBFloat16);
  const auto gradient = [&](const auto& layer) {
    const Tensor x = leaf.to(torch::kBFloat16);
    return torch::autograd::grad({x.add_(layer(x)).sum()}, {leaf})[0];
  };
  EXPECT_TRUE(
      identical(gradient([&](const Tensor& x) { return linear_gelu(x, weight); }),
                gradient([&](const Tensor& x) { return gelu_tanh(torch::linear(x, weight)); })));
}

class WeightCasts : public OnKernels {};
AMPENGINE_TEST_ON(WeightCasts, "cpu");

TEST_P(WeightCasts, AnUnrolledCellHoldsOneCast) {
  torch::nn::Linear cell(1024, 1024);
  torch::nn::Conv1d convolution(1024, 1024, 1);
  const std::vector<std::function<Tensor(const Tensor&)>> uses = {
      [&](const Tensor& x) { return cell(x); },
      [&](const Tensor& x) { return convolution(x.t()).t(); }};
  for (const auto& use : uses) {
    const detail::AllocationWatch watch(torch::kCPU);
    const auto large_blocks = [&] {
      return std::ranges::count_if(watch.live(),
                                   [](const auto& block) { return block.bytes >= 1 << 20; });
    };
    Tensor state = torch::randn({1, 1024}).requires_grad_();
    for (int step = 0; step < 40; ++step) {
      const Autocast scope(torch::kCPU, torch::kBFloat16);
      state = use(state).tanh();
    }
    EXPECT_EQ(large_blocks(), 1);
    state.reset();
    EXPECT_EQ(large_blocks(), 0);
  }
}

TEST_P(WeightCasts, NoneIsMadeUnlessBackwardNeedsIt) {
  if (!is_own(
          detail::choose_kernel(torch::kCPU, torch::kBFloat16, torch::kBFloat16, {20, 512, 512})))
    GTEST_SKIP() << "LibTorch's product needs a cast";
  torch::nn::Linear layer(512, 512);
  const Autocast scope(torch::kCPU, torch::kBFloat16);
  const detail::AllocationWatch watch(torch::kCPU);
  for (const std::int64_t rows : {1, 20}) layer(torch::ones({rows, 512}));
  EXPECT_LT(watch.peak(), layer->weight.nbytes() / 4);
}

TEST_P(WeightCasts, NeverGoStale) {
  const Tensor weight = torch::ones({1, 20'001}).requires_grad_();
  const Tensor x = torch::zeros({1, 20'001}).index_put_({0, -1}, 1).requires_grad_();
  const std::vector<std::function<void(float)>> writes = {
      [&](float value) { weight.detach()[0][-1] = value; },
      [&](float value) { weight.data()[0][-1] = value; },
      [&](float value) { weight.data_ptr<float>()[20'000] = value; },
      [&](float value) { weight.set_data(torch::full_like(weight, value)); }};
  const Autocast scope(torch::kCPU, torch::kBFloat16);
  std::vector<Tensor> outputs = {torch::linear(x, weight)};
  for (const auto& write : writes) {
    write(static_cast<float>(outputs.size() + 1));
    outputs.push_back(torch::linear(x, weight));
  }
  EXPECT_TRUE(close(torch::cat(outputs), {1, 2, 3, 4, 5}, 0));
  // Each backward sees the weight that its forward saw.
  EXPECT_TRUE(close(torch::autograd::grad({torch::cat(outputs).sum()}, {x})[0][0][-1], {15}, 0));
}

class DirectGradients : public OnKernels {
 protected:
  /// Its gradient is 6 in each element of the weight: 3 from each use.
  [[nodiscard]] Tensor loss() const {
    const Autocast scope(torch::kCPU, torch::kBFloat16);
    const Tensor x = torch::ones({3, 32});
    return (torch::linear(x, weight_) + x.matmul(transposed_)).sum();
  }
  [[nodiscard]] Tensor filled(double value) const { return torch::full_like(weight_, value); }

  const Tensor weight_ = torch::ones({32, 32}).requires_grad_();
  const Tensor transposed_ = weight_.t();
};
AMPENGINE_TEST_ON(DirectGradients, "cpu");

TEST_P(DirectGradients, AreAddedInPlaceAndCanBeZeroed) {
  loss().backward();
  Tensor grad = weight_.grad();
  const auto version = grad._version();
  loss().backward();
  EXPECT_TRUE(grad.is_same(weight_.grad()) && grad.is_contiguous());
  EXPECT_GT(grad._version(), version);
  EXPECT_TRUE(identical(grad, filled(12)));
  torch::optim::SGD({weight_}, 1).zero_grad(/*set_to_none=*/false);
  loss().backward();
  EXPECT_TRUE(identical(weight_.grad(), filled(6)));
}

TEST_P(DirectGradients, AllocateNoGradientWhenAccumulating) {
  if (!is_own(
          detail::choose_kernel(torch::kCPU, torch::kBFloat16, torch::kFloat32, {512, 512, 16})) &&
      !detail::has_mkl_bf16_gemm()) {
    GTEST_SKIP() << "LibTorch's product cannot add to an fp32 tensor";
  }
  torch::nn::Linear layer(512, 512);
  const AMPModel model(layer, torch::kBFloat16);
  model(torch::ones({16, 512})).sum().backward();
  const Tensor second = model(torch::ones({16, 512})).sum();
  const detail::AllocationWatch watch(torch::kCPU);
  second.backward();
  EXPECT_LT(watch.peak(), layer->weight.nbytes() / 4);
}

TEST_P(DirectGradients, StayOutOfTheWayOfHooks) {
  transposed_.retain_grad();
  loss().backward();
  EXPECT_TRUE(identical(transposed_.grad(), filled(3)));
  weight_.register_hook([](const Tensor& grad) { return grad * 10; });
  loss().backward();
  EXPECT_TRUE(identical(weight_.grad(), filled(66)));
}

TEST_P(DirectGradients, AreNotWrittenUnlessAskedFor) {
  EXPECT_TRUE(identical(torch::autograd::grad({loss()}, {weight_})[0], filled(6)));
  const Tensor other = torch::ones({}).requires_grad_();
  (loss() * other).backward({}, false, false, /*inputs=*/std::vector{other});
  const Tensor late = loss();
  weight_.requires_grad_(false);
  late.backward();
  EXPECT_FALSE(weight_.grad().defined());
}

TEST_P(DirectGradients, AddUpOverThreads) {
  const Tensor keeps_accumulator = loss();
  {
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (int i = 0; i < 4; ++i) {
      threads.emplace_back([&] {
        const Autocast scope(torch::kCPU, torch::kBFloat16);
        for (int j = 0; j < 200; ++j) torch::linear(torch::ones({1, 32}), weight_).sum().backward();
      });
    }
  }
  EXPECT_TRUE(identical(weight_.grad(), filled(800)));
}

TEST_P(DirectGradients, ATiedEmbeddingAddsOnlyItsRows) {
  const Tensor tokens = torch::randint(9, {4, 10}, torch::kInt32);
  const Tensor targets = torch::randint(300, {4, 10}, torch::kInt64);
  for (const auto dtype : {torch::kFloat32, torch::kBFloat16}) {
    const Tensor table = torch::randn({300, 24}).to(dtype).requires_grad_();
    const auto tied_loss = [&] {
      const Autocast scope(torch::kCPU, torch::kBFloat16);
      return linear_cross_entropy(torch::embedding(table, tokens, /*padding_idx=*/2).mul_(0.5),
                                  table, targets);
    };
    const Tensor through_autograd = torch::autograd::grad({tied_loss()}, {table})[0];
    for (const int pass : {1, 2}) {
      tied_loss().backward();
      EXPECT_TRUE(close(table.grad(), pass * through_autograd, 0,
                        2 * pass * epsilon(dtype) * through_autograd.abs().max().item<double>()));
    }
  }
}

}  // namespace
}  // namespace ampengine::test
