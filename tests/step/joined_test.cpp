#include "io/support.h"

namespace ampengine::test {
namespace {

using AnyOptimizer = std::shared_ptr<torch::optim::Optimizer>;

class Joined : public OnKernels {
 protected:
  static AnyOptimizer make(const std::string& name, const std::vector<torch::Tensor>& parameters) {
    if (name == "stock") return std::make_shared<torch::optim::AdamW>(parameters, 0.02);
    return get_optimizer(name, parameters, 0.01);
  }
  static void step(const auto& model, AMPOptimizer optimizer) {
    optimizer.zero_grad();
    optimizer.backward(model(torch::randn({5, 8}).to(device())).to(torch::kFloat32).sin().sum());
    optimizer.step();
  }

  const StepMayWait stock_optimizers_wait_;
};
AMPENGINE_TEST_ON_DEVICES(Joined);

TEST_P(Joined, IsItsMembersSteppedAfterOneClip) {
  for (const char* second : {"sgd", "lamb", "stock"}) {
    const auto run = [&](bool together) {
      torch::nn::Sequential net = small_mlp(device());
      const std::vector<torch::Tensor> all = net->parameters();
      const AnyOptimizer a = make("adam", {all[0]});
      const AnyOptimizer b = make(second, {all.begin() + 1, all.end()});
      AMPOptimizer joined(join_optimizers(a, *b), torch::kFloat32,
                          {.max_norm = 2, .scaler = {.enabled = together}});
      joined.set_schedule(
          custom_schedule(2, [](std::int64_t t) { return 1.0 / static_cast<double>(t + 1); }));
      for (int t = 0; t < 4; ++t) {
        if (together) {
          step([&](const torch::Tensor& x) { return net->forward(x); }, joined);
          continue;
        }
        net->zero_grad();
        net->forward(torch::randn({5, 8}).to(device())).sin().sum().backward();
        torch::nn::utils::clip_grad_norm_(all, 2);
        for (const AnyOptimizer& each : {a, b}) {
          auto& options = each->param_groups()[0].options();
          if (t == 1) options.set_lr(options.get_lr() / 2);
          each->step();
        }
      }
      return all;
    };
    const auto want = run(false);
    const auto got = run(true);
    for (std::size_t i = 0; i < want.size(); ++i)
      EXPECT_TRUE(close(got[i], want[i], 0, 1e-6)) << second;
  }
}

TEST_P(Joined, AnOverflowInOneSkipsAll) {
  for (const char* second : {"sgd", "stock"}) {
    const torch::Tensor x = parameter({1}, {1});
    const torch::Tensor y = parameter({1}, {kInf});
    AMPOptimizer optimizer(join_optimizers(make("adam", {x}), make(second, {y})), torch::kFloat16);
    EXPECT_TRUE(optimizer.step().skipped());
    EXPECT_TRUE(close(torch::cat({x, y}), {1, 1}, 0));
    EXPECT_EQ(optimizer.scaler().get_scale(), 32768);
  }
}

TEST(JoinedOnCpu, NoMemberStepsBeforeAnotherFails) {
  const torch::Tensor x = torch::ones({1}).requires_grad_();
  const torch::Tensor y = torch::ones({1}).requires_grad_();
  const AnyOptimizer first = get_optimizer("sgd", {x}, 1);
  x.mutable_grad() = torch::ones({1});
  y.mutable_grad() = torch::ones({1}).to_sparse();
  torch::optim::Adam adam({y});
  EXPECT_TRUE(throws([&] { join_optimizers(first, adam)->step(); }, "sparse gradient"));
  EXPECT_EQ(x.item<double>(), 1);
}

TEST_P(Joined, AGroupChangesThroughEitherSide) {
  const torch::Tensor x = parameter({0}, {1});
  const torch::Tensor y = parameter({0}, {1});
  const torch::Tensor z = parameter({0}, {1});
  const AnyOptimizer fused = make("sgd", {x});
  torch::optim::SGD stock({y}, 1);
  AMPOptimizer optimizer(join_optimizers(join_optimizers(fused), stock), torch::kFloat32);
  auto& own = dynamic_cast<torch::optim::SGDOptions&>(stock.param_groups()[0].options());
  optimizer.set_learning_rate(2);
  EXPECT_EQ(own.lr(), 2);
  own.lr(3);
  add_param_group(fused, {.params = {z}});
  optimizer.set_learning_rate(5, 1);
  optimizer.inner().param_groups()[0].options().set_lr(7);
  dynamic_cast<FusedSGD&>(*fused).configure(0, {.momentum = 0.5});
  optimizer.step();
  EXPECT_EQ(optimizer.state_dict().scalars.at("param_groups.0.momentum"), 0.5);
  EXPECT_TRUE(close(torch::cat({x, z, y}), {-7, -5, -3}));
  EXPECT_TRUE(throws([&] { optimizer.set_learning_rate(1, 3); }, "there is no group 3"));
  EXPECT_TRUE(throws([&] { optimizer.set_learning_rate(kNaN); }, "lr is nan"));
  EXPECT_TRUE(throws([&] { join_optimizers(fused, stock, fused); }, "in optimizer 2 is also in"));
  torch::optim::LBFGS lbfgs({parameter({0})});
  EXPECT_TRUE(throws([&] { join_optimizers(fused, lbfgs); }, "optimizer 1 is neither"));
}

TEST_P(Joined, ResumesExactlyWithMastersAndACustomSchedule) {
  for (const char* second : {"lion", "stock"}) {
    const auto wrap = [&] {
      const torch::nn::Sequential net = small_mlp(device());
      const std::vector<torch::Tensor> all = net->parameters();
      return convert_to_naive_amp(
          net, join_optimizers(make("adam", {all[0]}), make(second, {all.begin() + 1, all.end()})),
          {.dtype = torch::kBFloat16});
    };
    auto [model, optimizer] = wrap();
    auto [other, resumed] = wrap();
    optimizer.set_schedule(custom_schedule(3, [](std::int64_t t) { return t + 1; }));
    step(model, optimizer);
    std::stringstream file;
    save_checkpoint(file, 0, model, optimizer);
    for (int t = 0; t < 3; ++t) step(model, optimizer);
    load_checkpoint(file, other, resumed);
    EXPECT_EQ(resumed.learning_rate(), 0.02);
    for (int t = 0; t < 3; ++t) step(other, resumed);
    EXPECT_EQ(resumed.learning_rate(), 0.03);
    EXPECT_TRUE(identical(resumed.state_dict(), optimizer.state_dict()));
  }
}

TEST(CustomSchedule, HoldsItsLastValueAndRefusesBadFactors) {
  const Schedule schedule = custom_schedule(3, [](std::int64_t t) { return t * t; });
  EXPECT_EQ(c10::fmap(std::vector{0, 1, 2, 9}, [&](int t) { return schedule.factor(t); }),
            (std::vector<double>{0, 1, 4, 4}));
  EXPECT_TRUE(
      throws([] { custom_schedule(3, [](std::int64_t t) { return 1 - t; }); }, "step 2 is -1"));
  EXPECT_TRUE(throws([] { custom_schedule(INT64_MAX, nullptr); }, "total_steps is"));
  EXPECT_TRUE(throws([] { static_cast<void>(Schedule{.decay = Decay::kCustom}.factor(0)); },
                     "make it with custom_schedule"));
}

}  // namespace
}  // namespace ampengine::test
