#include "io/support.h"
#include "support/scripts.h"

namespace ampengine::test {
namespace {

class Scripted : public OnKernels {
 protected:
  static torch::Tensor images() { return torch::randn({4, 2, 6, 6}).to(device()); }
};
AMPENGINE_TEST_ON_DEVICES(Scripted);

TEST_P(Scripted, TrainsAsTheModuleThatItWasMadeFrom) {
  for (const auto dtype : {torch::kFloat32, torch::kBFloat16, torch::kFloat16}) {
    const torch::nn::Sequential plain = plain_conv_net(device());
    const torch::jit::Module script = scripted_conv_net(device());
    const auto train = [&](const auto& net) {
      auto [model, optimizer, criterion] =
          initialize(net, get_optimizer("sgd", net_parameters(net), 0.05), torch::nn::MSELoss(),
                     dtype, {.scaler = {.init_scale = 16}});
      torch::manual_seed(1);
      for (int step = 0; step < 4; ++step) {
        optimizer.zero_grad();
        const torch::Tensor y = c10::IValue(model(images())).toTensor();
        EXPECT_EQ(y.scalar_type(), dtype);
        EXPECT_TRUE(y.is_contiguous());
        optimizer.backward(criterion(y, torch::ones_like(y)));
        EXPECT_TRUE(optimizer.step().stepped());
      }
      std::stringstream file;
      save_weights(file, model);
      return load_weights(file);
    };
    const auto got = train(script);
    for (const auto& [name, want] : train(plain)) {
      if (!want.is_floating_point()) continue;
      EXPECT_TRUE(close(got.at(name), want, 0, 2 * epsilon(dtype))) << name;
    }
    EXPECT_EQ(got.at("calls").item<double>(), 4);
  }
}

TEST_P(Scripted, SixteenBitWeightsSpareTheNormsAndResumeExactly) {
  const auto wrap = [] {
    const torch::jit::Module script = scripted_conv_net(device());
    return convert_to_naive_amp(script, get_optimizer("adamw", script.parameters(), 0.01),
                                {.dtype = torch::kBFloat16});
  };
  const auto train = [](auto& wrapped) {
    auto& [model, optimizer] = wrapped;
    optimizer.zero_grad();
    const torch::Tensor y = model.forward({images()}).toTensor();
    EXPECT_EQ(y.scalar_type(), torch::kFloat32);
    optimizer.backward(y.sin().sum());
    optimizer.step();
    return copies(
        c10::fmap(model.named_parameters(), [](const auto& item) { return item.value(); }));
  };
  auto whole = wrap();
  auto resumed = wrap();
  std::get<1>(whole).watch_precision();
  train(whole);
  EXPECT_EQ(std::get<0>(whole).named_parameters()["0.weight"].scalar_type(), torch::kBFloat16);
  EXPECT_EQ(std::get<0>(whole).named_parameters()["1.weight"].scalar_type(), torch::kFloat32);
  EXPECT_EQ(std::get<1>(whole).precision_report().parameters.at(0).name, "0.weight");
  std::stringstream file;
  save_checkpoint(file, 1, std::get<0>(whole), std::get<1>(whole));
  const auto want = train(whole);
  load_checkpoint(file, std::get<0>(resumed), std::get<1>(resumed));
  EXPECT_TRUE(identical(train(resumed), want));
  EXPECT_TRUE(identical(std::get<0>(resumed).buffers(), std::get<0>(whole).buffers()));
}

TEST_P(Scripted, ARecomputedBlockHasThePlainGradientsAndChangesItsBuffersOnce) {
  const auto run = [](int way) {
    const torch::jit::Module script = scripted_conv_net(device());
    const AMPModel plain(script, torch::kFloat32);
    for (int step = 0; step < 5; ++step) {
      const torch::Tensor x = images();
      (way == 0   ? plain(x)
       : way == 1 ? checkpoint(script, false, x)
                  : checkpoint(plain, false, x))
          .toTensor()
          .sin()
          .sum()
          .backward();
    }
    std::vector<torch::Tensor> all = gradients(plain.parameters());
    for (const torch::Tensor& buffer : script.buffers()) all.push_back(buffer);
    return all;
  };
  for (const int way : {1, 2}) EXPECT_TRUE(identical(run(way), run(0))) << way;
}

TEST(ScriptedOnCpu, ALambdaMayCallAScriptWhetherOrNotItIsOptimisedYet) {
  for (int earlier_calls = 0; earlier_calls < 4; ++earlier_calls) {
    torch::jit::Module script("Block");
    script.define("def forward(self, x):\n  return (x * x).tanh() * x.sigmoid() + x\n");
    const torch::Tensor x = torch::randn({5}).requires_grad_();
    const auto block = [script](const torch::Tensor& y) mutable { return script({y}).toTensor(); };
    const torch::Tensor want =
        torch::autograd::grad({((x * x).tanh() * x.sigmoid() + x).sum()}, {x})[0];
    for (int call = 0; call < earlier_calls; ++call) script({x});
    for (int call = 0; call < 4; ++call) {
      x.mutable_grad().reset();
      const torch::Tensor y = checkpoint(block, false, x);
      for (int between = 0; between < call; ++between) script({x});
      y.sum().backward();
      EXPECT_TRUE(close(x.grad(), want, 1e-5, 1e-6));
    }
  }
}

TEST(ScriptedOnCpu, TakesOtherValuesFollowsNewAttributesAndKeepsStridesForAView) {
  torch::jit::Module script("Net");
  script.register_parameter("weight", torch::ones({3, 2, 1, 1}).requires_grad_(), false);
  script.define(R"(def forward(self, x, more: List[Tensor], times: int = 2):
    return torch.conv2d(x, self.weight).view(-1) * times, {"first": more[0]}
)");
  const torch::Tensor x = torch::ones({1, 2, 2, 2});
  for (const bool cast_inputs : {true, false}) {
    const NaiveAMPModel model(script, {.dtype = torch::kBFloat16, .cast_inputs = cast_inputs});
    const auto results = model(x, std::vector{torch::full({1}, 0.3F)}).toTuple();
    EXPECT_TRUE(identical(results->elements()[0].toTensor(), torch::full({12}, 4.0F)));
    EXPECT_EQ(results->elements()[1].toGenericDict().at("first").toTensor().item<float>() == 0.3F,
              !cast_inputs);
  }
  const AMPModel model(script, torch::kBFloat16);
  EXPECT_TRUE(throws<c10::Error>([&] { model(x, 5); }, "more"));
  script.setattr("weight", torch::ones({5, 2, 1, 1}));
  std::stringstream file;
  save_weights(file, model);
  EXPECT_EQ(load_weights(file).at("weight").size(0), 5);
}

}  // namespace
}  // namespace ampengine::test
