// `.grad` is the true gradient as soon as `backward` returns. Unless a test says otherwise, weights
// start at 0, and the optimizer is SGD at rate 1: LibTorch's, and then the fused one.
#include <thread>

#include "support/fixtures.h"

namespace ampengine::test {
namespace {

using std::logic_error;
using torch::Tensor;
using torch::nn::utils::clip_grad_norm_;

class TrueGradients : public OnKernels {
 protected:
  void for_both(const std::function<void()>& test) {
    for (const bool fused : {false, true}) {
      SCOPED_TRACE(fused ? "fused" : "stock");
      fused_ = fused;
      test();
    }
  }
  [[nodiscard]] AMPOptimizer wrap(const std::vector<Tensor>& weights,
                                  torch::Dtype dtype = torch::kFloat16,
                                  const AMPOptions& options = {}) const {
    return AMPOptimizer(
        fused_ ? get_optimizer("sgd", weights, 1) : std::make_shared<torch::optim::SGD>(weights, 1),
        dtype, options);
  }
  /// Its gradient passes through fp16, and so overflows from 65,520 on, scale included.
  static Tensor through_fp16(const Tensor& weight, double slope) {
    return weight.to(torch::kFloat16).sum(torch::kFloat32) * slope;
  }

 private:
  bool fused_ = false;
  const StepMayWait stock_optimizers_wait_;
};
AMPENGINE_TEST_ON_DEVICES(TrueGradients);

TEST_P(TrueGradients, AClipByHandNeedsNoOtherCall) {
  for_both([&] {
    for (const bool ours : {false, true}) {
      for (const double size : {1.0, 10.0}) {
        const Tensor weight = parameter({0, 0});
        AMPOptimizer optimizer = wrap({weight});
        optimizer.backward((weight * tensor({0.3, 0.4})).sum() * size);
        ours ? clip_grad_norm_fp32({weight}, 1) : clip_grad_norm_(weight, 1);
        optimizer.step();
        EXPECT_TRUE(size == 1 ? close(weight, {-0.3, -0.4}) : close(weight, {-0.6, -0.8}));
      }
    }
    EXPECT_TRUE(warnings_.empty());
  });
}

TEST_P(TrueGradients, ALoggerAndAHookSeeThem) {
  for_both([&] {
    const Tensor weight = parameter({0, 0});
    AMPOptimizer optimizer = wrap({weight}, torch::kFloat16, {.accumulation_steps = 2});
    weight.register_hook([](const Tensor& grad) { return grad.clamp(-1, 1); });
    for (int batch = 0; batch < 2; ++batch) {
      optimizer.zero_grad();
      optimizer.backward((weight * tensor({0.5, 3})).sum());
      optimizer.step();
      EXPECT_TRUE(close(weight.grad(), {0.5, 1}));
    }
    EXPECT_TRUE(close(weight, {-0.5, -1}));
  });
}

TEST_P(TrueGradients, ALeafOfAnotherOptimizerGetsItsOwnGradient) {
  for_both([&] {
    for (const auto type : {torch::kFloat32, torch::kFloat64, torch::kBFloat16}) {
      const Tensor weight = parameter({0});
      const Tensor other = parameter({0}, {}, type);
      torch::optim::SGD plain({other}, 1);
      AMPOptimizer optimizer = wrap({weight}, torch::kFloat16, {.accumulation_steps = 2});
      for (const double tokens : {5.0, 3.0}) {  // neither the weight nor the window concerns it
        optimizer.backward(weight.sum() + other.sum(torch::kFloat32), tokens);
        optimizer.step();
      }
      EXPECT_EQ(other.grad().dtype(), type);
      plain.step();
      EXPECT_TRUE(close(other, {-2}));
    }
  });
}

TEST_P(TrueGradients, OneLossServesTwoWrappersWithDifferentScales) {
  for_both([&] {
    const Tensor a = parameter({0});
    const Tensor b = parameter({0});
    AMPOptimizer first = wrap({a}, torch::kFloat16, {.scaler = {.init_scale = 1024}});
    AMPOptimizer second = wrap({b}, torch::kFloat16, {.scaler = {.init_scale = 8192}});
    first.backward((a + b).sum());
    first.step();
    second.step();
    EXPECT_TRUE(close(torch::cat({a, b}), {-1, -1}));
  });
}

TEST_P(TrueGradients, TheInnerOptimizersOwnStepIsRight) {
  for_both([&] {
    const Tensor weight = parameter({0});
    AMPOptimizer optimizer = wrap({weight});
    optimizer.backward(weight.sum());
    optimizer.inner().step();
    EXPECT_TRUE(close(weight, {-1}));
  });
}

TEST_P(TrueGradients, APlainBackwardIsRefusedScaledByHandOrNot) {
  for_both([&] {
    const Tensor weight = parameter({0});
    AMPOptimizer optimizer = wrap({weight});
    for (const double factor : {1.0, optimizer.scaler().get_scale()}) {
      (weight.sum() * factor).backward();
      EXPECT_TRUE(throws<logic_error>([&] { optimizer.step(); }, "plain loss.backward()"));
      optimizer.zero_grad();
    }
    optimizer.scaler().scale(weight.sum()).backward();
    EXPECT_TRUE(close(weight.grad(), {1}));
    const Tensor input = parameter({2});
    (weight * input)
        .sum()
        .backward({}, false, false, std::vector{input});  // leaves the weight alone
    optimizer.step();
    EXPECT_TRUE(close(weight, {-1}));
    EXPECT_TRUE(throws<logic_error>(
        [&] { optimizer.backward(optimizer.scaler().scale(weight.sum())); }, "scaled twice"));
  });
}

TEST_P(TrueGradients, AWindowHoldsItsMeanSoFar) {
  for_both([&] {
    for (const auto dtype : {torch::kBFloat16, torch::kFloat16}) {
      const Tensor weight = parameter({0});
      AMPOptimizer optimizer = wrap({weight}, dtype, {.accumulation_steps = 4});
      const auto batch = [&](double slope, double mean) {
        optimizer.zero_grad();
        optimizer.backward(weight.sum() * slope);
        EXPECT_TRUE(close(weight.grad(), {mean}));
        clip_grad_norm_(weight, 1);
        optimizer.step();
      };
      for (int i = 0; i < 4; ++i) batch(0.5, 0.5);
      EXPECT_TRUE(close(weight, {-0.5}));
      batch(0.25, 0.25);
      batch(0.75, 0.5);
      weight.grad().clamp_(-0.125, 0.125);
      optimizer.flush();
      EXPECT_TRUE(close(weight, {-0.625}));

      AMPOptimizer weighted = wrap({weight}, dtype);
      weighted.zero_grad();
      weighted.backward(weight.sum() * 4, 5.0);
      EXPECT_TRUE(close(weight.grad(), {4}));
      clip_grad_norm_(weight, 1);
      weighted.step();
      EXPECT_TRUE(close(weight, {-1.625}));
    }
  });
}

TEST_P(TrueGradients, AGeneratorsPassThroughAnAccumulatingCriticIsDropped) {
  for_both([&] {
    for (const auto dtype : {torch::kBFloat16, torch::kFloat16}) {
      for (const bool plain : {false, true}) {
        const Tensor critic = parameter({0});
        const Tensor generator = parameter({0});
        const AMPOptions options{.accumulation_steps = 2};
        AMPOptimizer of_critic = wrap({critic}, dtype, options);
        AMPOptimizer of_generator = wrap({generator}, plain ? torch::kFloat32 : dtype, options);
        for (const double slope : {1.0, 3.0, 8.0}) {
          of_critic.zero_grad();
          of_critic.backward(critic.sum() * slope);
          of_critic.step();
          of_generator.zero_grad();
          const Tensor loss = (generator + 100 * critic).sum();
          plain ? loss.backward() : of_generator.backward(loss);
          of_generator.step();
        }
        if (plain) {  // it might as well be a last batch
          EXPECT_TRUE(throws<std::logic_error>([&] { of_critic.flush(); }, "zero_grad()"));
          of_critic.zero_grad();
        }
        of_critic.load_state_dict(of_critic.state_dict());
        of_critic.flush();
        of_generator.flush();
        EXPECT_TRUE(close(torch::cat({critic, generator}), {-10, -2}));
      }
    }
  });
}

TEST_P(TrueGradients, NoHookOrClipHidesAnOverflow) {
  for_both([&] {
    for (const bool by_hook : {false, true}) {
      const Tensor weight = parameter({0});
      const Tensor of_second = parameter({0});
      const Tensor stranger = parameter({0}, {2});
      AMPOptimizer optimizer = wrap({weight});
      AMPOptimizer second = wrap({of_second}, torch::kBFloat16);
      if (by_hook) weight.register_hook([](const Tensor& grad) { return grad.clamp(-1, 1); });
      const auto step = [&] {
        optimizer.zero_grad();
        second.zero_grad();
        optimizer.backward(through_fp16(weight, 1) + of_second.sum() + stranger.sum());
        torch::nn::utils::clip_grad_value_({weight}, 1);
        const bool skipped = optimizer.step().skipped();
        EXPECT_EQ(second.step().skipped(), skipped);
        return skipped;
      };
      EXPECT_TRUE(step());
      EXPECT_TRUE(close(stranger.grad(), {2}));
      EXPECT_EQ(optimizer.scaler().get_scale(), 32768);
      EXPECT_FALSE(step());
      EXPECT_TRUE(close(torch::cat({weight, of_second, stranger.grad()}), {-1, -1, 3}));
    }
  });
}

TEST_P(TrueGradients, AnOverflowIsBlamedOnItsParameterAndEndsWithItsBatch) {
  for_both([&] {
    const Tensor fine = parameter({0});
    const Tensor loud = parameter({0, 0});
    AMPOptimizer optimizer = wrap({fine, loud});
    optimizer.backward(fine.sum() + through_fp16(loud, 1));
    clip_grad_norm_(std::vector{fine, loud}, 1);  // which spreads it to all gradients
    EXPECT_TRUE(optimizer.step().skipped());
    EXPECT_EQ(optimizer.last_overflow(), std::vector<std::string>{"parameter 1 [2]"});

    optimizer.zero_grad();
    optimizer.backward(through_fp16(loud, 4));
    optimizer.zero_grad();
    optimizer.backward(fine.sum());
    EXPECT_TRUE(optimizer.step().stepped());
    EXPECT_EQ(optimizer.skipped_steps(), 1);
  });
}

TEST_P(TrueGradients, AHiddenOverflowIsSavedWithItsWindow) {
  const Tensor weight = parameter({0});
  AMPOptimizer first = wrap({weight}, torch::kFloat16, {.accumulation_steps = 2});
  first.backward(through_fp16(weight, 1));
  weight.grad().nan_to_num_(1, 1, 1);
  first.step();
  const StateDict state = first.state_dict();
  AMPOptimizer resumed = wrap({weight}, torch::kFloat16, {.accumulation_steps = 2});
  resumed.load_state_dict(state);
  resumed.backward(weight.sum());
  EXPECT_TRUE(resumed.step().skipped());
}

// The kernels of the CPU write into `.grad` themselves, and must do all that autograd's way does.
TEST_P(TrueGradients, EveryLayerGivesTheMeanOfItsUnscaledGradients) {
  for (const auto weights : {torch::kFloat32, torch::kFloat16}) {
    const auto gradients_of = [&](const std::vector<int>& batches, bool by_autograd) {
      torch::manual_seed(1);
      const Tensor table = torch::randn({70, 48}).to(device(), weights).requires_grad_();
      const Tensor matrix = (torch::randn({48, 48}) / 8).to(device(), weights).requires_grad_();
      const Tensor bias = torch::zeros({48}).to(device(), weights).requires_grad_();
      const Tensor tokens = torch::randint(70, {3, 33}).to(device());
      for (const Tensor& each : {table, matrix}) {
        if (by_autograd) each.register_hook([](const Tensor& /*grad*/) {});
      }
      AMPOptimizer optimizer = wrap({table, matrix, bias}, torch::kFloat16,
                                    {.accumulation_steps = 4, .scaler = {.init_scale = 512}});
      for (const int batch : batches) {
        const Autocast scope(device(), torch::kFloat16);
        const Tensor x = torch::linear(torch::embedding(table, tokens[batch]), matrix, bias);
        optimizer.backward(linear_cross_entropy(x.tanh(), table, tokens[batch]), batch + 1.0);
        optimizer.step();
      }
      EXPECT_EQ(matrix.grad().dtype(), torch::kFloat32);
      return in_fp64(torch::cat({table.grad().flatten(), matrix.grad().flatten(), bias.grad()}));
    };
    for (const bool by_autograd : {false, true}) {
      const Tensor mean = (gradients_of({0}, by_autograd) + 2 * gradients_of({1}, by_autograd) +
                           3 * gradients_of({2}, by_autograd)) /
                          6;
      const auto largest = mean.abs().max().item<double>();
      EXPECT_TRUE(close(gradients_of({0, 1, 2}, by_autograd), mean, 0, 1e-6 * largest));
      EXPECT_TRUE(
          close(gradients_of({0, 1, 2}, !by_autograd), mean, 0, epsilon(weights) * largest + 1e-6));
    }
  }
}

/// A hand-written reentrant checkpoint, or with `captures`, an adjoint method.
struct Reentrant : torch::autograd::Function<Reentrant> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x,
                        const Tensor& passed, const Tensor* weight, bool captures) {
    context->saved_data["x"] = x;
    context->saved_data["weight"] = *weight;
    context->saved_data["captures"] = captures;
    return x * passed;
  }
  static std::vector<Tensor> backward(torch::autograd::AutogradContext* context,
                                      const std::vector<Tensor>& grads) {
    const torch::AutoGradMode enable_grad(true);
    const Tensor x = context->saved_data["x"].toTensor().detach().requires_grad_();
    const Tensor weight = context->saved_data["weight"].toTensor();
    if (context->saved_data["captures"].toBool()) {
      const std::vector<Tensor> both = torch::autograd::grad({x * weight}, {x, weight}, grads);
      return {both[0], both[1], {}, {}};
    }
    (x * weight).backward(grads[0]);
    return {x.grad(), {}, {}, {}};
  }
};

