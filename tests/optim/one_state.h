// What the tests of optimizers with one array of state share.
#pragma once

#include "io/support.h"

namespace ampengine::test {

class OneState : public WithFiles {
 protected:
  /// One step in fp64, from the weights, the state and the unscaled, clipped gradient.
  struct Expected {
    torch::Tensor weight;
    torch::Tensor state;
    torch::Tensor undecided = {};  ///< Where a rounding error may rightly give another weight.
  };
  using Formula = std::function<Expected(const torch::Tensor& w, const torch::Tensor& m,
                                         const torch::Tensor& g, double lr)>;

  /// Compares every element with `formula` after each of some clipped and scheduled steps,
  /// for each type of weight. `state` is null if there must be none.
  static void follow(const char* name, const OptimizerConfig& config, const char* state,
                     const Formula& formula) {
    for (const torch::Dtype dtype :
         {torch::kFloat32, torch::kFloat64, torch::kFloat16, torch::kBFloat16}) {
      SCOPED_TRACE(c10::str(dtype));
      follow_in(dtype, name, config, state, formula);
    }
  }

  /// A run that is saved to a file and loaded into a new model goes on bit for bit.
  void expect_exact_resume(const char* name, const OptimizerConfig& config) {
    const auto make = [&](std::uint64_t seed) {
      const auto net = std::make_shared<TiedNet>(device(), seed);
      return convert_to_naive_amp(net, get_optimizer(name, net->parameters(), 0.01, config),
                                  {.dtype = torch::kBFloat16});
    };
    const auto train = [](const auto& model, AMPOptimizer optimizer) {
      for (int step = 0; step < 3; ++step) {
        optimizer.zero_grad();
        optimizer.backward(TiedNet::loss(model));
        optimizer.step();
      }
    };
    const auto [model, optimizer] = make(1);
    train(model, optimizer);
    save_checkpoint(file_, 3, model, optimizer);
    train(model, optimizer);
    const auto [resumed, resumed_optimizer] = make(2);
    load_checkpoint(file_, resumed, resumed_optimizer);
    train(resumed, resumed_optimizer);
    EXPECT_TRUE(identical(resumed.parameters(), model.parameters()));
    EXPECT_TRUE(identical(resumed_optimizer.state_dict(), optimizer.state_dict()));
  }

 private:
  static constexpr double kLr = 0.01;
  static constexpr double kMaxNorm = 150;

  static void follow_in(torch::Dtype dtype, const char* name, const OptimizerConfig& config,
                        const char* state, const Formula& formula) {
    // Around a vector and a chunk, enough for two threads, transposed, and misaligned.
    std::vector<torch::Tensor> weights;
    for (const std::int64_t size : {1, 15, 17, 8191, 8193, 70'001})
      weights.push_back(torch::randn(size).to(device(), dtype));
    weights.push_back(torch::randn({67, 131}).to(device(), dtype).t());
    weights.push_back(torch::randn(1001).to(device(), dtype).slice(0, 1));
    for (torch::Tensor& weight : weights) weight = weight.detach().requires_grad_();

    const bool masters = c10::isReducedFloatingType(dtype);
    AMPOptimizer optimizer(get_optimizer(name, weights, kLr, config), torch::kFloat16,
                           {.max_norm = kMaxNorm});
    optimizer.set_schedule(linear_schedule(0, 10));
    std::vector<torch::Tensor> w = c10::fmap(weights, in_fp64);
    std::vector<torch::Tensor> m = c10::fmap(w, [](const torch::Tensor& x) { return x * 0; });
    const double arithmetic = dtype == torch::kFloat64 ? 1e-13 : 0x1p-22;

    for (int step = 0; step < 4; ++step) {
      double squares = 0;
      for (const torch::Tensor& weight : weights) {
        const double size = step % 2 == 0 ? 1 : 0.25;  // clipped, and not
        weight.mutable_grad() = (torch::randn(weight.sizes()) * size).to(device(), dtype);
        squares += in_fp64(weight.grad()).square().sum().item<double>();
      }
      const double factor = std::min(1.0, kMaxNorm / (std::sqrt(squares) + 1e-6));
      ASSERT_TRUE(optimizer.step().stepped());
      const StateDict saved = optimizer.state_dict();
      ASSERT_EQ(saved.tensors.size(),
                weights.size() * ((masters ? 1 : 0) + (state != nullptr ? 1 : 0)));
      for (std::size_t i = 0; i < weights.size(); ++i) {
        SCOPED_TRACE(c10::str("step ", step, ", weight ", i));
        const Expected expected =
            formula(w[i], m[i], in_fp64(weights[i].grad()) * factor, kLr * (10 - step) / 10);
        const torch::Tensor exact = masters ? saved.tensors.at(c10::str("master.", i)) : weights[i];
        ASSERT_TRUE(identical(weights[i], exact.to(dtype)));
        w[i] = in_fp64(exact);
        torch::Tensor checked = w[i];
        if (expected.undecided.defined()) {
          ASSERT_LE(expected.undecided.sum().item<int>(), 2 + w[i].numel() / 5000);
          checked = expected.weight.where(expected.undecided, w[i]);
        }
        ASSERT_TRUE(close(checked, expected.weight, epsilon(exact.scalar_type()) / 2 + arithmetic,
                          arithmetic / 4));
        m[i] = expected.state;
        if (state != nullptr) {
          ASSERT_TRUE(close(saved.tensors.at(c10::str("state.", i, ".", state)), m[i], arithmetic,
                            4 * arithmetic));
        }
      }
    }
  }
};

}  // namespace ampengine::test
