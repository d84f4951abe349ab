// Adam with compact state: each step against fp64, and the hazards of 8 bits over many steps.
#include "runtime/devices.h"
#include "support/compact_reference.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

class Compact : public OnKernels {
 protected:
  static Tensor leaf(const Tensor& values) { return values.to(device()).clone().requires_grad_(); }

  /// Returns the gradient as the optimizer saw it, in fp64.
  static Tensor step(AMPOptimizer& optimizer, const Tensor& weight, const Tensor& grad) {
    weight.mutable_grad() = grad.to(device(), weight.scalar_type());
    optimizer.step();
    return weight.grad().to(torch::kCPU, torch::kFloat64).flatten();
  }

  /// How far compact state, and then full state, move zero weights. Both get the same gradients.
  static std::pair<Tensor, Tensor> moves(std::int64_t size, int steps,
                                         const OptimizerConfig& config,
                                         const std::function<Tensor(int)>& gradient) {
    const Tensor small = leaf(torch::zeros(size));
    const Tensor full = leaf(torch::zeros(size));
    AMPOptimizer optimizer = compact_adam(small, config);
    FusedAdam reference({full}, config);
    for (int t = 0; t < steps; ++t) {
      full.mutable_grad() = step(optimizer, small, gradient(t)).to(device(), torch::kFloat32);
      reference.step();
    }
    return {DecodedState(optimizer.state_dict(), small).w, full.detach().cpu()};
  }

  /// Takes steps from the state as it is stored, and checks each element of each.
  static void check_steps(const Tensor& weight, torch::Dtype dtype, bool adamw_mode,
                          bool wide_gradient) {
    constexpr double kLr = 0.01, kBeta1 = 0.8, kBeta2 = 0.95, kEps = 1e-3, kDecay = 0.1,
                     kMaxNorm = 0.5;
    AMPOptimizer optimizer = compact_adam(weight,
                                          {.lr = kLr,
                                           .betas = {kBeta1, kBeta2},
                                           .eps = kEps,
                                           .weight_decay = kDecay,
                                           .adamw_mode = adamw_mode},
                                          dtype, kMaxNorm);
    const auto draw = [&] {
      return torch::randn(weight.sizes()) * torch::randn(weight.sizes()).exp();
    };
    step(optimizer, weight, draw());
    for (int t = 2; t <= 4; ++t) {
      const DecodedState old(optimizer.state_dict(), weight);
      weight.mutable_grad() = draw().to(device(), wide_gradient ? torch::kFloat32 : dtype);
      optimizer.step();
      Tensor g = weight.grad().to(torch::kCPU, torch::kFloat64);
      g = g * std::min(1.0, kMaxNorm / (g.norm().item<double>() + 1e-6)) +
          (adamw_mode ? 0 : kDecay) * old.w;
      const Tensor m = kBeta1 * old.m + (1 - kBeta1) * g;
      const Tensor root = (kBeta2 * old.root.square() + (1 - kBeta2) * g.square()).sqrt();
      const Tensor u =
          m / (1 - std::pow(kBeta1, t)) / (root / std::sqrt(1 - std::pow(kBeta2, t)) + kEps);

      const DecodedState now(optimizer.state_dict(), weight);
      ASSERT_TRUE(close(now.w, old.w - kLr * (u + (adamw_mode ? kDecay : 0) * old.w),
                        dtype == torch::kBFloat16 ? 0x1p-15 + 0x1p-22 : 0x1p-22, 1e-7));
      ASSERT_TRUE(close(now.first_code, 254 * m / (m.abs() + now.first_scale), 0, 1.01));
      // The stored scale of the roots is itself rounded, by up to one step of bf16.
      ASSERT_TRUE(close(now.root_code, (255 * root / now.root_scale).clamp_min(1), 0x1p-7, 1.01));
      for (const auto& [codes, least] :
           {std::pair(now.first_code.abs(), 126), std::pair(now.root_code, 237)}) {
        const Tensor padded = torch::constant_pad_nd(codes, {0, (32 - codes.numel() % 32) % 32});
        ASSERT_GE(padded.view({-1, 32}).amax(1).min().item<double>(), least)
            << "a scale is too large";
      }
    }
  }
};
AMPENGINE_TEST_ON_ALL_KERNELS(Compact);

TEST_P(Compact, EachElementOfEachStepIsWithinOneCodeOfFp64) {
  int count = 0;
  for (const std::int64_t size :
       {1, 31, 32, 33, 127, 256, 289, 513, 1031, 8191, 8192, 8225, 70001}) {
    for (const auto dtype : {torch::kBFloat16, torch::kFloat16, torch::kFloat32}) {
      SCOPED_TRACE(c10::str(size, ' ', dtype));
      ++count;
      check_steps(leaf(torch::randn(size)), dtype, count % 2 == 0, count % 4 >= 2);
    }
  }
}