TEST_P(TrueGradients, APassInsideAPassIsUnscaledOnce) {
  for (const bool captures : {false, true}) {
    const Tensor outer = parameter({2});
    const Tensor inner = parameter({3});
    AMPOptimizer optimizer = wrap({outer, inner}, torch::kFloat16, {.accumulation_steps = 2});
    for (const double slope : {1.0, 3.0}) {
      optimizer.backward(
          Reentrant::apply(outer * 1, captures ? inner : inner.detach(), &inner, captures).sum() *
          slope);
      optimizer.step();
    }
    EXPECT_TRUE(close(torch::cat({outer, inner}), {2 - 6, 3 - 4}));
  }
}

TEST_P(TrueGradients, APassInsideAPassIsUnscaledForAnotherWrapperToo) {
  const Tensor outer = parameter({2});
  const Tensor inner = parameter({3});
  AMPOptimizer optimizer = wrap({outer});
  const AMPOptimizer other = wrap({inner}, torch::kBFloat16);
  optimizer.backward(Reentrant::apply(outer * 1, inner.detach(), &inner, false).sum());
  EXPECT_TRUE(close(torch::cat({outer.grad(), inner.grad()}), {3, 2}));
}

TEST_P(TrueGradients, WhatWouldLeaveAWrongGradientIsRefused) {
  const Tensor weight = parameter({0});
  AMPOptimizer optimizer = wrap({weight});
  const Tensor loss = weight.sum();
  loss.register_hook(
      [&](const Tensor& /*grad*/) { weight.register_hook([](const Tensor& /*grad*/) {}); });
  EXPECT_TRUE(throws<logic_error>([&] { optimizer.backward(loss); }, "during the pass"));
  EXPECT_FALSE(weight.grad().defined());

  AMPOptimizer in_bf16 = wrap({weight}, torch::kBFloat16, {.accumulation_steps = 2});
  GradScaler().scale(weight.sum()).backward();
  EXPECT_TRUE(throws<logic_error>([&] { in_bf16.step(); }, "loss scale"));
  const auto batch = [&] {
    weight.sum().backward();
    in_bf16.step();
  };
  in_bf16.zero_grad();
  batch();
  batch();
  EXPECT_TRUE(throws<logic_error>(batch, "last update are still there"));
  in_bf16.zero_grad();
  batch();
  in_bf16.inner().zero_grad();
  EXPECT_TRUE(throws<logic_error>(batch, "cleared in the middle"));
  EXPECT_TRUE(close(weight, {-1}));
}

