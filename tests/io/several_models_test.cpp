#include "io/support.h"

namespace ampengine::test {
namespace {

namespace nn = torch::nn;

class SeveralModels : public WithFiles {
  const StepMayWait stock_optimizers_wait_;
};
AMPENGINE_TEST_ON_DEVICES(SeveralModels);

/// The critic has masters and accumulates, and the target network has no optimizer.
struct ThreeModels {
  ThreeModels(torch::Device device, std::uint64_t seed)
      : actor(std::make_shared<TiedNet>(device, seed)),
        critic(std::make_shared<TiedNet>(device, seed + 1)),
        target(std::make_shared<TiedNet>(device, seed + 2)),
        temperature(torch::full({1}, static_cast<double>(seed), device).requires_grad_()),
        first(std::make_shared<torch::optim::Adam>(actor->parameters(), 0.01), torch::kFloat32),
        second(
            convert_to_naive_amp(critic,
                                 join_optimizers(get_optimizer("adamw", critic->parameters(), 0.01),
                                                 get_optimizer("sgd", {temperature}, 0.1)),
                                 {.dtype = torch::kBFloat16, .accumulation_steps = 2})) {}

  void train(int steps) {
    auto& [model, optimizer] = second;
    for (int step = 0; step < steps; ++step) {
      first.zero_grad();
      first.backward(TiedNet::loss(AMPModel(actor, torch::kFloat32)));
      first.step();
      optimizer.zero_grad();
      optimizer.backward(TiedNet::loss(model) * temperature.sum());
      optimizer.step();
    }
  }
  [[nodiscard]] CheckpointOptions options() const {
    return {.also = {{"critic", critic, std::get<1>(second)}, {"target", target}}};
  }

  std::shared_ptr<TiedNet> actor, critic, target;
  torch::Tensor temperature;
  AMPOptimizer first;
  std::tuple<NaiveAMPModel<TiedNet>, NaiveAMPOptimizer> second;
};

TEST_P(SeveralModels, ResumeExactlyFromOneFileEvenInsideAWindow) {
  ThreeModels whole(device(), 1);
  ThreeModels resumed(device(), 7);
  whole.train(3);
  save_checkpoint(file_, 3, whole.actor, whole.first, whole.options());
  whole.train(3);
  load_checkpoint(file_, resumed.actor, resumed.first, resumed.options());
  resumed.train(3);
  for (const auto model : {&ThreeModels::actor, &ThreeModels::critic, &ThreeModels::target})
    EXPECT_TRUE(identical((resumed.*model)->values(), (whole.*model)->values()));
  EXPECT_TRUE(identical(resumed.temperature, whole.temperature));
  EXPECT_TRUE(load_weights(file_, resumed.actor).unexpected.empty());
  EXPECT_EQ(load_checkpoint(file_, resumed.actor, resumed.first), 3);
}

TEST_P(SeveralModels, APartThatDoesNotFitChangesNoOther) {
  const ThreeModels saved(device(), 1);
  const ThreeModels run(device(), 7);
  save_checkpoint(file_, 0, saved.actor, saved.first, saved.options());
  const auto before = run.actor->values();
  const auto load = [&](const std::vector<CheckpointPart>& also) {
    return [&, also] { load_checkpoint(file_, run.actor, run.first, {.also = also}); };
  };
  const nn::Linear other(1, 1);
  EXPECT_TRUE(throws<std::runtime_error>(load({{"absent", other}}), "missing \"#absent.weight\""));
  EXPECT_TRUE(throws<std::runtime_error>(load({{"target", other}}), "unexpected \"#target."));
  EXPECT_TRUE(throws<std::runtime_error>(load({{"target", run.critic, std::get<1>(run.second)}}),
                                         "also.target.optimizer"));
  EXPECT_TRUE(throws(load({{"a.b", other}}), "a name of its own"));
  EXPECT_TRUE(throws(load({{"a", other}, {"a", other}}), "a name of its own"));
  EXPECT_TRUE(throws(load({{"a", other, run.first}}), "given twice"));
  EXPECT_TRUE(identical(run.actor->values(), before));
}

TEST_P(SeveralModels, AFoldersShardsLoadAroundANewHead) {
  const nn::Sequential saved(nn::Linear(2, 3), nn::Linear(3, 10));
  const nn::Sequential net(nn::Linear(2, 3), nn::Linear(3, 4));
  const auto all = saved->named_parameters();
  save_weights(folder_ / "a.safetensors",
               {{"0.weight", all["0.weight"]}, {"1.bias", all["1.bias"]}});
  save_weights(folder_ / "b.safetensors",
               {{"0.bias", all["0.bias"]}, {"1.weight", all["1.weight"]}});
  EXPECT_TRUE(
      throws<std::runtime_error>([&] { load_weights(folder_); }, "without model.safetensors"));
  const auto index = [&](const std::string& last) {
    std::ofstream(folder_ / "model.safetensors.index.json")
        << R"({"weight_map": {"0.weight": "a.safetensors", "0.bias": ")" << last << "\"}}";
  };
  const auto before = copies(net->parameters());
  for (const auto& [last, cause] : {std::pair{"c.safetensors", "c.safetensors"},
                                    {"../b", "no plain file name"},
                                    {"\"", "not JSON"},
                                    {"b.safetensors", "misshapen"}}) {
    index(last);
    EXPECT_TRUE(throws<std::runtime_error>([&] { load_weights(folder_, net); }, cause));
  }
  EXPECT_TRUE(identical(net->parameters(), before));
  const UnmatchedNames left = load_weights(folder_, net, {.skip_mismatched = true});
  EXPECT_EQ(left.mismatched, (std::vector<std::string>{"1.weight", "1.bias"}));
  EXPECT_TRUE(left.missing.empty() && left.unexpected.empty());
  EXPECT_TRUE(identical(net->parameters(), {all["0.weight"], all["0.bias"], before[2], before[3]}));
  EXPECT_EQ(load_weights(folder_ / "model.safetensors.index.json").size(), 4);
}

}  // namespace
}  // namespace ampengine::test
