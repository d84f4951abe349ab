// Activation checkpoints beside other threads that draw random numbers.
#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/thread_pool.h>

#include <atomic>
#include <future>
#include <set>
#include <thread>

#include "support/fixtures.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

/// Two threads that draw, as a loader's workers do, and keep what they got.
class DrawingThreads {
 public:
  explicit DrawingThreads(torch::Device device) {
    for (std::vector<std::int64_t>& own : drawn_) {
      threads_.emplace_back([&own, device](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          own.push_back(torch::empty({}, torch::dtype(torch::kInt64).device(device))
                            .random_(INT64_MIN, std::optional<std::int64_t>())
                            .item<std::int64_t>());
          std::this_thread::sleep_for(std::chrono::microseconds(20));
        }
      });
    }
  }

  /// Stops them, and expects that no number came twice, as it would from a rewound generator.
  void expect_undisturbed() {
    threads_.clear();
    std::set<std::int64_t> distinct(drawn_[0].begin(), drawn_[0].end());
    distinct.insert(drawn_[1].begin(), drawn_[1].end());
    EXPECT_GT(distinct.size(), 100);
    EXPECT_EQ(distinct.size(), drawn_[0].size() + drawn_[1].size());
  }

 private:
  std::array<std::vector<std::int64_t>, 2> drawn_;
  std::vector<std::jthread> threads_;
};

class ReplayedDraws : public OnKernels {
 protected:
  /// The steps in which the gradient is not that of the forward's own mask. `drop` of ones is that
  /// mask, and the plain gradient of the sum of its square is twice the output.
  static int wrong_steps(int steps, const std::function<Tensor(const Tensor&)>& drop) {
    const auto block = [&](const Tensor& x) { return drop(drop(x)).square(); };
    int wrong = 0;
    for (int step = 0; step < steps; ++step) {
      const Tensor x = torch::ones({2, 2, 16, 16}, device()).requires_grad_();
      const Tensor y =
          step % 2 == 0
              ? checkpoint(block, false, x)
              : checkpoint([&](const Tensor& t) { return checkpoint(block, false, t); }, false, x);
      y.sum().backward();
      wrong += close(x.grad(), 2 * y, 1e-6) ? 0 : 1;
    }
    return wrong;
  }
};
AMPENGINE_TEST_ON_DEVICES(ReplayedDraws);

TEST_P(ReplayedDraws, DropoutHasTheForwardsMaskBesideDrawingThreads) {
  DrawingThreads others(device());
  EXPECT_EQ(wrong_steps(1000, [](const Tensor& x) { return torch::dropout(x, 0.5, true); }), 0);
  EXPECT_EQ(wrong_steps(1000, [](const Tensor& x) { return ampengine::dropout(x, 0.5, true); }), 0);
  others.expect_undisturbed();
}

TEST_P(ReplayedDraws, SoHasEveryOtherRandomOperator) {
  const std::vector<std::function<Tensor(const Tensor&)>> factors = {
      [](const Tensor& x) { return torch::rand_like(x); },
      [](const Tensor& x) { return torch::randn(x.sizes(), x.device()); },
      [](const Tensor& x) { return torch::randint(9, x.sizes(), x.device()); },
      [](const Tensor& x) { return torch::randperm(16, x.device()); },
      [](const Tensor& x) { return torch::bernoulli(x * 0.5); },
      [](const Tensor& x) { return at::normal(x, 1); },
      [](const Tensor& x) { return torch::poisson(x * 3); },
      [](const Tensor& x) { return torch::empty_like(x).exponential_(); },
      [](const Tensor& x) { return x[0][0][0].multinomial(16); },
      [](const Tensor& x) { return torch::rrelu(-x, 0.1, 0.9, true); },
      [](const Tensor& x) { return torch::feature_dropout(x, 0.5, true); },
      [](const Tensor& x) { return causal_attention(x, x, x, 0.5); },
      [](const Tensor& x) { return torch::scaled_dot_product_attention(x, x, x, {}, 0.5); }};
  DrawingThreads others(device());
  for (std::size_t i = 0; i < factors.size(); ++i) {
    EXPECT_EQ(wrong_steps(20, [&](const Tensor& x) { return x * factors[i](torch::ones_like(x)); }),
              0)
        << i;
  }
  others.expect_undisturbed();
}

TEST_P(ReplayedDraws, AGeneratorOfTheUsersIsReplayedAndAdvancesOnce) {
  at::Generator own = at::globalContext().defaultGenerator(device()).clone();
  const at::Generator twin = own.clone();
  const auto noise = [](const at::Generator& from) { return torch::rand({16}, from, device()); };
  EXPECT_EQ(wrong_steps(1, [&](const Tensor& x) { return x * noise(own); }), 0);
  noise(twin);
  noise(twin);
  EXPECT_TRUE(identical(noise(own), noise(twin)));
}

TEST_P(ReplayedDraws, DrawsThatNoOperatorOfThisThreadShowsAreReplayedToo) {
  const std::vector<std::function<double()>> draws = {
      [] {
        const at::Generator& shared = at::detail::getDefaultCPUGenerator();
        return shared.get<at::CPUGeneratorImpl>()->random() * 0x1p-32 +
               torch::rand({}).item<double>();
      },
      [] {
        torch::manual_seed(5);
        return torch::rand({}).item<double>();
      },
      [] {
        return std::async(std::launch::async, [] { return torch::rand({}).item<double>(); }).get();
      }};
  for (const auto& draw : draws) {
    const auto outcome = [&](bool recompute) {
      torch::manual_seed(3);
      const auto block = [&](const Tensor& x) { return (x * draw()).square(); };
      const Tensor x = parameter({1});
      const Tensor y = recompute ? checkpoint(block, false, x) : block(x);
      const Tensor between = torch::rand({2});
      y.backward();
      return std::vector{x.grad(), between, torch::rand({2})};
    };
    EXPECT_TRUE(identical(outcome(true), outcome(false)));
  }
}

TEST_P(ReplayedDraws, SoAreThoseThatTheFunctionLeavesToAPool) {
  c10::ThreadPool pool(1);
  const auto noisy = [&](const Tensor& x) {
    Tensor noise;
    pool.run([&] { noise = torch::rand(x.sizes(), x.device()); });
    pool.waitWorkComplete();
    return x * noise;
  };
  EXPECT_EQ(wrong_steps(10, noisy), 0);
  EXPECT_EQ(warnings_.size(), 0);
}

TEST_P(ReplayedDraws, AnEmbeddingWithMaxNormIsRefusedByName) {
  torch::nn::Embedding table(torch::nn::EmbeddingOptions(4, 8).max_norm(0.5));
  table->to(device());
  const Tensor rows = checkpoint(table, false, tensor({1, 2}, torch::kInt64));
  EXPECT_TRUE(throws<std::logic_error>([&] { rows.sum().backward(); }, "max_norm"));
}

}  // namespace
}  // namespace ampengine::test
