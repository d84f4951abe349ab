// No gradient that is a long sum is added up in 16 bits, where a sum of ones stops growing at 256
// (bf16) or 2,048 (fp16). The tests run on one thread, which makes each sum as long as it gets.
#include "support/fixtures.h"

namespace ampengine::test {
namespace {

namespace nn = torch::nn;
namespace F = torch::nn::functional;
using torch::Tensor;
using Tensors = std::vector<Tensor>;

/// A model around one layer, or any function of it.
template <class Layer>
struct Using : nn::Module {
  Using(const Layer& inner, std::function<Tensor(Layer&)> function)
      : layer(register_module("layer", inner)), use(std::move(function)) {}
  Tensor forward() { return use(layer); }

  Layer layer;
  std::function<Tensor(Layer&)> use;
};

struct Precision {
  torch::Dtype dtype;
  bool narrow_weights;

  /// Calls `train(model, optimizer)` with SGD at rate 1, and a loss scale of 1.
  template <class Layer>
  void wrap(const Layer& layer, const std::type_identity_t<std::function<Tensor(Layer&)>>& use,
            const auto& train) const {
    SCOPED_TRACE(c10::str(dtype, narrow_weights ? " weights" : " autocast"));
    const auto net = std::make_shared<Using<Layer>>(layer, use);
    const auto sgd = std::make_shared<torch::optim::SGD>(net->parameters(), 1);
    const GradScalerOptions scaler{.init_scale = 1};
    if (narrow_weights) {
      auto [model, optimizer] = convert_to_naive_amp(net, sgd, {.dtype = dtype, .scaler = scaler});
      train(model, optimizer);
    } else {
      auto [model, optimizer, criterion] =
          initialize(net, sgd, nn::MSELoss(), dtype, {.scaler = scaler});
      train(model, optimizer);
    }
  }

  /// One backward of the output's sum.
  template <class Layer>
  void backward(const Layer& layer,
                const std::type_identity_t<std::function<Tensor(Layer&)>>& use) const {
    wrap(layer, use, [](auto& model, AMPOptimizer& optimizer) {
      optimizer.backward(model().sum(torch::kFloat32));
    });
  }
};

constexpr std::array<Precision, 4> kPrecisions = {{{torch::kBFloat16, false},
                                                   {torch::kBFloat16, true},
                                                   {torch::kFloat16, false},
                                                   {torch::kFloat16, true}}};

class LongSums : public OnKernels {
 protected:
  void SetUp() override {
    OnKernels::SetUp();
    torch::set_num_threads(1);
  }
  void TearDown() override {
    torch::set_num_threads(threads_);
    at::globalContext().setUserEnabledMkldnn(true);
    OnKernels::TearDown();
  }

  /// With positive inputs and upstream gradients, each gradient must be within a few roundings of
  /// fp64's, as a share of its largest value. One-dimensional inputs stay fp32 if `mixed`.
  static void expect_summed_in_fp32(const char* name,
                                    const std::function<Tensor(const Tensors&)>& function,
                                    const std::vector<std::vector<std::int64_t>>& shapes,
                                    bool mixed = false) {
    for (const auto dtype : {torch::kBFloat16, torch::kFloat16}) {
      Tensors narrow;
      Tensors wide;
      for (const auto& shape : shapes) {
        const Tensor values = (torch::rand(shape) + 0.5).to(dtype);
        wide.push_back(values.to(torch::kFloat64).requires_grad_());
        narrow.push_back(
            values.to(mixed && shape.size() == 1 ? torch::kFloat32 : dtype).requires_grad_());
      }
      const Tensor result = [&] {
        const Autocast scope(torch::kCPU, dtype);
        return function(narrow);
      }();
      const Tensor upstream = ((torch::rand(result.sizes()) + 0.5) / 16).to(dtype);
      const Tensors got = torch::autograd::grad({result}, narrow, {upstream.to(result.dtype())});
      const Tensors want =
          torch::autograd::grad({function(wide)}, wide, {upstream.to(torch::kFloat64)});
      for (std::size_t i = 0; i < got.size(); ++i) {
        EXPECT_TRUE(
            close(got[i], want[i], 0, 2 * epsilon(dtype) * want[i].abs().max().item<double>()))
            << c10::str(name, " in ", dtype, ", input ", i);
      }
    }
  }

