#include "support/fixtures.h"

namespace ampengine::test {
namespace {

namespace nn = torch::nn;
using torch::Tensor;

class Recompute : public OnKernels {
 protected:
  /// Expects `run(call)` to give the same tensors and leave the same random state, whether `call`
  /// is a plain call or a checkpoint.
  static void expect_as_plain(const auto& run) {
    const auto outcome = [&](const auto& call) {
      torch::manual_seed(3);
      std::vector<Tensor> results = run(call);
      results.push_back(torch::rand({4}));
      results.push_back(torch::rand({4}, device()));
      return results;
    };
    const auto expected = outcome([](const auto& function, const auto&... args) {
      if constexpr (requires { function.get(); }) {
        return detail::share(function)->forward(args...);
      } else {
        return std::decay_t<decltype(function)>(function)(args...);
      }
    });
    for (const bool offload : {false, true}) {
      const auto call = [=](const auto& function, const auto&... args) {
        return checkpoint(function, offload, args...);
      };
      EXPECT_TRUE(identical(outcome(call), expected)) << "offload " << offload;
    }
  }

  static Tensor leaf(at::IntArrayRef sizes) {
    return torch::randn(sizes, device()).requires_grad_();
  }
};
AMPENGINE_TEST_ON_DEVICES(Recompute);

TEST_P(Recompute, DropoutAndAutocastAreReplayedBitForBit) {
  for (const auto dtype : {torch::kFloat32, torch::kBFloat16, torch::kFloat16}) {
    expect_as_plain([&](const auto& call) {
      nn::Sequential block(
          nn::Dropout(0.5), nn::Linear(40, 40), nn::GELU(),
          nn::Functional([](const Tensor& x) { return ampengine::dropout(x, 0.3, true); }),
          nn::Linear(40, 40));
      block->to(device());
      const Tensor x = leaf({3, 17, 40});
      // The block is used twice, its input also beside it, and gradients add to earlier ones.
      for (int batch = 0; batch < 2; ++batch) {
        Tensor y = x;
        {
          const Autocast scope(device(), dtype);
          for (int use = 0; use < 2; ++use) y = y + call(block, y) * y;
        }
        y.square().sum().backward();
      }
      std::vector<Tensor> all = block->parameters();
      all.push_back(x);
      return gradients(all);
    });
  }
}

TEST_P(Recompute, AFrozenEmbeddingFeedsATrainableLinear) {
  expect_as_plain([&](const auto& call) {
    nn::Linear linear(4, 2);
    linear->to(device());
    call(linear, torch::randn({5, 4}, device())).square().sum().backward();
    return gradients(linear->parameters());
  });
}

TEST_P(Recompute, TakesAnyArgumentsResultsAndNesting) {
  expect_as_plain([&](const auto& call) {
    const Tensor a = leaf({6, 5});
    const Tensor captured = a.cos();
    const auto inner = [count = 0](const Tensor& x) mutable {
      return torch::dropout(x.tanh(), 0.2, true) * x.sin() * ++count;
    };
    const auto outer = [=](const Tensor& x, const std::vector<Tensor>& more, double power,
                           const Tensor& none) {
      const Tensor y = call(inner, x.exp() * captured) * (x.is_same(more[0]) ? more[1] : none);
      return std::tuple(y.abs().pow(power), std::string("label"), x.sigmoid(), y.argmax());
    };
    const Tensor strided = a.t().exp().narrow(1, 2, 1).t().expand({6, 5});
    const auto [used, label, unused, place] =
        call(outer, a, std::vector{a, strided}, 3.0, Tensor());
    used.sum().backward({}, /*retain_graph=*/true);
    const Tensor slope =
        torch::autograd::grad({used.sum()}, {a}, {}, true, /*create_graph=*/true)[0];
    slope.square().sum().backward();
    return std::vector{a.grad(), slope, place};
  });
}

TEST_P(Recompute, TheFunctionMayDifferentiate) {
  expect_as_plain([&](const auto& call) {
    const Tensor a = leaf({7});
    const auto penalty = [](const Tensor& x) {
      return torch::autograd::grad({x.sin().exp().sum()}, {x}, {}, true, true)[0].square();
    };
    call(penalty, a).sum().backward();
    return std::vector{a.grad()};
  });
}

struct Stateful : nn::Module {
  Tensor forward(const Tensor& x) {
    calls.add_(1);
    table.mul_(2);
    return drop(norm(x * calls.clone() + table[0][0] + mask[0][0]).tanh() * table[0][1].clone());
  }
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(3));
  nn::Dropout drop = register_module("drop", nn::Dropout(0.5));
  Tensor calls = register_buffer("calls", torch::zeros({}));
  Tensor table = register_buffer("table", torch::ones({200, 200}));
  Tensor mask = register_buffer("mask", torch::ones({200, 200}));
};

TEST_P(Recompute, AModuleEndsUpAsWithoutIt) {
  expect_as_plain([&](const auto& call) {
    const auto block = std::make_shared<Stateful>();
    block->to(device());
    const Tensor x = leaf({9, 3});
    const Tensor y = call(block, call(block, x));
    block->eval();
    y.square().sum().backward();
    EXPECT_FALSE(block->drop->is_training());
    std::vector<Tensor> results = block->buffers();
    results.push_back(x.grad());
    return results;
  });
}

TEST_P(Recompute, WhatALambdaUpdatesIsUpdatedOnce) {
  for (const auto dtype : {torch::kFloat32, torch::kBFloat16}) {
    expect_as_plain([&](const auto& call) {
      nn::Sequential block(nn::Conv1d(3, 3, 1), nn::BatchNorm1d(3), nn::ReLU(true),
                           nn::BatchNorm1d(nn::BatchNormOptions(3).momentum(std::nullopt)));
      block->to(device());
      const Tensor total = torch::zeros({2, 3}, device());
      const auto lambda = [=](const Tensor& x) mutable {
        total[1].add_(x.detach().sum(at::IntArrayRef{0, 2}));
        return block->forward(block->forward(x));
      };
      const Tensor x = leaf({4, 3, 5});
      const Autocast scope(device(), dtype);
      const auto nested = [=](const Tensor& t) { return call(lambda, t.sin()).cos(); };
      call(nested, call(lambda, x)).sum().backward();
      std::vector<Tensor> results = block->buffers();
      results.insert(results.end(), {total, x.grad()});
      return results;
    });
  }
}

TEST_P(Recompute, OperatorsWithWorkspacesOrUnorderedSumsAreNotRefused) {
  if (!device().is_cpu()) GTEST_SKIP() << "only the CPU compares values";
  nn::LSTM lstm(7, 5);
  nn::EmbeddingBag bag(nn::EmbeddingBagOptions(9, 7).mode(torch::kSum));
  const Tensor places = torch::randint(5, {100000});
  const std::vector<std::function<Tensor(const Tensor&)>> functions = {
      [=](const Tensor& x) mutable { return std::get<0>(lstm(x)); },
      [=](const Tensor& x) mutable { return bag(places.slice(0, 0, 6).view({3, 2})) * x; },
      [](const Tensor& x) {
        return torch::ctc_loss(x.log_softmax(2), torch::ones({3, 2}, torch::kInt64),
                               at::IntArrayRef{6, 4, 5}, at::IntArrayRef{2, 1, 1});
      },
      [](const Tensor& x) {
        const Tensor rows = torch::arange(6).view({6, 1, 1}).expand_as(x);
        return torch::empty_like(x).scatter_reduce(0, rows, x, "sum", false).sin();
      },
      [kept = std::make_shared<std::vector<Tensor>>()](const Tensor& x) {
        Tensor y = x.sin();
        kept->push_back(y.detach().requires_grad_().square());
        const torch::NoGradGuard no_grad;
        kept->push_back(y.select(1, 0));
        kept->back().norm();
        return y;
      },
      [=](const Tensor& x) {
        const Tensor terms = x.flatten().index_select(0, places) * torch::randn(100000);
        return torch::zeros(5).index_put({places}, terms, /*accumulate=*/true).sin();
      }};
  for (const auto dtype : {torch::kFloat32, torch::kBFloat16}) {
    for (const auto& function : functions) {
      const Tensor x = leaf({6, 3, 7});
      const Autocast scope(device(), dtype);
      const Tensor y = checkpoint(function, false, x);
      torch::randn(1 << 16);  // leaves other bits in the freed memory
      y.sum().backward();
      EXPECT_TRUE(x.grad().ne(0).any().item<bool>());
    }
  }
}

TEST_P(Recompute, ANaNIsReplayedAsItCame) {
  nn::Conv2d conv(3, 2, 1);
  conv->to(device());
  const Autocast scope(device(), torch::kBFloat16);
  const auto function = [=](const Tensor& x) mutable {
    return conv(x).sum() + x[0].bmm(x[1]).sum();
  };
  checkpoint(function, false, leaf({2, 3, 8, 8}) * kNaN).backward();
  EXPECT_TRUE(conv->weight.grad().isnan().all().item<bool>());
}

TEST_P(Recompute, AReplayThatReadsOtherParametersIsRefused) {
  const std::vector<Tensor> weights = {parameter({4}), parameter({12})};
  std::size_t layer = 0;
  const auto function = [&](const Tensor& x) { return (x + weights[layer]).square(); };
  const Tensor x = parameter({1});
  Tensor y = checkpoint(function, false, x);
  layer = 1;
  EXPECT_TRUE(throws<std::logic_error>([&] { y.backward(); }, "had not read"));

  y = checkpoint(function, false, x);
  weights[1].detach().add_(1);
  EXPECT_TRUE(throws<std::logic_error>([&] { y.backward(); }, "changed in place since"));
  EXPECT_FALSE(x.grad().defined());
}

TEST_P(Recompute, AReplayThatGivesOtherValuesIsRefusedOnTheCpu) {
  if (!device().is_cpu()) GTEST_SKIP() << "only the CPU compares values";
  double count = 0;
  const Tensor weight = parameter({4});
  nn::Linear zero(3, 3);
  zero->weight.detach().zero_();
  const std::vector<std::function<Tensor(const Tensor&)>> functions = {
      [&](const Tensor& x) { return x * torch::full({3}, ++count); },
      [&](const Tensor& x) { return zero(x.detach() + ++count); },
      [&](const Tensor& x) {
        return std::get<0>((x + torch::eye(3)[static_cast<int>(++count) % 3]).max(0));
      },
      [&](const Tensor& x) { return (x + weight).square(); }};
  for (const auto dtype : {torch::kFloat32, torch::kBFloat16}) {
    for (const auto& function : functions) {
      const Autocast scope(device(), dtype);
      const Tensor y = checkpoint(function, false, parameter({0, 0, 0}));
      weight.data().add_(1);  // as LibTorch's SGD does, which autograd does not count
      EXPECT_TRUE(throws<std::logic_error>([&] { y.sum().backward(); }, "gave other values"));
    }
  }
}

TEST_P(Recompute, ATensorSavedBeforeItIsWrittenAndAModuleUnfrozenSince) {
  expect_as_plain([&](const auto& call) {
    nn::Sequential block(nn::Linear(4, 4), nn::RReLU());
    block->to(device());
    const Tensor x = leaf({4, 4});
    for (const Tensor& parameter : block->parameters()) parameter.requires_grad_(false);
    const Tensor y = call(block, x);
    for (const Tensor& parameter : block->parameters()) parameter.requires_grad_(true);
    y.sum().backward();
    return std::vector{x.grad()};
  });
}

Tensor sine(const Tensor& x) { return x.sin(); }

TEST_P(Recompute, TakesAWrapperAFunctionOrAModuleByReference) {
  nn::LinearImpl linear(8, 4);
  linear.to(device());
  const Tensor x = leaf({2, 8});
  checkpoint(linear, false, x).sum().backward();
  EXPECT_TRUE(close(linear.bias.grad(), {2, 2, 2, 2}));
  const AMPModel model(small_mlp(device()), torch::kBFloat16);
  EXPECT_TRUE(identical(checkpoint(model, false, x), model(x)));
  EXPECT_TRUE(
      identical(torch::autograd::grad({checkpoint(sine, false, x).sum()}, {x})[0], x.cos()));
}

TEST_P(Recompute, KeepsNoActivationAndRunsOnceMore) {
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> activations;
  const auto function = [&](const Tensor& x) {
    const Tensor hidden = x.exp();
    activations.push_back(hidden.storage().getWeakStorageImpl());
    return hidden.sin().cos();
  };
  Tensor argument = leaf({4}) + 1;
  const auto kept = argument.storage().getWeakStorageImpl();
  const Tensor y = checkpoint(function, /*activation_offload=*/true, std::exchange(argument, {}));
  EXPECT_TRUE(activations[0].expired());
  EXPECT_EQ(kept.expired(), device().is_cuda());
  y.sum().backward();
  ASSERT_EQ(activations.size(), 2);
  EXPECT_TRUE(activations[1].expired() && kept.expired());
}

TEST_P(Recompute, WhatWouldGiveAWrongGradientIsRefused) {
  const auto fails = [](const Tensor& y, const char* part) {
    return throws<std::logic_error>([&] { y.sum().backward(); }, part);
  };
  EXPECT_TRUE(
      throws([&] { checkpoint([](const Tensor& x) { return x.relu_(); }, false, leaf({2}) + 1); },
             "changed one of its arguments"));

  const Tensor x = leaf({2, 8}) + 1;
  Tensor y = checkpoint([](const Tensor& t) { return (t + 1).sin(); }, false, x);
  x.detach().add_(1);
  EXPECT_TRUE(fails(y, "an argument was changed"));

  const Tensor factor = tensor({2});
  y = checkpoint([=](const Tensor& t) { return t * factor; }, false, leaf({2}));
  factor.add_(1);
  EXPECT_TRUE(fails(y, "changed in place after it was used"));

  nn::Sequential net = small_mlp(device());
  y = checkpoint(net, false, leaf({2, 8}));
  net->parameters()[1].detach().add_(1);
  EXPECT_TRUE(fails(y, "a parameter or large buffer"));

  int rows = 2;
  const auto fickle = [&](const Tensor& t) {
    return rows == 3 ? t.cos().sin() : rows > 0 ? t.narrow(0, 0, rows).sin() : t;
  };
  for (const int later : {0, 1, 3}) {
    rows = 2;
    y = checkpoint(fickle, false, leaf({2}));
    rows = later;
    EXPECT_TRUE(fails(y, "must run the same operators"));
  }
  EXPECT_TRUE(throws([&] { checkpoint(nn::Linear(nullptr), false, x); }, "empty holder"));
}

}  // namespace
}  // namespace ampengine::test