TEST_P(Compact, AWeightAtAnOddOffsetIsUpdatedAndItsNeighboursAreNot) {
  for (const auto dtype : {torch::kBFloat16, torch::kFloat32}) {
    const Tensor buffer = torch::randn(302).to(device(), dtype);
    const Tensor ends = buffer.slice(0, 0, 302, 301).clone();
    check_steps(buffer.slice(0, 1, 301).requires_grad_(), dtype, true, false);
    EXPECT_TRUE(identical(buffer.slice(0, 0, 302, 301), ends));
  }
}

TEST_P(Compact, RoundingDependsOnNeitherThreadsNorKernels) {
  const auto train = [](torch::Device where, int threads) {
    const int before = torch::get_num_threads();
    torch::set_num_threads(threads);
    torch::manual_seed(3);
    const Tensor weight = torch::randn(100'003).to(where).requires_grad_();
    AMPOptimizer optimizer = compact_adam(weight, {});
    for (int t = 0; t < 2; ++t) {
      weight.mutable_grad() = torch::randn(weight.sizes()).to(where, torch::kBFloat16);
      optimizer.step();
    }
    torch::set_num_threads(before);
    return optimizer.state_dict();
  };
  const StateDict state = train(device(), 1);
  EXPECT_TRUE(identical(train(device(), 3), state));
  detail::override_cpu_backend(std::nullopt);
  // All that may differ is a last bit of fp32, where one of them fuses a product and a sum.
  for (const auto& [name, codes] : train(torch::kCPU, 1).tensors)
    EXPECT_LT((codes != state.tensors.at(name).cpu()).to(torch::kFloat32).mean().item<double>(),
              0.01)
        << name;
}

TEST_P(Compact, GradientsOf1eMinus12MoveWeightsAsInFullState) {
  Tensor grad = (torch::rand(96) + 0.5) * 1e-12;
  for (const double eps : {1e-8, 1e-20}) {
    const auto [small, full] = moves(96, 50, {.eps = eps}, [&](int) { return grad; });
    EXPECT_TRUE(close(small, full, 0.03));
    EXPECT_LT(full.max().item<double>(), eps > 1e-12 ? -2e-6 : -0.049);
  }
}

TEST_P(Compact, AnOutlierSlowsItsGroupAtWorstAndLeavesTheNextAlone) {
  for (const double outlier : {30.0, 1e3, 1e6}) {
    SCOPED_TRACE(outlier);
    const Tensor grad = torch::ones({100, 64});
    grad.select(1, 0).fill_(outlier);
    const auto [small, full] = moves(grad.numel(), 200, {}, [&](int) { return grad.flatten(); });
    const Tensor shares = (small / full).view_as(grad);
    EXPECT_TRUE(close(shares.select(1, 0), torch::ones(100), 0.03));
    EXPECT_TRUE(close(shares.slice(1, 32), torch::ones({100, 32}), 0.03));
    // A root below one code counts as one, where the outlier's is about 247. The neighbours
    // have only a few codes, and so are right on average, but noisy.
    const Tensor neighbours = shares.slice(1, 1, 32);
    EXPECT_NEAR(neighbours.mean().item<double>(), std::min(1.0, 247 / outlier), 0.03);
    EXPECT_LT(neighbours.std().item<double>(), 0.2);
    EXPECT_TRUE(close(neighbours, torch::ones({100, 31}), 1)) << "backwards, or twice as far";
  }
}

TEST_P(Compact, ASpikeMovesNoNeighbourFasterThanItsOwnElement) {
  for (const double spike : {1e2, 1e4, 1e6}) {
    const Tensor weight = leaf(torch::zeros({16, 32}));
    AMPOptimizer optimizer =
        compact_adam(weight, {.lr = 1, .bias_correction = false}, torch::kFloat32);
    for (int t = 0; t < 60; ++t) step(optimizer, weight, torch::randn({16, 32}));
    Tensor own;
    for (int t = 0; t < 60; ++t) {
      const Tensor grad = torch::zeros({16, 32});
      if (t == 0) grad.select(1, 0).fill_(spike);
      const Tensor before = weight.detach().clone();
      step(optimizer, weight, grad);
      const Tensor move = (weight - before).abs();
      if (t == 0) own = move.select(1, 0);
      ASSERT_TRUE((move.slice(1, 1).amax(1) < own).all().item<bool>()) << spike << ' ' << t;
    }
    EXPECT_TRUE(close(own, torch::full(16, 0.1 / std::sqrt(0.001)), 0.05));
  }
}

TEST_P(Compact, RarelyUsedEmbeddingRowsMoveAsInFullState) {
  // Of every four rows the first is always used, the second rarely, and the others never. With
  // width 8 they share a group, in which the rare row has only the lowest codes.
  for (const std::int64_t width : {64, 8}) {
    SCOPED_TRACE(width);
    const Tensor rare = torch::rand({256 / width, width}) + 0.5;
    const Tensor rows = torch::zeros({256 / width, 4, width});
    const auto [small, full] = moves(rows.numel(), 900, {}, [&](int t) {
      rows.select(1, 0).normal_();
      rows.select(1, 1).copy_(rare * (t % 300 == 10 ? 1 : 0));
      return rows.flatten().clone();
    });
    const Tensor shares = (small / full).view_as(rows).select(1, 1);
    EXPECT_TRUE(close(shares, torch::ones_like(rare), width == 64 ? 0.05 : 0.4));
    EXPECT_NEAR(shares.mean().item<double>(), 1, 0.02);
    EXPECT_FALSE(small.view_as(rows).slice(1, 2).any().item<bool>());
  }
}

TEST_P(Compact, TheSecondMomentFollows5000StepsOfDecay) {
  const Tensor weight = leaf(torch::zeros(96));
  AMPOptimizer optimizer = compact_adam(weight, {});
  const Tensor grad = step(optimizer, weight, torch::rand(96) + 0.25);
  weight.grad().zero_();
  for (int t = 0; t < 5000; ++t) optimizer.step();
  const DecodedState state(optimizer.state_dict(), weight);
  EXPECT_TRUE(close(state.root, grad * std::sqrt(0.001 * std::pow(0.999, 5000)), 0.04));
  EXPECT_TRUE(close(state.m, torch::zeros(96), 0));
}

TEST_P(Compact, SmallRootsFollowTheirGradientsBesideALargeOne) {
  const Tensor weight = leaf(torch::zeros(2048));
  AMPOptimizer optimizer = compact_adam(weight, {});
  Tensor v = torch::zeros(2048, torch::kFloat64);
  for (int t = 0; t < 1500; ++t) {
    Tensor grad = torch::full({64, 32}, t < 100 ? 1.0 : 0.1);
    grad.select(1, 0).fill_(2);
    v = 0.999 * v + 0.001 * step(optimizer, weight, grad.flatten()).square();
  }
  const Tensor shares = DecodedState(optimizer.state_dict(), weight).root / v.sqrt();
  EXPECT_TRUE(close(shares, torch::ones(2048), 0.4));
  EXPECT_NEAR(shares.mean().item<double>(), 1, 0.02);
}

TEST_P(Compact, UpdatesFarBelowTheLastBitAddUp) {
  const Tensor weight = leaf(torch::ones(2048) * 1.5);
  AMPOptimizer optimizer = compact_adam(weight, {.lr = 0x1p-18});  // an eighth of the last bit
  for (int t = 0; t < 1024; ++t) step(optimizer, weight, torch::ones(2048));
  const Tensor shares = (1.5 - DecodedState(optimizer.state_dict(), weight).w) * 256;
  EXPECT_TRUE(close(shares, torch::ones(2048), 0.4));
  EXPECT_NEAR(shares.mean().item<double>(), 1, 0.02);
}

TEST_P(Compact, ASkippedStepChangesNothing) {
  const Tensor weight = leaf(torch::randn(70));
  AMPOptimizer optimizer = compact_adam(weight, {});
  step(optimizer, weight, torch::randn(70));
  const Tensor before = weight.detach().clone();
  StateDict state = optimizer.state_dict();
  ++state.scalars.at("grad_scaler.skipped_steps");
  ++state.scalars.at("grad_scaler.stuck_steps");
  weight.grad()[69] = kInf;
  EXPECT_TRUE(optimizer.step().skipped());
  EXPECT_TRUE(identical(weight, before));
  EXPECT_TRUE(identical(optimizer.state_dict(), state));
  EXPECT_EQ(steps_taken(optimizer.inner(), 0), 1);
}

TEST_P(Compact, AHugeGradientOrANaNLeavesTheOtherWeightsFinite) {
  for (const double value : {3e38, kNaN}) {
    const Tensor weight = leaf(torch::ones(40));
    FusedAdam adam({weight}, {.compact_state = true});
    weight.mutable_grad() = torch::ones_like(weight);
    weight.grad().slice(0, 3, 40, 32).fill_(value);
    for (int t = 0; t < 3; ++t) adam.step();
    EXPECT_EQ(weight.isnan().sum().item<int>(), std::isnan(value) ? 2 : 0);
    EXPECT_TRUE(close(weight.nan_to_num(1), torch::ones(40), 0.02));
  }
}

TEST_P(Compact, WeightsThatTheUserWritesStand) {
  const Tensor weight = leaf(torch::randn(200));
  AMPOptimizer optimizer = compact_adam(weight, {.lr = 0});
  step(optimizer, weight, torch::ones(200));
  for (const double value : {0.0, -0.0, -kInf, 1.0, -3.25}) {
    StateDict state = optimizer.state_dict();
    state.tensors.at("remainder.0").copy_(torch::linspace(-128, 127, 200));
    optimizer.load_state_dict(state);
    weight.detach().fill_(value);
    optimizer.step();
    EXPECT_TRUE(identical(weight, torch::full_like(weight, value))) << value;
  }
}

TEST_P(Compact, ConversionKeeps24BitsAndCanBeSwitchedInMidRun) {
  const Tensor start = torch::randn(300);
  const Tensor weight = leaf(start);
  AMPOptimizer optimizer = compact_adam(weight, {.lr = 0});
  EXPECT_EQ(optimizer.state_dict().tensors.at("remainder.0").dtype(), torch::kInt8);
  const Tensor grad = step(optimizer, weight, torch::rand(300) + 1);
  EXPECT_TRUE(close(DecodedState(optimizer.state_dict(), weight).w, start, 0x1p-15));

  auto& adam = dynamic_cast<FusedAdam&>(optimizer.inner());
  adam.configure(0, {.compact_state = false});
  optimizer.step();
  EXPECT_TRUE(close(optimizer.state_dict().tensors.at("master.0"), start, 0x1p-15));
  EXPECT_TRUE(close(moment(adam, 0), 0.19 * grad, 0.02));
  adam.configure(0, {.compact_state = true});
  optimizer.step();
  const DecodedState state(optimizer.state_dict(), weight);
  EXPECT_TRUE(close(state.w, start, 0x1p-15));
  EXPECT_TRUE(close(state.m, 0.271 * grad, 0.04));
  EXPECT_TRUE(close(state.root, std::sqrt(1 - std::pow(0.999, 3)) * grad, 0.03));
}

TEST_P(Compact, GroupsChooseForThemselvesAndFp64StaysFull) {
  const auto one = [](torch::Dtype dtype) { return parameter({1, 2}, {1, 1}, dtype); };
  const std::vector weights = {one(torch::kFloat32), one(torch::kFloat64), one(torch::kFloat32)};
  const auto adam = get_optimizer("adam",
                                  {{.params = {weights[0], weights[1]}},
                                   {.params = {weights[2]}, .config = {.compact_state = false}}},
                                  0.5, {.compact_state = true});
  adam->step();
  for (const Tensor& weight : weights) EXPECT_TRUE(close(weight, {0.5, 1.5}));
  EXPECT_EQ(moment(*adam, 0, "root_codes").dtype(), torch::kUInt8);
  EXPECT_EQ(moment(*adam, 1).dtype(), torch::kFloat64);
  EXPECT_EQ(moment(*adam, 2).dtype(), torch::kFloat32);
}

TEST_P(Compact, WeightsWrittenBetweenTheTwoConstructorsKeepTheirDigits) {
  const torch::nn::ParameterList net;
  net.ptr()->append(leaf(torch::randn(50)));
  const Tensor weight = net->parameters()[0];
  NaiveAMPOptimizer optimizer(get_optimizer("adam", {weight}, 0, {.compact_state = true}),
                              {.dtype = torch::kBFloat16});
  const Tensor loaded = torch::randn(50);
  weight.detach().copy_(loaded);
  const NaiveAMPModel model(net, {.dtype = torch::kBFloat16});
  step(optimizer, weight, torch::ones(50));
  EXPECT_TRUE(close(DecodedState(optimizer.state_dict(), weight).w, loaded, 0x1p-15));
}

TEST(CompactOptions, AreRefusedWhereTheyWouldDoNothing) {
  const std::vector weights = {torch::ones(2).requires_grad_()};
  EXPECT_TRUE(
      throws([&] { get_optimizer("lamb", weights, 1, {.compact_state = true}); }, "not of LAMB"));
  torch::optim::SGD sgd(weights, 1);
  EXPECT_TRUE(throws(
      [&] {
        add_param_group(sgd, {.params = {torch::ones(1)}, .config = {.compact_state = true}});
      },
      "need a fused optimizer"));
}

}  // namespace
}  // namespace ampengine::test
