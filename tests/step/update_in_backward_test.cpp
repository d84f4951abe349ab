// `update_in_backward`. The reference is the same run with the usual step, bit for bit.
#include <c10/core/StreamGuard.h>

#include "io/support.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

/// What could read a weight after its gradient is whole: a tied embedding, a recomputed block that
/// runs twice and ends in a bias, and a weight that is also used through `detach()`.
struct Entangled : torch::nn::Module {
  explicit Entangled(torch::Device device) {
    register_parameter("head", embedding->weight);
    to(device);
  }
  Tensor forward(const Tensor& tokens) {
    Tensor x = embedding(tokens) * late.detach();
    x = checkpoint(block, false, checkpoint(block, false, x));
    x = checkpoint([this](const Tensor& in) { return (in * hidden.detach()).tanh().sin(); }, false,
                   x);
    return linear_cross_entropy(x * late + hidden, embedding->weight, tokens);
  }
  torch::nn::Embedding embedding = register_module("embedding", torch::nn::Embedding(150, 24));
  torch::nn::Sequential block = register_module(
      "block", torch::nn::Sequential(torch::nn::Linear(24, 40),
                                     torch::nn::LayerNorm(torch::nn::LayerNormOptions({40})),
                                     torch::nn::Linear(40, 24)));
  torch::nn::Linear unused = register_module("unused", torch::nn::Linear(2, 2));
  Tensor late = register_parameter("late", torch::ones({24}));
  Tensor hidden = register_parameter("hidden", torch::ones({24}));
};

class InBackward : public OnKernels {
 protected:
  static NaiveAMPOptions options_with(bool in_backward) {
    return {.dtype = torch::kBFloat16, .update_in_backward = in_backward};
  }
  /// Plain descent at rate 1 on two weights at 0.
  AMPOptimizer two_weights(const NaiveAMPOptions& options = options_with(true)) {
    weights_ = {parameter({0}), parameter({0})};
    return NaiveAMPOptimizer(get_optimizer("sgd", weights_, 1), options);
  }
  [[nodiscard]] Tensor loss(double first, double second) const {
    return weights_[0].sum() * first + weights_[1].sum() * second;
  }
  [[nodiscard]] Tensor weights() const { return torch::cat(weights_); }

  std::vector<Tensor> weights_;
};
AMPENGINE_TEST_ON(InBackward, "cpu", "aten", "cuda");

TEST_P(InBackward, EveryBitIsThatOfTheUsualStep) {
  for (const std::string name : {"adamw", "compact", "lamb", "lion", "sgd", "muon"}) {
    const auto train = [&](bool in_backward, std::vector<double>& norms) {
      torch::manual_seed(1);
      const auto net = std::make_shared<Entangled>(device());
      std::vector<ParamGroup> groups(2);
      for (const auto& item : net->named_parameters()) {
        if (item.key() != "head")
          groups[item.value().dim() == 2 ? 0 : 1].params.push_back(item.value());
      }
      groups[1].config.lr = 0.05;
      OptimizerConfig config{.weight_decay = 0.1};
      if (name == "compact") config.compact_state = true;
      if (name == "lamb") config.max_grad_norm = kInf;
      if (name == "muon") groups[0].config.use_muon = true;
      auto [model, optimizer] = convert_to_naive_amp(
          net, get_optimizer(name == "compact" ? "adamw" : name, groups, 0.02, config),
          options_with(in_backward));
      optimizer.set_schedule(cosine_schedule(2, 6));
      optimizer.track_average(0.5);
      optimizer.watch_precision(2);
      for (int step = 0; step < 5; ++step) {
        optimizer.zero_grad();
        optimizer.backward(model(torch::randint(150, {19}).to(device())));
        EXPECT_EQ(net->late.grad().defined(), !in_backward);
        const StepResult result = optimizer.step();
        EXPECT_TRUE(result.stepped());
        norms.push_back(result.grad_norm());
      }
      StateDict all = optimizer.state_dict();
      for (const auto& item : net->named_parameters()) all.tensors[item.key()] = item.value();
      for (const GradientPrecision& row : optimizer.precision_report().parameters)
        all.scalars["norm of " + row.name] = row.norm;
      return all;
    };
    std::vector<double> norms;
    std::vector<double> expected_norms;
    EXPECT_TRUE(identical(train(true, norms), train(false, expected_norms))) << name;
    EXPECT_TRUE(close(tensor(norms, torch::kFloat64), expected_norms));
  }
  std::erase_if(warnings_, [](const std::string& text) { return text.starts_with("no fused"); });
  EXPECT_EQ(warnings_, std::vector<std::string>());
}

