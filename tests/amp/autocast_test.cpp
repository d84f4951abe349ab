#include <ATen/autocast_mode.h>

#include <thread>

#include "support/fixtures.h"

namespace ampengine::test {
namespace {

class Casting : public OnKernels {
 protected:
  static torch::Dtype product_type() {
    return torch::mm(torch::ones({2, 2}, device()), torch::ones({2, 2}, device())).scalar_type();
  }
};
AMPENGINE_TEST_ON_DEVICES(Casting);

TEST_P(Casting, ScopesNestAndRestore) {
  const torch::Dtype dtype_before = at::autocast::get_autocast_dtype(device().type());
  {
    const Autocast outer(device(), torch::kBFloat16);
    {
      const Autocast inner(device(), torch::kFloat16);
      EXPECT_EQ(product_type(), torch::kFloat16);
      const Autocast off(device(), std::nullopt);
      EXPECT_EQ(product_type(), torch::kFloat32);
    }
    EXPECT_THROW(
        {
          const Autocast off(device(), torch::kFloat16, /*enabled=*/false);
          throw std::runtime_error("leaves the scope");
        },
        std::runtime_error);
    EXPECT_EQ(product_type(), torch::kBFloat16);
    std::thread([] { EXPECT_EQ(product_type(), torch::kFloat32); }).join();
  }
  EXPECT_EQ(product_type(), torch::kFloat32);
  EXPECT_EQ(at::autocast::get_autocast_dtype(device().type()), dtype_before);
  EXPECT_TRUE(at::autocast::is_autocast_cache_enabled());
  EXPECT_TRUE(throws([] { const Autocast bad(torch::kCPU, torch::kFloat64); }, "dtype is Double"));
}

TEST_P(Casting, AConvolutionUnderNoGradDoesNotSpoilTheNext) {
  torch::nn::Conv2d conv(2, 3, 3);
  conv->to(device());
  const torch::Tensor x = torch::randn({2, 2, 5, 5}, device());
  const auto run = [&](bool no_grad_first) {
    conv->zero_grad();
    const Autocast scope(device(), torch::kBFloat16);
    if (no_grad_first) {
      const torch::NoGradGuard no_grad;
      conv(x);
    }
    conv(x).sum().backward();
    return gradients(conv->parameters());
  };
  const std::vector<torch::Tensor> usual = run(false);
  EXPECT_TRUE(identical(run(true), usual));
}

TEST_P(Casting, AForwardSeesTheCurrentWeights) {
  const torch::Tensor weight = torch::ones({1, 1, 1}, device()).requires_grad_();
  const torch::Tensor x = torch::ones({1, 1, 1}, device());
  const Autocast scope(device(), torch::kBFloat16);
  EXPECT_EQ(torch::conv1d(x, weight).item<double>(), 1);
  weight.detach().fill_(2);
  EXPECT_EQ(torch::conv1d(x, weight).item<double>(), 2);
}

TEST_P(Casting, ABatchThatIsNotFiniteLeavesBatchNormAsItWas) {
  for (const auto dtype : {torch::kFloat16, torch::kBFloat16, torch::kFloat32}) {
    torch::nn::Sequential net(
        torch::nn::Conv2d(1, 2, 3), torch::nn::BatchNorm2d(2),
        torch::nn::InstanceNorm2d(torch::nn::InstanceNorm2dOptions(2).track_running_stats(true)));
    net->to(device());
    auto [model, optimizer, criterion] = initialize(
        net, get_optimizer("adam", net->parameters(), 0.1),
        [](const torch::Tensor& y) { return y.square().sum(); }, dtype);
    model(torch::randn({2, 1, 4, 4}, device()));
    const auto statistics = [&] {
      const auto buffers = net->named_buffers();
      return torch::cat({buffers["1.running_mean"], buffers["1.running_var"],
                         buffers["2.running_mean"], buffers["2.running_var"]});
    };
    const torch::Tensor before = statistics();
    EXPECT_NE(before[0].item<float>(), 0);
    const double value = dtype == torch::kFloat16 ? 1e6 : kNaN;
    optimizer.backward(criterion(model(torch::full({2, 1, 4, 4}, value, device()))));
    EXPECT_TRUE(optimizer.step().skipped());
    EXPECT_TRUE(identical(statistics(), before));
  }
}

struct WithRunningPeak : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) {
    torch::Tensor y = linear(x);
    if (is_training()) peak.copy_(peak.maximum(y.detach().abs().max()));
    mask.fill_(-kInf);
    return y;
  }
  torch::nn::Linear linear = register_module("linear", torch::nn::Linear(2, 2));
  torch::Tensor peak = register_buffer("peak", torch::zeros({}));
  torch::Tensor mask = register_buffer("mask", torch::zeros({}));
  torch::Tensor least = register_buffer("least", torch::full({}, kInf));
};

