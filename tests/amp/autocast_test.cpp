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

TEST_P(Casting, AnOverflowLeavesBatchNormAsItWasOrOnAGpuIsReported) {
  torch::nn::Sequential net(
      {{"conv", torch::nn::Conv2d(1, 2, 3)}, {"norm", torch::nn::BatchNorm2d(2)}});
  net->register_buffer("mask", torch::full({1}, -kInf));
  net->to(device());
  auto [model, optimizer, criterion] =
      initialize(net, get_optimizer("adam", net->parameters(), 0.1),
                 [](const torch::Tensor& y) { return y.sum(); });
  model(torch::randn({2, 1, 4, 4}, device()));
  const auto statistics = [&] {
    const auto buffers = net->named_buffers();
    return torch::cat({buffers["norm.running_mean"], buffers["norm.running_var"]});
  };
  const torch::Tensor before = statistics();
  EXPECT_NE(before[0].item<float>(), 0);
  optimizer.backward(criterion(model(torch::full({2, 1, 4, 4}, 1e6, device()))));
  EXPECT_TRUE(optimizer.step().skipped());
  if (device().is_cpu()) {
    EXPECT_TRUE(identical(statistics(), before));
    return;
  }
  model->eval();
  model(torch::randn({2, 1, 4, 4}, device()));
  ASSERT_FALSE(warnings_.empty());
  EXPECT_NE(warnings_.back().find("norm.running_mean, norm.running_var."), std::string::npos);
  EXPECT_EQ(warnings_.back().find("mask"), std::string::npos);
}

}  // namespace
}  // namespace ampengine::test