TEST_P(InBackward, ABlockThatIsReplayedTwiceOrOwnsTheHeadSeesTheOldWeights) {
  struct Trunk : torch::nn::Module {
    Tensor forward(const Tensor& x) { return (x * body).tanh(); }
    Tensor body = register_parameter("body", torch::ones({2}));
    Tensor head = register_parameter("head", torch::ones({2}));
  };
  const auto train = [&](bool in_backward) {
    const auto trunk = std::make_shared<Trunk>();
    trunk->to(device());
    const Tensor shift = parameter({0.5, 0.25});
    const std::vector<Tensor> all = {trunk->body, trunk->head, shift};
    NaiveAMPOptimizer optimizer(get_optimizer("sgd", all, 1), options_with(in_backward));
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      const Tensor x = checkpoint(trunk, false, tensor({1, -1}));
      const Tensor y =
          checkpoint([&shift](const Tensor& in) { return (in + shift.detach()).tanh(); }, false, x);
      const Tensor loss = (y * shift * trunk->head).sum();
      torch::autograd::grad({loss}, {x}, {}, /*retain_graph=*/true);
      optimizer.backward(loss);
      optimizer.step();
    }
    return copies(all);
  };
  EXPECT_TRUE(identical(train(true), train(false)));
}

TEST_P(InBackward, WaitsForAReplayWhoseFusedLayersReadAWeightWithoutAGradient) {
  using Layer = Tensor (*)(const Tensor&, const Tensor&);
  for (const Layer layer : std::initializer_list<Layer>{
           [](const Tensor& x, const Tensor& w) { return linear_gelu(x, w); },
           [](const Tensor& x, const Tensor& w) { return lora_linear(x, w, {}, w, w, 1); },
           [](const Tensor& x, const Tensor& w) { return swiglu(x, w); }}) {
    const auto train = [&](bool in_backward) {
      torch::manual_seed(3);
      const auto draw = [&] { return torch::randn({4, 4}).to(device(), torch::kBFloat16); };
      const std::vector<Tensor> all = {draw().requires_grad_(), draw().requires_grad_()};
      NaiveAMPOptimizer optimizer(get_optimizer("sgd", all, 1), options_with(in_backward));
      const auto block = [&](const Tensor& x) {
        const Tensor gate = [&] {
          const torch::NoGradGuard no_grad;
          return layer(x, all[1]);
        }();
        return (x * gate).tanh();
      };
      optimizer.backward((checkpoint(block, false, all[0] * 0.5) * all[1]).sum());
      optimizer.step();
      return copies(all);
    };
    EXPECT_TRUE(identical(train(true), train(false)));
  }
}

TEST_P(InBackward, AGradientIsFreedBeforeTheNextLayersComes) {
  for (const bool recompute : {false, true}) {
    torch::nn::Sequential net;
    for (int i = 0; i < 4; ++i) net->push_back(torch::nn::Linear(8, 8));
    net->to(device());
    auto [model, optimizer] = convert_to_naive_amp(
        net, get_optimizer("adamw", net->parameters(), 0.1), options_with(true));
    Tensor x = torch::ones({2, 8}, torch::device(device()).dtype(torch::kBFloat16));
    std::vector<std::size_t> held;
    for (const auto& child : net->children()) {
      const torch::nn::Linear layer(std::dynamic_pointer_cast<torch::nn::LinearImpl>(child));
      x = recompute ? checkpoint(layer, false, x) : layer.ptr()->forward(x);
      x.register_hook([&](const Tensor& /*grad*/) {
        held.push_back(std::ranges::count_if(
            net->parameters(), [](const Tensor& each) { return each.grad().defined(); }));
      });
    }
    const Tensor last_before = net->parameters().back().detach().clone();
    optimizer.backward(x.sum());
    EXPECT_EQ(held, std::vector<std::size_t>(4, 0)) << recompute;
    EXPECT_FALSE(identical(net->parameters().back(), last_before));
  }
}

TEST_P(InBackward, WithTwoStreamsNoWeightChangesBeforeTheEndOfBackward) {
  if (!device().is_cuda()) GTEST_SKIP() << "only a GPU has streams";
  AMPOptimizer optimizer = two_weights();
  optimizer.backward(loss(0, 0));
  optimizer.step();
  torch::cuda::synchronize();
  Tensor first;
  {
    const c10::StreamGuard other(
        c10::impl::VirtualGuardImpl(c10::kCUDA).getStreamFromGlobalPool(device()));
    first = weights_[0] * 1;
  }
  torch::cuda::synchronize();
  bool waited = false;
  first.register_hook([&](const Tensor& /*grad*/) { waited = weights_[1].grad().defined(); });
  optimizer.backward((first + weights_[1]).sum());
  EXPECT_TRUE(waited);
  EXPECT_TRUE(close(weights(), {-1, -1}));
}