TEST_P(Casting, AnotherBufferThatAnOverflowHasSpoiltIsRefused) {
  const auto net = std::make_shared<WithRunningPeak>();
  net->to(device());
  auto [model, optimizer, criterion] =
      initialize(net, get_optimizer("adam", net->parameters(), 0.1),
                 [](const torch::Tensor& y) { return y.sum(); });
  optimizer.backward(criterion(model(torch::full({1, 2}, 1e6, device()))));
  const auto evaluate = [&, &model = model] {
    model->eval();
    model(torch::ones({1, 2}, device()));
  };
  if (device().is_cpu()) {
    EXPECT_TRUE(throws<std::runtime_error>([&step = optimizer] { step.step(); }, "buffers peak,"));
  }
  EXPECT_TRUE(throws<std::runtime_error>(evaluate, "buffers peak, which"));
  EXPECT_TRUE(throws<std::runtime_error>(evaluate, "buffers peak, which"));
  net->peak.zero_();
  evaluate();
}

TEST_P(Casting, OperatorsThatLibTorchDoesNotListArePromotedToo) {
  const torch::Tensor wide = torch::eye(2, device()) * 2;
  const torch::Tensor rows = tensor({1, 0}, torch::kInt64);
  for (const auto dtype : {torch::kFloat16, torch::kBFloat16}) {
    const Autocast scope(device(), dtype);
    const Autocast other_device(device().is_cpu() ? torch::kCUDA : torch::kCPU, std::nullopt);
    const torch::Tensor narrow = wide.to(dtype);
    EXPECT_TRUE(identical(narrow.index_add(0, rows, wide).flatten(), tensor({2, 2, 2, 2})));
    EXPECT_TRUE(identical(narrow.lerp(wide * 2, 0.5), wide * 1.5));
    EXPECT_TRUE(close(narrow.masked_fill(wide.eq(0), -1e9)[0], {2, -1e9}, epsilon(dtype)));
  }
}

TEST_P(Casting, StockAttentionTakesAPaddingMask) {
  torch::nn::MultiheadAttention attention(8, 2);
  attention->to(device());
  const torch::Tensor x = torch::randn({5, 3, 8}, device()).requires_grad_();
  const torch::Tensor padding = torch::eye(3, 5, device()).to(torch::kBool);
  const auto run = [&](torch::Dtype dtype, bool create_graph) {
    const Autocast scope(device(), dtype);
    const torch::Tensor y = std::get<0>(attention(x, x, x, padding)).to(torch::kFloat32);
    const torch::Tensor slope =
        torch::autograd::grad({y.square().sum()}, {x}, {}, create_graph, create_graph)[0];
    return create_graph ? torch::autograd::grad({slope.square().sum()}, {x})[0]
                        : torch::stack({y, slope});
  };
  {  // its first product has the strides of that module's scores
    const Autocast scope(device(), torch::kBFloat16);
    EXPECT_EQ(torch::einsum("tbd,sbd,sbe->tbe", {x, x, x}).dtype(), torch::kBFloat16);
  }
  for (const bool twice : {false, true}) {
    const torch::Tensor expected = run(torch::kFloat32, twice);
    for (const auto dtype : {torch::kFloat16, torch::kBFloat16}) {
      EXPECT_TRUE(close(run(dtype, twice), expected, 0,
                        4 * epsilon(dtype) * expected.abs().max().item<double>()));
    }
  }
}

}  // namespace
}  // namespace ampengine::test
