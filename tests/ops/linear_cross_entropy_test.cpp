#include "ops/layer_case.h"

namespace ampengine::test {
namespace {

class Loss : public LayerCase {
 protected:
  /// Values that every 16-bit type holds exactly.
  static torch::Tensor leaf(torch::IntArrayRef shape, double size,
                            torch::Dtype dtype = torch::kFloat32) {
    return (torch::randn(shape) * size)
        .to(torch::kFloat16)
        .to(torch::kBFloat16)
        .to(device(), dtype)
        .requires_grad_();
  }

  /// The gradients of `scale` times the plain loss in fp64, and last the loss.
  static Tensors exact(const Tensors& leaves, const torch::Tensor& target, std::int64_t reduction,
                       std::int64_t ignore_index, double scale) {
    const Tensors wide = c10::fmap(leaves, [](const torch::Tensor& tensor) {
      return tensor.detach().to(torch::kFloat64).requires_grad_();
    });
    const torch::Tensor logits =
        torch::linear(wide[0], wide[1], wide.size() > 2 ? wide[2] : torch::Tensor());
    const torch::Tensor loss = torch::cross_entropy_loss(logits.flatten(0, -2), target.flatten(),
                                                         {}, reduction, ignore_index);
    Tensors result = torch::autograd::grad({loss * scale}, wide);
    result.push_back(loss);
    return result;
  }
};
AMPENGINE_TEST_ON_CPU_SETS(Loss, "aten", "cuda");

TEST_P(Loss, MatchesFp64AcrossChunks) {
  for (const auto dtype : {torch::kFloat64, torch::kFloat32, torch::kBFloat16, torch::kFloat16}) {
    for (const std::int64_t tokens : {1, 37, 700}) {
      const bool mean = tokens != 37;
      const std::int64_t ignored = tokens == 37 ? 3 : -100;
      const auto stored = dtype == torch::kFloat64 ? dtype : torch::kFloat32;
      const Tensors leaves = {leaf({2, tokens, 24}, 1, stored), leaf({131, 24}, 0.1, stored),
                              leaf({131}, 0.3, stored)};
      const torch::Tensor target = torch::randint(131, {2, tokens}).to(device());
      target[1].slice(0, 0, tokens, 3).fill_(ignored);
      torch::Tensor loss;
      {
        const Autocast scope(device(), dtype == stored ? torch::kFloat32 : dtype);
        loss = linear_cross_entropy(leaves[0], leaves[1], target,
                                    {.bias = leaves[2],
                                     .ignore_index = ignored,
                                     .reduction = mean ? Reduction::kMean : Reduction::kSum});
      }
      EXPECT_EQ(loss.scalar_type(), stored);
      Tensors got = torch::autograd::grad({loss * 1024}, leaves);
      got.push_back(loss);
      const Tensors want =
          exact(leaves, target, mean ? at::Reduction::Mean : at::Reduction::Sum, ignored, 1024);
      // In 16 bits the logits and their gradients are rounded, as under plain autocast.
      const double error = epsilon(dtype) * (dtype == stored ? 16 : 1);
      for (std::size_t i = 0; i < got.size(); ++i) {
        EXPECT_TRUE(close(got[i], want[i], 0, error * want[i].abs().max().item<double>()))
            << c10::str(dtype, ", ", tokens, " tokens, result ", i);
      }
    }
  }
}

// Its gradient is summed in two halves, and then rounded into the memory of the first.
TEST_P(Loss, A16BitWeightGetsItsGradientFirstAndAgain) {
  for (const auto dtype : {torch::kBFloat16, torch::kFloat16}) {
    for (const std::int64_t words : {64, 65, 128, 131, 257}) {
      const Tensors leaves = {leaf({600, 24}, 1, dtype), leaf({words, 24}, 0.1, dtype)};
      const torch::Tensor target = torch::randint(words, {600}).to(device());
      const torch::Tensor want = exact(leaves, target, at::Reduction::Mean, -100, 64)[1];
      for (const double passes : {1, 2}) {
        (linear_cross_entropy(leaves[0], leaves[1], target) * 64).backward();
        EXPECT_TRUE(close(leaves[1].grad(), want * passes, epsilon(dtype),
                          epsilon(dtype) * want.abs().max().item<double>()))
            << c10::str(dtype, ", ", words, " words, pass ", passes);
      }
    }
  }
}

TEST_P(Loss, SmoothsLabelsAndGivesEachTokensLoss) {
  for (const auto dtype : kKernelTypes) {
    for (const auto& [reduction, torchs] : {std::pair{Reduction::kNone, at::Reduction::None},
                                            {Reduction::kMean, at::Reduction::Mean}}) {
      for (const double smoothing : {0.0, 0.2, 1.0}) {
        const Tensors in = {leaf({2, 400, 24}, 1), leaf({67, 24}, 0.1), leaf({67}, 0.3)};
        // On a GPU the host skips the ignored tokens of CPU targets, and the kernel those of its
        // own.
        const torch::Tensor target =
            torch::randint(67, {2, 400}).masked_fill(torch::rand({2, 400}) < 0.3, -100);
        const Layer ours = [&, how = reduction](const Tensors& x) {
          return Tensors{
              linear_cross_entropy(x[0], x[1], smoothing == 0.2 ? target : target.to(device()),
                                   {.bias = x[2], .reduction = how, .label_smoothing = smoothing})};
        };
        const Layer formula = [&, how = torchs](const Tensors& x) {
          return Tensors{torch::cross_entropy_loss(torch::linear(x[0], x[1], x[2]).mT(), target, {},
                                                   how, -100, smoothing)};
        };
        const Tensors got = outcome(under_autocast(dtype, ours), in);
        const Tensors want = outcome(formula, c10::fmap(in, in_fp64));
        const double error = epsilon(dtype) * (dtype == torch::kFloat32 ? 16 : 1);
        for (std::size_t i = 0; i < got.size(); ++i) {
          EXPECT_TRUE(close(got[i], want[i], 0, error * want[i].abs().max().item<double>()))
              << c10::str(dtype, ", smoothing ", smoothing, ", reduction ", torchs, ", result ", i);
        }
      }
    }
  }
}

TEST_P(Loss, NeverReadsAnIgnoredToken) {
  const torch::Tensor x = leaf({4, 8}, 1);
  const torch::Tensor w = leaf({5, 8}, 1);
  const torch::Tensor target = torch::tensor({1, -100, 4, -100});
  const Layer loss = [&](const Tensors& in) {
    return Tensors{linear_cross_entropy(in[0], in[1], target)};
  };
  const Tensors clean = outcome(loss, {x, w});
  x.detach()[1] = kNaN;  // any matmul of this row would spoil the weight's gradient
  EXPECT_TRUE(identical(outcome(loss, {x, w}), clean));
}

TEST_P(Loss, AnIgnoredTokensOwnGradientReachesNothing) {
  const Tensors leaves = {leaf({3, 8}, 1), leaf({5, 8}, 1)};
  const auto gradients_with = [&](double of_ignored) {
    const Autocast scope(device(), torch::kFloat16);
    const torch::Tensor losses = linear_cross_entropy(
        leaves[0], leaves[1], tensor({1, -100, 4}, torch::kInt64), {.reduction = Reduction::kNone});
    return torch::autograd::grad({losses}, leaves, {tensor({0.5, of_ignored, 2})});
  };
  for (const double value : {1e12, kInf, kNaN})
    EXPECT_TRUE(identical(gradients_with(value), gradients_with(0))) << value;
}

TEST_P(Loss, Sums8192TokensOnOneThreadAsOnMany) {
  const Tensors in = {leaf({8192, 8}, 1).abs(), leaf({5, 8}, 0.1), leaf({5}, 0.1)};
  const torch::Tensor target = torch::randint(2, {8192}).to(device());
  const Layer sum = [&](const Tensors& x) {
    return Tensors{
        linear_cross_entropy(x[0], x[1], target, {.bias = x[2], .reduction = Reduction::kSum})};
  };
  const Layer formula = [&](const Tensors& x) {
    return Tensors{torch::cross_entropy_loss(torch::linear(x[0], x[1], x[2]), target.cpu(), {},
                                             at::Reduction::Sum)};
  };
  const Tensors got = expect_same_on_any_thread_count(under_autocast(torch::kBFloat16, sum), in);
  const Tensors want = outcome(formula, c10::fmap(in, in_fp64));
  for (const std::size_t i : {0, 2, 3}) EXPECT_TRUE(close(got[i], want[i], 0x1p-8)) << i;
}

// Their logits' gradients are near 1e-7, and 1e-10 after the mean: nothing in unscaled fp16.
TEST_P(Loss, WordsThatAreNeverATargetKeepTheirGradientInFp16) {
  const Tensors leaves = {leaf({1200, 16}, 1).detach().abs().requires_grad_(),
                          leaf({200, 16}, 0.02), leaf({200}, 0)};
  leaves[2].detach().slice(0, 10).fill_(-14);
  const torch::Tensor target = torch::randint(10, {1200}).to(device());
  AMPOptimizer optimizer(get_optimizer("adam", leaves, 0.1), torch::kFloat16);
  const AMPCriterion criterion(linear_cross_entropy, torch::kFloat16);
  optimizer.backward(
      criterion(leaves[0], leaves[1], target, LinearCrossEntropyOptions{.bias = leaves[2]}));
  optimizer.unscale_();
  const Tensors want = exact(leaves, target, at::Reduction::Mean, -100, 1);
  ASSERT_LT(want[1].slice(0, 10).max().item<double>(), 2e-7);
  EXPECT_TRUE(close(leaves[1].grad().slice(0, 10), want[1].slice(0, 10), 2e-3));
  EXPECT_TRUE(close(leaves[2].grad().slice(0, 10), want[2].slice(0, 10), 2e-3));
}

TEST_P(Loss, ASecondBackwardAndFrozenInputsGiveTheSameGradients) {
  const torch::Tensor x = leaf({9, 8}, 1);
  const torch::Tensor w = leaf({5, 8}, 1);
  const torch::Tensor target = torch::randint(5, {9}).to(device());
  const torch::Tensor loss = linear_cross_entropy(x, w, target);
  const Tensors first = torch::autograd::grad({loss * 3}, {x, w}, {}, /*retain_graph=*/true);
  EXPECT_TRUE(identical(torch::autograd::grad({loss * 3}, {x, w}), first));
  EXPECT_TRUE(identical(
      torch::autograd::grad({linear_cross_entropy(x, w.detach(), target) * 3}, {x})[0], first[0]));
  EXPECT_TRUE(identical(
      torch::autograd::grad({linear_cross_entropy(x.detach(), w, target) * 3}, {w})[0], first[1]));
  const torch::NoGradGuard no_grad;
  EXPECT_TRUE(identical(linear_cross_entropy(x, w, target), loss));
}

TEST_P(Loss, NoTokensGiveNanAndZeroGradientsAsInLibTorch) {
  for (const std::int64_t tokens : {0, 3}) {
    const torch::Tensor w = leaf({5, 8}, 1);
    const torch::Tensor loss =
        linear_cross_entropy(leaf({tokens, 8}, 1), w, torch::full({tokens}, -100).to(device()));
    loss.backward();
    EXPECT_TRUE(loss.isnan().item<bool>());
    EXPECT_TRUE(identical(w.grad(), torch::zeros_like(w)));
  }
}

TEST_P(Loss, AnOverflowReachesTheGradients) {
  for (const double bad : {kInf, kNaN}) {
    const torch::Tensor w = leaf({21, 8}, 1);
    const torch::Tensor bias = torch::zeros(21, device());
    bias[20] = bad;
    linear_cross_entropy(leaf({2, 8}, 1), w, tensor({0, 1}, torch::kInt64), {.bias = bias})
        .backward();
    EXPECT_FALSE(w.grad().isfinite().all().item<bool>());
  }
}

TEST_P(Loss, RefusesBadArguments) {
  const torch::Tensor x = leaf({2, 8}, 1);
  const torch::Tensor w = leaf({5, 8}, 1);
  const torch::Tensor target = tensor({0, 4}, torch::kInt64);
  EXPECT_TRUE(throws([&] { linear_cross_entropy(x, w.t(), target); }, "weight [8, 5]"));
  EXPECT_TRUE(throws([&] { linear_cross_entropy(x, w, target[0]); }, "must be Long [2]"));
  EXPECT_TRUE(throws([&] { linear_cross_entropy(x, w, target, {.bias = x[0]}); }, "bias is [8]"));
  EXPECT_TRUE(throws([&] { linear_cross_entropy(x.to(torch::kFloat16), w, target); }, "one type"));
  EXPECT_TRUE(throws([&] { linear_cross_entropy(x, w, target, {.label_smoothing = 2}); },
                     "label_smoothing is 2"));
  EXPECT_TRUE(throws<std::logic_error>(
      [&] { linear_cross_entropy(x, w, target).backward({}, true, true); }, "twice"));
  if (device().is_cpu()) {
    EXPECT_TRUE(throws([&] { linear_cross_entropy(x, w, target + 1); }, "a target is 5"));
  }
}

}  // namespace
}  // namespace ampengine::test
