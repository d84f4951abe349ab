#include <set>
#include <sstream>
#include <thread>

#include "runtime/devices.h"
#include "support/fixtures.h"

namespace ampengine::test {
namespace {

class Factory : public OnKernels {
 protected:
  static OptimizerConfig defaults_of(const char* name) {
    return dynamic_cast<detail::FusedOptimizer&>(*get_optimizer(name, {parameter({0})}, 0.5))
        .config();
  }
};
AMPENGINE_TEST_ON(Factory, "cpu");

TEST_P(Factory, KnowsEachNameAndItsDefaults) {
  EXPECT_EQ(defaults_of("Adam").weight_decay, 0);
  EXPECT_EQ(defaults_of("adam").eps, 1e-8);
  EXPECT_EQ(defaults_of("adam").lr, 0.5);
  EXPECT_EQ(defaults_of("adam").betas, std::tuple(0.9, 0.999));
  EXPECT_EQ(defaults_of("ADAMW").weight_decay, 0.01);
  EXPECT_EQ(defaults_of("lamb").eps, 1e-6);
  EXPECT_EQ(defaults_of("lamb").weight_decay, 0.01);
  EXPECT_EQ(defaults_of("lamb").max_grad_norm, 1);
  EXPECT_TRUE(throws(
      [] { defaults_of("adma"); },
      "\"adma\"; choose adagrad, adam, adamw, lamb, lion, muon, rmsprop, sgd or sparse_adam"));
}

TEST_P(Factory, RefusesBadOptionsAndParameters) {
  const torch::Tensor w = parameter({0});
  EXPECT_TRUE(throws([&] { get_optimizer("adam", {w}, -1); }, "lr is -1"));
  EXPECT_TRUE(throws([&] { get_optimizer("adam", {w}, 1, {.lr = 2}); }, "give it once"));
  EXPECT_TRUE(throws([&] { FusedAdam({w}, {.betas = {{0.9, 1}}}); }, "betas is 1"));
  EXPECT_TRUE(throws([&] { FusedAdam({w}, {.eps = kNaN}); }, "eps is nan"));
  EXPECT_TRUE(throws([&] { FusedAdam({w}, {.max_grad_norm = 1}); }, "LAMB's options"));
  EXPECT_TRUE(throws([&] { FusedLAMB({w}, {.max_grad_norm = 0}); }, "max_grad_norm is 0"));
  EXPECT_TRUE(throws([&] { FusedLAMB({ParamGroup{{w}, {.max_grad_norm = 2}}}, {}); }, "together"));
  EXPECT_TRUE(throws([&] { FusedAdam({w * 2}, {}); }, "leaf"));
  EXPECT_TRUE(throws([&] { FusedAdam({torch::zeros(1, torch::kInt64)}, {}); }, "type Long"));
  EXPECT_TRUE(throws([&] { FusedAdam(std::vector<torch::Tensor>(), {}); }, "empty"));
  EXPECT_TRUE(throws([&] { FusedAdam({ParamGroup{{w}}, ParamGroup{{w}}}, {}); }, "earlier group"));
}

TEST_P(Factory, ARefusedStepChangesNothing) {
  const torch::Tensor good = parameter({1}, {1});
  const torch::Tensor bad = parameter({1, 2});
  FusedAdam adam({good, bad});
  bad.mutable_grad() = tensor({0, 1}).to_sparse();
  EXPECT_TRUE(throws([&] { adam.step(); }, "parameter 1's gradient is sparse"));
  bad.mutable_grad() = tensor({1});
  EXPECT_TRUE(throws([&] { adam.step(); }, "must match"));
  bad.mutable_grad() = tensor({1});
  bad.set_data(good.detach());
  EXPECT_TRUE(throws([&] { adam.step(); }, "shares memory"));
  EXPECT_EQ(good.item<double>(), 1);
}

TEST_P(Factory, AnAddedGroupKeepsADecayOfZero) {
  const torch::Tensor first = parameter({1});
  const std::vector<std::shared_ptr<torch::optim::Optimizer>> optimizers = {
      get_optimizer("adamw", {first}, 0.1, {.weight_decay = 0.5}),
      std::make_shared<torch::optim::AdamW>(std::vector{first},
                                            torch::optim::AdamWOptions(0.1).weight_decay(0.5)),
      std::make_shared<torch::optim::Adam>(std::vector{first},
                                           torch::optim::AdamOptions(0.1).weight_decay(0.5)),
      std::make_shared<torch::optim::Adagrad>(std::vector{first},
                                              torch::optim::AdagradOptions(0.1).weight_decay(0.5)),
      std::make_shared<torch::optim::SGD>(std::vector{first},
                                          torch::optim::SGDOptions(0.1).weight_decay(0.5))};
  for (const auto& optimizer : optimizers) {
    const torch::Tensor kept = parameter({1}, {0});
    const torch::Tensor decayed = parameter({1}, {0});
    add_param_group(optimizer, {.params = {kept}, .config = {.weight_decay = 0.0}});
    add_param_group(*optimizer, {.params = {decayed}});
    optimizer->step();
    EXPECT_EQ(kept.item<double>(), 1);
    EXPECT_LT(decayed.item<double>(), 0.96);
  }
  EXPECT_TRUE(
      throws([&] { add_param_group(optimizers.back(), {{parameter({1})}, {.eps = 1}}); }, "eps"));
  EXPECT_EQ(optimizers.back()->param_groups().size(), 3);
}

TEST_P(Factory, OptionsCanBeChangedLater) {
  const torch::Tensor weight = parameter({0}, {1});
  FusedAdam adam({weight}, {.lr = 0.1});
  torch::optim::StepLR halve(adam, 1, 0.5);
  halve.step();
  halve.step();
  const double lr = adam.param_groups()[0].options().get_lr();
  ASSERT_LT(lr, 0.1);
  adam.configure(0, {.eps = 1});
  EXPECT_EQ(adam.step([] { return tensor({7}); }).item<double>(), 7);
  EXPECT_TRUE(close(weight, {-lr / 2}));
}

TEST_P(Factory, TorchSaveAndLoadCarryStateAndOptions) {
  const torch::Tensor a = parameter({1, 2}, {3, 4});
  FusedLAMB saved({a}, {.lr = 0.01});
  saved.step();
  std::stringstream stream;
  torch::save(saved, stream);
  const torch::Tensor b = a.detach().clone();
  b.mutable_grad() = a.mutable_grad() = tensor({-1, 0.5});
  FusedLAMB loaded({b}, {.lr = 0.5});
  torch::load(loaded, stream);
  saved.step();
  loaded.step();
  EXPECT_TRUE(identical(b, a));
}

TEST_P(Factory, LambCanGoOnWithAdamsState) {
  const torch::Tensor weight = parameter({3, 4}, {1, 0});
  FusedAdam adam({weight}, {.lr = 0});
  adam.step();
  FusedLAMB lamb({weight}, {.lr = 0.1, .weight_decay = 0.0, .use_nvlamb = true});
  lamb.state() = std::move(adam.state());
  lamb.step();
  EXPECT_TRUE(close(weight, {2.5, 4}));  // Adam's passes would give 2.9
  EXPECT_EQ(steps_taken(lamb, 0), 2);
}

TEST_P(Factory, KernelsGetEveryThread) {
  const int before = torch::get_num_threads();
  torch::set_num_threads(3);
  struct Seen {
    mutable std::mutex mutex;
    mutable std::set<std::thread::id> threads;
  } seen;
  const kernels::cpu::Threads threads = detail::libtorch_threads();
  threads.run(
      threads.count(),
      [](const void* context, int /*copy*/) {
        const auto& all = *static_cast<const Seen*>(context);
        const std::scoped_lock lock(all.mutex);
        all.threads.insert(std::this_thread::get_id());
      },
      &seen);
  torch::set_num_threads(before);
  EXPECT_EQ(seen.threads.size(), 3);
}

// In a process of its own, as the warning comes once in each.
TEST(AtenTwinDeathTest, WarnsOnce) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto count_warnings = [] {
    int warnings = 0;
    set_logger([&](LogLevel, const std::string& text) {
      warnings += text.starts_with("no fused kernels") ? 1 : 100;
    });
    detail::override_cpu_backend(nullptr);
    for (int i = 0; i < 3; ++i) {
      const torch::Tensor weight = torch::zeros(1);
      weight.mutable_grad() = torch::ones(1);
      FusedAdam({weight}).step();
    }
    std::_Exit(warnings);
  };
  EXPECT_EXIT(count_warnings(), testing::ExitedWithCode(1), "");
}

}  // namespace
}  // namespace ampengine::test