TEST_P(InBackward, AGradientThatIsNotFiniteIsReportedAndOnlyItsWeightStays) {
  AMPOptimizer optimizer = two_weights();
  for (const double bad : {kInf, kNaN}) {
    optimizer.backward(loss(1, bad));
    EXPECT_TRUE(optimizer.step().skipped());
    EXPECT_EQ(optimizer.last_overflow(), std::vector<std::string>{"parameter 1 [1]"});
  }
  EXPECT_TRUE(close(weights(), {-2, 0}));
  optimizer.backward(loss(3, 4));
  EXPECT_EQ(optimizer.step().grad_norm(), 5);
  EXPECT_TRUE(close(weights(), {-5, -4}));
  EXPECT_EQ(optimizer.skipped_steps(), 2);
}

TEST_P(InBackward, StepTakesGradientsThatCameAnotherWayAndWeightsChangeNothing) {
  AMPOptimizer optimizer = two_weights();
  loss(1, 2).backward();
  EXPECT_TRUE(optimizer.step().stepped());
  optimizer.backward(loss(1, 1), /*weight=*/7);
  EXPECT_TRUE(optimizer.flush().stepped());
  optimizer.backward(loss(kNaN, kNaN), /*weight=*/0);
  EXPECT_FALSE(optimizer.step().stepped());
  EXPECT_TRUE(close(weights(), {-2, -3}));
}

TEST_P(InBackward, AFailedBackwardSaysWhatItHasUpdatedAndTheLoopGoesOn) {
  AMPOptimizer optimizer = two_weights();
  optimizer.backward(loss(0, 0));
  optimizer.step();
  warnings_.clear();
  const Tensor first = weights_[0] * 1;
  first.register_hook([](const Tensor& /*grad*/) { throw std::runtime_error("no memory"); });
  EXPECT_ANY_THROW(optimizer.backward((first + weights_[1]).sum()));
  ASSERT_EQ(warnings_.size(), 1U);
  EXPECT_NE(warnings_[0].find("some of the weights"), std::string::npos);
  optimizer.zero_grad();
  optimizer.backward(loss(1, 1));
  EXPECT_TRUE(optimizer.step().stepped());
  EXPECT_TRUE(close(weights(), {-1, -2}));
}

TEST_P(InBackward, OptionsThatNeedAllGradientsAreRefused) {
  const auto with = [&](const std::function<void(NaiveAMPOptions&)>& change) {
    NaiveAMPOptions options = options_with(true);
    change(options);
    return [this, options] { two_weights(options); };
  };
  EXPECT_TRUE(throws(with([](auto& options) { options.clip_grad_norm = 1; }), "clipping"));
  EXPECT_TRUE(throws(with([](auto& options) { options.dtype = torch::kHalf; }), "loss scaling"));
  EXPECT_TRUE(throws(with([](auto& options) { options.accumulation_steps = 2; }), "accumulation"));
  EXPECT_TRUE(
      throws([&] { NaiveAMPOptimizer(get_optimizer("lamb", weights_, 1), options_with(true)); },
             "max_grad_norm"));
  EXPECT_TRUE(throws(
      [&] {
        NaiveAMPOptimizer(std::make_shared<torch::optim::SGD>(weights_, 1), options_with(true));
      },
      "torch::optim::SGD"));
}

TEST_P(InBackward, CallsThatExpectGradientsOrOldWeightsAreRefused) {
  AMPOptimizer optimizer = two_weights();
  EXPECT_TRUE(
      throws([&] { optimizer.backward(loss(1, 1), 1, /*retain_graph=*/true); }, "retained"));
  optimizer.backward(loss(1, 1));
  using std::logic_error;
  EXPECT_TRUE(throws<logic_error>([&] { optimizer.backward(loss(1, 1)); }, "already updated"));
  EXPECT_TRUE(throws<logic_error>([&] { optimizer.zero_grad(); }, "already updated"));
  EXPECT_TRUE(
      throws<logic_error>([&] { std::ignore = optimizer.state_dict(); }, "already updated"));
  EXPECT_TRUE(throws<logic_error>([&] { optimizer.unscale_(); }, "no gradients"));
  loss(1, 1).backward();
  EXPECT_TRUE(throws<logic_error>([&] { optimizer.step(); }, "more of a gradient"));
  EXPECT_TRUE(optimizer.step().stepped());
  EXPECT_TRUE(close(weights(), {-1, -1}));
}

}  // namespace
}  // namespace ampengine::test