TEST_P(TrueGradients, SparseComplexAndSharedGradientsAreUnscaledToo) {
  const Tensor table = torch::zeros({3, 1}, device()).requires_grad_();
  const Tensor a = parameter({0, 0});
  const Tensor b = parameter({0, 0});
  const Tensor complex = torch::zeros({1}, device()).to(torch::kComplexFloat).requires_grad_();
  AMPOptimizer optimizer = wrap({table, a, b}, torch::kFloat16, {.accumulation_steps = 2});
  for (const double slope : {1.0, 3.0}) {
    const Tensor rows = torch::embedding(table, tensor({2, 0, 2}, torch::kInt64), -1, false, true);
    optimizer.backward((rows.sum() + ((a.view(2) + b.view(2)) * tensor({1, 2})).sum() +
                        torch::imag(complex).sum()) *
                       slope);
    optimizer.step();
  }
  EXPECT_TRUE(close(torch::cat({table.flatten(), a, b}), {-2, 0, -4, -2, -4, -2, -4}));
  EXPECT_TRUE(close(torch::view_as_real(complex.grad()), {0, 4}));
}

TEST_P(TrueGradients, AnActivationsThousandUsesAddUpInAnyBackward) {
  for (const std::string way : {"plain", "scaler", "wrapped"}) {
    const Tensor weight = parameter({1}).detach().view({1, 1}).requires_grad_();
    std::optional<AMPOptimizer> optimizer;
    if (way == "wrapped") optimizer = wrap({weight}, torch::kBFloat16);
    if (way == "plain" && device().is_cuda()) continue;  // only the CPU's scopes are recorded
    const Tensor activation = [&] {
      const Autocast scope(device(), torch::kBFloat16);
      return torch::linear(torch::ones({1, 1}, device()), weight);
    }();
    Tensor loss = tensor({0}).sum();
    for (int use = 0; use < 1000; ++use) loss = loss + activation.sum(torch::kFloat32);
    (way == "scaler" ? GradScaler({.init_scale = 1}).scale(loss) : loss).backward();
    EXPECT_TRUE(close(weight.grad(), {1000})) << way;
  }
}

TEST_P(TrueGradients, PassesOnSeveralThreadsAddUpToOneBatch) {
  const Tensor weight = parameter({0});
  AMPOptimizer optimizer = wrap({weight}, torch::kBFloat16, {.accumulation_steps = 2});
  for (int batch = 0; batch < 2; ++batch) {
    optimizer.zero_grad();
    const auto passes = [&] {
      for (int i = 0; i < 50; ++i) weight.sum().backward();
    };
    std::thread other(passes);
    passes();
    other.join();
    optimizer.step();
  }
  EXPECT_TRUE(close(weight, {-100}));
}

}  // namespace
}  // namespace ampengine::test
