#include "support/fixtures.h"

namespace ampengine::test {
namespace {

namespace optim = torch::optim;
using Tensors = std::vector<torch::Tensor>;
using Maker = std::function<std::shared_ptr<optim::Optimizer>(const Tensors&, double lr)>;

/// Its fields are not known to the library, so it goes through its own `save` and `load`.
struct DerivedAdam : optim::Adam {
  using Adam::Adam;
};

std::map<std::string, Maker> makers() {
  return {
      {"fused adam", [](const Tensors& p, double lr) { return get_optimizer("adamw", p, lr); }},
      {"fused lamb", [](const Tensors& p, double lr) { return get_optimizer("lamb", p, lr); }},
      {"adam",
       [](const Tensors& p, double lr) {
         return std::make_shared<optim::Adam>(p, optim::AdamOptions(lr).amsgrad(true));
       }},
      {"adamw", [](const Tensors& p, double lr) { return std::make_shared<optim::AdamW>(p, lr); }},
      {"sgd",
       [](const Tensors& p, double lr) {
         return std::make_shared<optim::SGD>(p, optim::SGDOptions(lr).momentum(0.9));
       }},
      {"rmsprop",
       [](const Tensors& p, double lr) {
         return std::make_shared<optim::RMSprop>(
             p, optim::RMSpropOptions(lr).momentum(0.5).centered(true));
       }},
      {"adagrad",
       [](const Tensors& p, double lr) { return std::make_shared<optim::Adagrad>(p, lr); }},
      {"derived",
       [](const Tensors& p, double lr) { return std::make_shared<DerivedAdam>(p, lr); }}};
}

void take_steps(AMPOptimizer& optimizer, const Tensors& weights, int count) {
  for (int step = 0; step < count; ++step) {
    optimizer.zero_grad();
    optimizer.backward(weights[0].sin().sum() * weights[1].square().sum());
    optimizer.step();
  }
}

class Saving : public OnKernels {
 protected:
  static Tensors fresh_weights() {
    return {parameter({1, 2, 3}), parameter({0.5, -1}), parameter({4})};
  }
};
AMPENGINE_TEST_ON_DEVICES(Saving);

TEST_P(Saving, ALoadedRunGoesOnBitForBit) {
  for (const auto& [name, make] : makers()) {
    SCOPED_TRACE(name);
    const Tensors weights = fresh_weights();
    AMPOptimizer first(make(weights, 0.01), torch::kFloat16,
                       {.scaler = {.init_scale = 8, .growth_interval = 4}});
    first.set_schedule(cosine_schedule(2, 10, 0.1));
    take_steps(first, weights, 3);
    const StateDict saved = first.state_dict();
    const Tensors resumed = copies(weights);
    for (const torch::Tensor& weight : resumed) weight.requires_grad_();
    take_steps(first, weights, 3);  // must not reach into `saved`

    AMPOptimizer second(make(resumed, 0.5));
    second.load_state_dict(saved);
    take_steps(second, resumed, 1);
    EXPECT_EQ(second.scaler().get_scale(), 16);
    take_steps(second, resumed, 2);
    EXPECT_TRUE(identical(resumed, weights));

    if (name == "derived") continue;  // its archive is keyed by addresses
    first.load_state_dict(saved);
    EXPECT_EQ(first.state_dict().scalars.at("schedule.position"), 3);
    EXPECT_FALSE(identical(first.state_dict(), second.state_dict()));
    EXPECT_TRUE(identical(first.state_dict(), saved));
  }
}

TEST_P(Saving, MomentsOf16BitWeightsStayFp32) {
  const torch::Tensor weight = parameter({1}, {0x1p-12}, torch::kBFloat16);
  AMPOptimizer first(get_optimizer("adam", {weight}, 0.1), torch::kBFloat16);
  AMPOptimizer second(get_optimizer("adam", {weight}, 0.1), torch::kBFloat16);
  first.step();
  second.load_state_dict(first.state_dict());
  EXPECT_EQ(moment(second.inner(), 0).scalar_type(), torch::kFloat32);
  EXPECT_TRUE(identical(second.state_dict(), first.state_dict()));
}

TEST_P(Saving, TheScalerIsOptionalAndStaysWithItsPrecision) {
  const Tensors weights = fresh_weights();
  AMPOptimizer fp16(get_optimizer("adam", weights, 0.1), torch::kFloat16,
                    {.scaler = {.init_scale = 8}});
  AMPOptimizer bf16(get_optimizer("adam", weights, 0.1), torch::kBFloat16);
  bf16.load_state_dict(fp16.state_dict());
  EXPECT_EQ(bf16.scaler().get_scale(), 1);
  StateDict state = bf16.state_dict();
  fp16.load_state_dict(state);
  std::erase_if(state.scalars,
                [](const auto& item) { return item.first.starts_with("grad_scaler."); });
  fp16.load_state_dict(state);
  EXPECT_EQ(fp16.scaler().get_scale(), 8);

  GradScaler alone;
  alone.load_state_dict(fp16.scaler().state_dict());
  EXPECT_EQ(alone.get_scale(), 8);
}

TEST_P(Saving, ABadStateChangesNothing) {
  const Tensors weights = fresh_weights();
  AMPOptimizer optimizer(get_optimizer("adam", weights, 0.1), torch::kFloat16,
                         {.scaler = {.growth_interval = 1}});
  take_steps(optimizer, weights, 1);
  const StateDict old = optimizer.state_dict();
  take_steps(optimizer, weights, 1);
  const StateDict present = optimizer.state_dict();
  const auto refused = [&](const std::function<void(StateDict&)>& damage, const char* part) {
    StateDict state = old;
    damage(state);
    EXPECT_TRUE(throws([&] { optimizer.load_state_dict(state); }, part));
    EXPECT_TRUE(identical(optimizer.state_dict(), present)) << part;
  };
  refused([](StateDict& s) { s.tensors.erase("state.1.exp_avg"); },
          "\"state.1.exp_avg\" is missing");
  refused([](StateDict& s) { s.tensors["state.1.exp_avg_sq"] = torch::ones(5); }, "has shape [5]");
  refused([](StateDict& s) { s.scalars["state.7.step"] = 1; }, "unexpected \"state.7.step\"");
  refused([](StateDict& s) { s.scalars["param_groups.0.size"] = 2; }, "saved with 2 parameters");
  refused([](StateDict& s) { s.scalars["state.0.step"] = 1.5; }, "whole number");
  refused([](StateDict& s) { s.scalars["param_groups.0.beta2"] = 2; }, "betas is 2");
  refused([](StateDict& s) { s.scalars["grad_scaler.scale"] = kNaN; }, "is nan");
  refused([](StateDict& s) { s.scalars["grad_scaler.scale"] = 0; }, "is 0");
}

TEST_P(Saving, LbfgsGoesOnBitForBit) {
  const auto step = [](AMPOptimizer& optimizer, const torch::Tensor& weight) {
    optimizer.step([&] {
      optimizer.zero_grad();
      torch::Tensor loss = weight.cosh().sum();
      optimizer.backward(loss);
      return loss;
    });
  };
  const torch::Tensor weight = parameter({1, 3});
  AMPOptimizer first(
      std::make_shared<optim::LBFGS>(Tensors{weight}, optim::LBFGSOptions(0.1).max_iter(3)),
      std::nullopt);
  step(first, weight);
  const torch::Tensor resumed = weight.detach().clone().requires_grad_();
  AMPOptimizer second(std::make_shared<optim::LBFGS>(Tensors{resumed}), std::nullopt);
  second.load_state_dict(first.state_dict());
  step(first, weight);
  step(second, resumed);
  EXPECT_TRUE(identical(resumed, weight));
}

TEST_P(Saving, ADamagedArchiveChangesNothing) {
  const Tensors weights = fresh_weights();
  DerivedAdam adam(weights, 0.1);
  AMPOptimizer optimizer(adam);
  take_steps(optimizer, weights, 1);
  StateDict state = optimizer.state_dict();
  state.tensors["archive"] = state.tensors["archive"].slice(0, 0, 100);
  EXPECT_TRUE(throws([&] { optimizer.load_state_dict(state); }, "refused \"archive\""));
  EXPECT_EQ(adam.state().size(), 2);
}

}  // namespace
}  // namespace ampengine::test
