// Which calls of LibTorch's own layers reach our kernels, and that they still mean the same.
#include <ATen/autocast_mode.h>
#include <torch/csrc/jit/frontend/tracer.h>

#include "support/fixtures.h"

namespace ampengine::test {
namespace {

using torch::Tensor;
using Layer = std::function<Tensor(const Tensor&)>;

class StockOps : public OnKernels {
 protected:
  static bool is_ours(const Tensor& result) {
    return result.grad_fn()->name().find("ampengine") != std::string::npos;
  }
  static Tensor input() { return torch::randn({2, 3, 16, 8}).requires_grad_(); }

  const Tensor weight_ = torch::randn({8, 8}).requires_grad_();
  const std::map<std::string, Layer> layers_ = {
      {"linear", [this](const Tensor& x) { return torch::linear(x, weight_, weight_[0]); }},
      {"matmul", [this](const Tensor& x) { return x.matmul(weight_.t()); }},
      {"layer_norm", [this](const Tensor& x) { return torch::layer_norm(x, 8, weight_[0]); }},
      {"gelu", [](const Tensor& x) { return torch::gelu(x, "tanh"); }},
      {"dropout", [](const Tensor& x) { return torch::dropout(x, 0.5, true); }},
      {"attention", [](const Tensor& x) { return torch::scaled_dot_product_attention(x, x, x); }},
      {"attention with dropout",
       [](const Tensor& x) { return torch::scaled_dot_product_attention(x, x, x, {}, 0.5); }}};
};
AMPENGINE_TEST_ON(StockOps, "cpu");

TEST_P(StockOps, ReachOurKernelsOnlyUnder16BitAutocast) {
  const Tensor x = input();
  for (const auto& [name, layer] : layers_) {
    SCOPED_TRACE(name);
    for (const auto dtype : {torch::kBFloat16, torch::kFloat16}) {
      const Autocast scope(torch::kCPU, dtype);
      EXPECT_TRUE(is_ours(layer(x)));
      at::autocast::set_autocast_enabled(at::kCPU, false);
      EXPECT_FALSE(is_ours(layer(x)));
      at::autocast::set_autocast_enabled(at::kCPU, true);
      const Autocast off(torch::kCPU, std::nullopt);
      EXPECT_FALSE(is_ours(layer(x)));
    }
    EXPECT_FALSE(is_ours(layer(x)));
  }
}

TEST_P(StockOps, GiveLibTorchsTypesAndStridesAndCanBeWrittenTo) {
  const Tensor by_time = torch::randn({2, 16, 3, 8}).transpose(1, 2).requires_grad_();
  for (const auto& [name, layer] : layers_) {
    for (const Tensor& x : {input(), input().to(torch::kBFloat16), by_time}) {
      SCOPED_TRACE(c10::str(name, " ", x.dtype(), x.strides()));
      const Autocast scope(torch::kCPU, torch::kBFloat16);
      const Tensor ours = layer(x);
      const c10::impl::ExcludeDispatchKeyGuard without_ours(c10::DispatchKey::AutocastIPU);
      const Tensor stock = layer(x);
      EXPECT_EQ(ours.dtype(), stock.dtype());
      EXPECT_EQ(ours.strides(), stock.strides());
      if (name.find("dropout") == std::string::npos) {
        EXPECT_TRUE(close(ours, stock, 0,
                          2 * epsilon(torch::kBFloat16) * stock.abs().max().item<double>()));
      }
      EXPECT_NO_THROW(torch::autograd::grad({ours.mul_(2).sum()}, {x}));
    }
  }
}

TEST_P(StockOps, CanBeDifferentiatedTwice) {
  const Tensor x = input();
  const Tensor direction = torch::randn_like(x);
  const auto first_and_second = [&](const Layer& layer, std::optional<torch::Dtype> dtype) {
    const Tensor y = [&] {
      const Autocast scope(torch::kCPU, dtype);
      return layer(x).to(torch::kFloat32);
    }();
    const Tensor first = torch::autograd::grad({y.sin().sum()}, {x}, {}, true, true)[0];
    const auto second =
        torch::autograd::grad({(first * direction).sum()}, {x, weight_}, {}, true, false, true);
    return std::vector{first, second[0], second[1].defined() ? second[1] : torch::zeros(1)};
  };
  const Layer plain_attention = [](const Tensor& t) {
    return (t.matmul(t.mT()) / std::sqrt(8)).softmax(-1).matmul(t);
  };
  for (const char* name : {"linear", "matmul", "layer_norm", "gelu", "attention"}) {
    const Layer& layer = layers_.at(name);
    const auto got = first_and_second(layer, torch::kFloat16);
    const auto want =
        first_and_second(name == std::string("attention") ? plain_attention : layer, std::nullopt);
    for (std::size_t i = 0; i < got.size(); ++i) {
      EXPECT_TRUE(close(got[i], want[i], 0,
                        8 * epsilon(torch::kFloat16) * want[i].abs().max().item<double>()))
          << name << i;
    }
  }
}

struct StopGradient : torch::autograd::Function<StopGradient> {
  static Tensor forward(torch::autograd::AutogradContext* /*context*/, const Tensor& x) {
    return x.clone();
  }
  static std::vector<Tensor> backward(torch::autograd::AutogradContext* /*context*/,
                                      const std::vector<Tensor>& /*grads*/) {
    return {Tensor()};
  }
};

TEST_P(StockOps, PassNoGradientOnAsNone) {
  const Tensor x = input();
  const Autocast scope(torch::kCPU, torch::kBFloat16);
  for (const auto& [name, layer] : layers_) {
    StopGradient::apply(layer(x)).sum().backward();
    EXPECT_FALSE(x.grad().defined()) << name;
  }
}

TEST_P(StockOps, ComeBackAfterAutocastWasSuspended) {
  const Autocast scope(torch::kCPU, torch::kBFloat16);
  {
    const c10::impl::ExcludeDispatchKeyGuard suspended(c10::autocast_dispatch_keyset);
    const Autocast inner(torch::kCPU, torch::kFloat16);
  }
  EXPECT_TRUE(is_ours(layers_.at("gelu")(input())));
}

TEST_P(StockOps, WrongCallsGetLibTorchsErrors) {
  const Tensor x = input();
  const Autocast scope(torch::kCPU, torch::kBFloat16);
  EXPECT_TRUE(
      throws<c10::Error>([&] { torch::linear(x, torch::ones({8, 7})); }, "cannot be multiplied"));
  EXPECT_TRUE(throws<c10::Error>([&] { torch::mm(x, weight_); }, "must be a matrix"));
  EXPECT_TRUE(throws<c10::Error>([&] { torch::layer_norm(x, 7); }, "normalized_shape=[7]"));
  EXPECT_TRUE(throws<c10::Error>([&] { torch::dropout(x, 2, true); }, "between 0 and 1"));
  EXPECT_THROW(torch::gelu(x, "other"), c10::Error);
  EXPECT_THROW(torch::embedding(weight_, torch::tensor({8})), c10::Error);
  EXPECT_THROW(torch::scaled_dot_product_attention(x, x, x, torch::ones({5, 5})), c10::Error);
}

TEST_P(StockOps, ForwardModeAndTracingKeepLibTorchsOperators) {
  const Tensor x = input().detach();
  const Tensor weight = weight_.detach();
  const Layer layer = [&](const Tensor& t) { return torch::gelu(torch::layer_norm(t, 8), "tanh"); };
  const Autocast scope(torch::kCPU, torch::kBFloat16);
  const auto level = torch::autograd::forward_ad::enter_dual_level();
  const Tensor dual =
      torch::linear(torch::_make_dual(x, x, static_cast<std::int64_t>(level)), weight);
  EXPECT_TRUE(identical(dual._fw_grad(level), dual));
  torch::autograd::forward_ad::exit_dual_level(level);

  const auto trace = torch::jit::tracer::trace(
      {x}, [&](const torch::jit::Stack& in) { return torch::jit::Stack{layer(in[0].toTensor())}; },
      [](const Tensor&) { return std::string(); });
  const std::string graph = trace.first->graph->toString();
  EXPECT_NE(graph.find("aten::layer_norm"), std::string::npos);
  EXPECT_NE(graph.find("aten::gelu"), std::string::npos);
}

TEST_P(StockOps, WorkUnderInferenceMode) {
  const Tensor x = input();
  const Autocast scope(torch::kCPU, torch::kBFloat16);
  for (const auto& [name, layer] : layers_) {
    torch::manual_seed(3);
    const Tensor usual = layer(x);
    const c10::InferenceMode mode;
    const Autocast inner(torch::kCPU, torch::kBFloat16);
    torch::manual_seed(3);
    EXPECT_TRUE(identical(layer(x.clone()), usual)) << name;
  }
}

TEST_P(StockOps, AStockTransformerIsUntouchedWithAmpOff) {
  torch::nn::Transformer net(torch::nn::TransformerOptions(16, 2, 1, 1).dim_feedforward(32));
  const Tensor x = torch::randn({9, 2, 16});
  const auto run = [&](auto& model) {
    torch::manual_seed(3);
    return torch::autograd::grad({(model->forward(x, x) * x).sum()}, net->parameters());
  };
  const AMPModel off(net, std::nullopt);
  const std::vector<Tensor> stock = run(net);
  EXPECT_TRUE(identical(run(off), stock));

  net->eval();
  const AMPModel on(net, torch::kFloat16);
  const std::vector<Tensor> want = run(net);
  const std::vector<Tensor> got = run(on);
  for (std::size_t i = 0; i < got.size(); ++i)
    EXPECT_TRUE(close(got[i], want[i], 0,
                      8 * epsilon(torch::kFloat16) * want[i].abs().max().item<double>()))
        << i;
}

}  // namespace
}  // namespace ampengine::test