  static constexpr std::int64_t kMany = 8192;
  const Tensor zeros_ = torch::zeros({kMany}, torch::kInt64);

 private:
  int threads_ = torch::get_num_threads();
};
AMPENGINE_TEST_ON(LongSums, "cpu");

TEST_P(LongSums, LayerNormAfterLinear) {
  const Tensor x = torch::randn({kMany, 16}) + 1;
  for (const Precision& precision : kPrecisions) {
    nn::Sequential net(nn::Linear(16, 16), nn::LayerNorm(nn::LayerNormOptions({16})));
    nn::Sequential exact(std::dynamic_pointer_cast<nn::SequentialImpl>(net->clone()));
    exact->to(torch::kFloat64);
    exact->forward(x.to(torch::kFloat64)).sum().backward();
    precision.backward(net, [&](nn::Sequential& layers) { return layers->forward(x); });
    const Tensor want = exact->parameters()[2].grad();
    EXPECT_TRUE(
        close(net->parameters()[2].grad(), want, 0, 0.005 * want.abs().max().item<double>()));
    EXPECT_TRUE(identical(net->parameters()[3].grad(), torch::full({16}, 8192.0)));
  }
}

TEST_P(LongSums, ARowThatIsLookedUpManyTimes) {
  const Tensor rows = torch::ones({4096}, torch::kInt64);
  const std::vector<std::function<Tensor(nn::Embedding&)>> lookups = {
      [&](nn::Embedding& table) { return table(rows); },
      [&](nn::Embedding& table) { return table->weight.index({rows}); }};
  for (const Precision& precision : kPrecisions) {
    for (const auto& lookup : lookups) {
      for (const std::int64_t size : {3, 5000}) {
        const nn::Embedding table(size, 2);
        precision.backward(table, lookup);
        EXPECT_TRUE(close(table->weight.grad().slice(0, 0, 3), {0, 0, 4096, 4096, 0, 0}, 0));
      }
    }
    const nn::Embedding sparse(
        nn::EmbeddingOptions(2, 1).sparse(true)._weight(torch::zeros({2, 1})));
    precision.wrap(sparse, lookups[0], [](auto& model, AMPOptimizer& optimizer) {
      optimizer.backward(model().sum(torch::kFloat32));
      optimizer.step();
    });
    EXPECT_TRUE(close(sparse->weight, {0, -4096}, 0));
  }
}

TEST_P(LongSums, ALayerOrAnActivationThatIsUsedManyTimes) {
  const auto many_times = [](const std::function<Tensor()>& use) {
    Tensors results(4096);
    std::ranges::generate(results, use);
    return torch::stack(results);
  };
  const Tensor ones = torch::ones({1, 2});
  for (const Precision& precision : kPrecisions) {
    for (const bool shared_output : {false, true}) {
      const nn::Linear linear(2, 1);
      precision.backward(linear, [&](nn::Linear& layer) {
        const Tensor output = layer(ones);
        return many_times([&] { return shared_output ? output * 1 : layer(ones); });
      });
      EXPECT_TRUE(close(linear->weight.grad(), {4096, 4096}, 0));
      EXPECT_TRUE(close(linear->bias.grad(), {4096}, 0));
    }
  }
}

TEST_P(LongSums, AnActivationThatIsWrittenIntoManySlices) {
  for (const Precision& precision : kPrecisions) {
    const nn::Linear linear(1, 1);
    precision.backward(linear, [](nn::Linear& layer) {
      const Tensor output = layer(torch::ones({1}));
      Tensor all = torch::zeros({512, 1}, output.options());
      for (int i = 0; i < 512; ++i) i % 2 == 0 ? all[i].copy_(output) : all[i].add_(output);
      return all;
    });
    EXPECT_TRUE(close(linear->weight.grad(), {512}, 0));
  }
}

TEST_P(LongSums, ACheckpointsReplayScattersAsItsForwardDid) {
  const Tensor x = torch::ones({kMany}, torch::kBFloat16).requires_grad_();
  const auto scatter = [&](const Tensor& values) {
    return values.new_zeros({1}).index_put({zeros_}, values, /*accumulate=*/true).square();
  };
  std::optional<Autocast> scope(std::in_place, torch::kCPU, torch::kBFloat16);
  const Tensor plain = scatter(x);
  const Tensor replayed = checkpoint(scatter, false, x);
  scope.reset();
  EXPECT_TRUE(
      identical(torch::autograd::grad({replayed}, {x}), torch::autograd::grad({plain}, {x})));
}

TEST_P(LongSums, AGraphOutlivesAnyNumberOfLaterScopes) {
  const Tensor table = torch::ones({1}, torch::kBFloat16).requires_grad_();
  const auto look_up = [&](const Tensor& rows) {
    const Autocast scope(torch::kCPU, torch::kBFloat16);
    return table.index({rows});
  };
  const Tensor old = look_up(zeros_).sum();
  for (int i = 0; i < 17'000; ++i) look_up(zeros_[0]).neg();
  EXPECT_TRUE(close(torch::autograd::grad({old}, {table})[0], {kMany}, 0));
}

TEST_P(LongSums, RunningStatisticsIn16BitsAreStillUpdated) {
  nn::BatchNorm1d norm(nn::BatchNorm1dOptions(1).momentum(0.5));
  norm->to(torch::kBFloat16);
  AMPModel(norm, torch::kBFloat16)(torch::full({4, 1}, 6, torch::kBFloat16));
  EXPECT_TRUE(identical(norm->running_mean, torch::full({1}, 3, torch::kBFloat16)));
}

TEST_P(LongSums, ManyBackwardCallsBeforeOneStep) {
  for (const Precision& precision : kPrecisions) {
    const nn::Linear linear(1, 1);
    for (const Tensor& parameter : linear->parameters()) parameter.detach().fill_(2);
    const int calls = precision.dtype == torch::kBFloat16 ? 512 : 4096;
    precision.wrap(
        linear, [](nn::Linear& layer) { return layer(torch::ones({1, 1})); },
        [&](auto& model, AMPOptimizer& optimizer) {
          for (int i = 0; i < calls; ++i) optimizer.backward(model().sum(torch::kFloat32) / calls);
          optimizer.step();
        });
    EXPECT_TRUE(close(linear->weight, {1}, 0));
    EXPECT_TRUE(close(linear->bias, {1}, 0));
  }
}

TEST_P(LongSums, Norms) {
  const auto layer_norm = [](const Tensors& t) { return torch::layer_norm(t[0], 40, t[1], t[2]); };
  expect_summed_in_fp32("layer", layer_norm, {{kMany, 40}, {40}, {40}});
  expect_summed_in_fp32("mixed layer", layer_norm, {{kMany, 40}, {40}, {40}}, true);
  const auto libtorchs = [](const Tensors& t) {
    return std::get<0>(torch::native_layer_norm(t[0], 40, t[1], t[2], 1e-5));
  };
  expect_summed_in_fp32("LibTorch's layer", libtorchs, {{kMany, 40}, {40}, {40}}, true);
  const std::vector<std::pair<const char*, std::function<Tensor(const Tensors&)>>> norms = {
      {"group", [](const Tensors& t) { return torch::group_norm(t[0], 2, t[1], t[2]); }},
      {"instance",
       [](const Tensors& t) {
         return torch::instance_norm(t[0], t[1], t[2], {}, {}, true, 0.1, 1e-5, false);
       }},
      {"batch", [](const Tensors& t) {
         return torch::batch_norm(t[0], t[1], t[2], {}, {}, true, 0.1, 1e-5, false);
       }}};
  for (const auto& [name, norm] : norms) {
    for (const auto format : {torch::MemoryFormat::Contiguous, torch::MemoryFormat::ChannelsLast}) {
      const auto laid_out = [&, &function = norm](const Tensors& t) {
        return function({t[0].contiguous(format), t[1], t[2]});
      };
      for (const bool mixed : {false, true}) {
        expect_summed_in_fp32(name, laid_out, {{1024, 8, 2, 2}, {8}, {8}}, mixed);
        expect_summed_in_fp32(name, laid_out, {{2, 8, 64, 64}, {8}, {8}}, mixed);
      }
    }
  }
}

TEST_P(LongSums, Lookups) {
  const auto expect = [](const char* name, const std::function<Tensor(const Tensor&)>& lookup) {
    expect_summed_in_fp32(name, [&](const Tensors& t) { return lookup(t[0]); }, {{3, 8}});
  };
  const Tensor column = zeros_.unsqueeze(1);
  expect("index_select", [&](const Tensor& x) { return x.index_select(1, zeros_); });
  expect("index_select of a vector", [&](const Tensor& x) { return x[0].index_select(0, zeros_); });
  expect("index", [&](const Tensor& x) { return x.index({zeros_, zeros_}); });
  expect("gather", [&](const Tensor& x) { return x.gather(0, column.expand({-1, 8})); });
  expect("gather of columns", [&](const Tensor& x) { return x.gather(1, zeros_.repeat({3, 1})); });
  expect("take", [&](const Tensor& x) { return x.take(zeros_); });
  expect("repeat", [&](const Tensor& x) { return x.repeat({kMany, 1}); });
  expect("expand", [&](const Tensor& x) { return x.unsqueeze(1).expand({64, 3, 128, 8}); });
  expect("repeat_interleave",
         [&](const Tensor& x) { return x.repeat_interleave(torch::tensor({kMany, 1L, 1L}), 0); });
  for (const std::int64_t mode : {0, 1, 2}) {
    expect("embedding_bag", [&](const Tensor& x) {
      return std::get<0>(torch::embedding_bag(x, zeros_, torch::arange(0, kMany, 2), false, mode));
    });
  }
  expect("sparse product", [&](const Tensor& x) {
    return torch::mm(torch::ones({kMany, 3}, x.dtype()).to_sparse(), x);
  });
}

TEST_P(LongSums, Windows) {
  const auto expect = [](const char* name, const std::vector<std::int64_t>& shape,
                         const std::function<Tensor(const Tensor&)>& windows) {
    expect_summed_in_fp32(name, [&](const Tensors& t) { return windows(t[0]); }, {shape});
  };
  const std::vector<std::int64_t> image = {1, 1, 64, 64};
  const std::vector<std::int64_t> icon = {1, 2, 2, 2};
  const std::vector<std::int64_t> cube = {1, 1, 2, 2, 2};
  expect("unfold", {1024}, [](const Tensor& x) { return x.unfold(0, 512, 1); });
  expect("as_strided", {1024}, [](const Tensor& x) { return x.as_strided({512, 512}, {1, 1}); });
  expect("im2col", image, [](const Tensor& x) { return F::unfold(x, F::UnfoldFuncOptions(32)); });
  expect("avg_pool", image, [](const Tensor& x) { return torch::avg_pool2d(x, 32, 1); });
  expect("max_pool", image, [](const Tensor& x) {
    const Tensor peak = torch::zeros_like(x).index_put_({0, 0, 32, 32}, 4);
    return torch::max_pool2d(x + peak, 33, 1);
  });
  expect("adaptive_avg_pool", icon,
         [](const Tensor& x) { return torch::adaptive_avg_pool2d(x, {90, 90}); });
  expect("adaptive_max_pool", icon,
         [](const Tensor& x) { return std::get<0>(torch::adaptive_max_pool2d(x, {90, 90})); });
  expect("adaptive_avg_pool3d", cube,
         [](const Tensor& x) { return torch::adaptive_avg_pool3d(x, {20, 20, 20}); });
  expect("adaptive_max_pool3d", cube,
         [](const Tensor& x) { return std::get<0>(torch::adaptive_max_pool3d(x, {20, 20, 20})); });
  expect("replicate", icon,
         [](const Tensor& x) { return torch::pad(x, {45, 45, 45, 45}, "replicate"); });
  expect("nearest", icon, [](const Tensor& x) { return torch::upsample_nearest2d(x, {90, 90}); });
  expect("bilinear", icon,
         [](const Tensor& x) { return torch::upsample_bilinear2d(x, {90, 90}, false); });
  expect("grid_sample", icon, [](const Tensor& x) {
    return torch::grid_sampler(x, torch::zeros({1, 90, 90, 2}, x.dtype()), 0, 0, false);
  });
  expect("cumsum", {kMany, 2}, [](const Tensor& x) { return x.cumsum(0); });
}

TEST_P(LongSums, Products) {
  for (const bool onednn : {true, false}) {
    at::globalContext().setUserEnabledMkldnn(onednn);
    expect_summed_in_fp32("linear",
                          [](const Tensors& t) { return torch::linear(t[0], t[1], t[2]); },
                          {{kMany, 2}, {3, 2}, {3}});
    expect_summed_in_fp32("bmm", [](const Tensors& t) { return t[0].bmm(t[1]); },
                          {{2, kMany, 2}, {2, 2, 2}});
    expect_summed_in_fp32("mv", [](const Tensors& t) { return t[0].mv(t[1]); }, {{kMany, 3}, {3}});
    expect_summed_in_fp32("conv", [](const Tensors& t) { return torch::conv2d(t[0], t[1], t[2]); },
                          {{2048, 2, 4, 4}, {3, 2, 3, 3}, {3}});
    expect_summed_in_fp32(
        "transposed conv",
        [](const Tensors& t) { return torch::conv_transpose2d(t[0], t[1], t[2], 1, 0, 1, 1, 2); },
        {{2048, 2, 2, 2}, {2, 3, 3, 3}, {3}});
  }
  expect_summed_in_fp32("bilinear",
                        [](const Tensors& t) { return torch::bilinear(t[0], t[1], t[2]); },
                        {{2, 2}, {2, 2}, {2048, 2, 2}});
  expect_summed_in_fp32("prelu", [](const Tensors& t) { return torch::prelu(-t[0], t[1]); },
                        {{kMany, 4}, {4}});
}

TEST_P(LongSums, AttentionOverManyQueries) {
  for (const std::int64_t heads : {1, 2}) {
    const Tensor query =
        torch::randn({1, heads, 4 * kMany, 8}).to(torch::kBFloat16).to(torch::kFloat16);
    const Tensor key = torch::randn({1, 1, 4, 8}).to(torch::kBFloat16).to(torch::kFloat16);
    const auto attend = [&](const Tensors& t) {
      return torch::scaled_dot_product_attention(query.to(t[0].dtype()), key.to(t[0].dtype()), t[0],
                                                 {}, 0, false, {}, /*enable_gqa=*/true);
    };
    expect_summed_in_fp32("attention", attend, {{1, 1, 4, 8}});
    // Our kernel serves that call. This one serves those that ours leaves to LibTorch.
    const auto by_libtorch = [&](const Tensors& t) {
      return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(
          query.to(t[0].dtype()), key.to(t[0].dtype()), t[0]));
    };
    expect_summed_in_fp32("LibTorch's attention", by_libtorch, {{1, 1, 4, 8}});
  }
}

}  // namespace
}  // namespace ampengine::test
