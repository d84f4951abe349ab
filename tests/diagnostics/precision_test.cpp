#include "support/fixtures.h"

namespace ampengine::test {
namespace {

using Names = std::vector<std::string>;

/// The first layer's input is huge, and the second's output counts for almost nothing.
struct Planted : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) {
    const auto wide = [](const torch::Tensor& y) { return y.to(torch::kFloat32).mean(); };
    return wide(loud(x * 1000)) + wide(faint(x)) * 1e-12 + wide(healthy(x)) * 1e-2;
  }
  torch::nn::Linear loud = register_module("loud", torch::nn::Linear(4, 4));
  torch::nn::Linear faint = register_module("faint", torch::nn::Linear(4, 4));
  torch::nn::Linear healthy = register_module("healthy", torch::nn::Linear(4, 4));
};

class Precision : public OnKernels {};
AMPENGINE_TEST_ON_ALL_KERNELS(Precision);

TEST_P(Precision, PlantedLayersAreNamed) {
  for (const auto dtype : {torch::kFloat16, torch::kBFloat16}) {
    const auto net = std::make_shared<Planted>();
    net->to(device());
    auto [model, optimizer, criterion] = initialize(
        net, get_optimizer("adam", net->parameters(), 1e-4), torch::nn::MSELoss(), dtype);
    EXPECT_TRUE(throws<std::logic_error>(
        [&, copy = optimizer] { static_cast<void>(copy.precision_report()); }, "watch_precision"));
    optimizer.watch_precision();
    for (int step = 0; step < 12; ++step) {
      optimizer.zero_grad();
      optimizer.backward(model(torch::ones({3, 4}, device())));
      optimizer.step();
    }
    const PrecisionReport report = optimizer.precision_report();
    const bool fp16 = dtype == torch::kFloat16;
    // The loud gradient is 250, so the scale must fall from 65536 to 256.
    EXPECT_EQ(report.parameters[0].skips, fp16 ? 8 : 0);
    EXPECT_EQ(report.parameters[4].skips, 0);
    ASSERT_EQ(report.advice.size(), fp16 ? 2 : 1) << report.text();
    EXPECT_NE(report.advice.front().find(fp16 ? "Keep \"loud\" in fp32" : "would underflow"),
              std::string::npos);
    EXPECT_NE(report.advice.back().find("\"faint.bias\""), std::string::npos);
    EXPECT_NE(report.text().find("healthy.weight"), std::string::npos);
  }
}

TEST_P(Precision, HistogramsAndSharesAreExact) {
  const torch::Tensor weight = parameter(std::vector<double>(8, 1));
  AMPOptimizer optimizer(get_optimizer("adam", {weight}, 0), torch::kFloat16,
                         {.scaler = {.init_scale = 16}});
  optimizer.watch_precision(2);
  for (const double factor : {5, 1, 1, 7}) {  // the first and third are sampled
    optimizer.zero_grad();
    optimizer.backward(
        (weight * tensor({0, 0x1p-29, 0x1p-28, 0x1p-18, -1, 1.5, 4095, 4096})).sum() * factor);
    optimizer.unscale_();
    optimizer.step();
  }
  const GradientPrecision row = optimizer.precision_report().parameters.at(0);
  EXPECT_EQ(row.exponents,
            (std::map<int, std::int64_t>{{-29, 1}, {-28, 1}, {-18, 1}, {0, 2}, {11, 1}, {12, 1}}));
  EXPECT_EQ(
      (std::vector{row.zero_share, row.underflow_share, row.subnormal_share, row.overflow_share}),
      (std::vector{0.125, 0.125, 0.25, 0.125}));
  EXPECT_NEAR(row.norm, std::sqrt(3.25 + 4095.0 * 4095 + 4096.0 * 4096), 1e-9);
}

TEST_P(Precision, TheLastSkipsNamesOutlastLaterSteps) {
  for (const bool unscale : {false, true}) {
    const auto net = small_mlp(device());
    AMPOptimizer optimizer(get_optimizer("lamb", net->parameters(), 0.1), torch::kBFloat16, {},
                           net.ptr());
    EXPECT_EQ(optimizer.last_overflow(), Names());
    for (const std::size_t spoiled : {0, 3, 4, 4}) {
      optimizer.zero_grad();
      for (std::size_t i = spoiled == 0 ? 0 : 1; i < 4; ++i) {
        net->parameters()[i].mutable_grad() =
            torch::full_like(net->parameters()[i], i == spoiled ? kNaN : 1);
      }
      if (unscale) optimizer.unscale_();
      optimizer.step();
    }
    EXPECT_EQ(optimizer.skipped_steps(), 2);
    EXPECT_EQ(optimizer.last_overflow(), Names{"2.bias"});
    optimizer.watch_precision();
    EXPECT_EQ(optimizer.precision_report().parameters.at(1).skips, 1);
    optimizer.load_state_dict(optimizer.state_dict());
    EXPECT_EQ(optimizer.last_overflow(), Names());
  }
}

}  // namespace
}  // namespace ampengine::test
