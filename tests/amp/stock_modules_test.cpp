// LibTorch's C++ modules, which are other code than Python's, with their optional arguments.
#include "support/fixtures.h"

namespace ampengine::test {
namespace {

namespace nn = torch::nn;
using torch::Tensor;

/// A linear layer, whose result is 16 bits under autocast, and then the module.
struct AfterLinear : nn::Module {
  AfterLinear(const std::shared_ptr<nn::Module>& module, std::function<Tensor(Tensor)> its_call)
      : call(std::move(its_call)) {
    register_module("module", module);
  }
  Tensor forward(const Tensor& x) { return call(linear(x)); }

  nn::Linear linear = register_module("linear", nn::Linear(8, 8));
  std::function<Tensor(Tensor)> call;
};

/// Runs the module in fp32, and then under both wrappers in both types. The input ends in 8.
template <class Holder, class Call>
void expect_as_in_fp32(const Holder& given, std::vector<std::int64_t> shape, const Call& call) {
  SCOPED_TRACE(given->name());
  shape.push_back(8);
  const auto run = [&](torch::Dtype dtype, bool naive) {
    torch::manual_seed(0);
    const Holder module(std::dynamic_pointer_cast<typename Holder::ContainedType>(given->clone()));
    const auto net = std::make_shared<AfterLinear>(
        module.ptr(), [=](const Tensor& x) { return call(*module.ptr(), x); });
    const Tensor x = torch::randn(shape).requires_grad_();
    const Tensor y = naive ? NaiveAMPModel(net, {.dtype = dtype})(x)
                           : std::get<0>(initialize(net, get_optimizer("sgd", net->parameters(), 1),
                                                    nn::MSELoss(), dtype))(x);
    (y * torch::linspace(-1, 2, y.numel()).view_as(y)).sum().backward();
    return std::pair{y.detach().to(torch::kFloat32), x.grad()};
  };
  const auto [expected, expected_grad] = run(torch::kFloat32, false);
  for (const torch::Dtype dtype : {torch::kBFloat16, torch::kFloat16}) {
    for (const bool naive : {false, true}) {
      const auto [y, grad] = run(dtype, naive);
      const auto largest = [](const Tensor& x) { return x.abs().max().item<double>(); };
      EXPECT_TRUE(close(y, expected, 0, 8 * epsilon(dtype) * largest(expected))) << dtype << naive;
      EXPECT_TRUE(grad.isfinite().all().template item<bool>());
      EXPECT_EQ(largest(grad) > 0, largest(expected_grad) > 0);
    }
  }
}

template <class... Holders>
void expect_all_as_in_fp32(const std::vector<std::int64_t>& shape, const Holders&... modules) {
  (expect_as_in_fp32(modules, shape,
                     [](auto& module, const Tensor& x) { return module.forward(x); }),
   ...);
}

TEST(StockModules, AttentionTakesMasks) {
  for (const auto& [length, batch, heads] :
       {std::array{5, 3, 2}, {1, 1, 1}, {4, 1, 1}, {1, 2, 4}}) {
    const Tensor padding = torch::arange(length).expand({batch, length}).eq(3);
    const Tensor causal = nn::TransformerImpl::generate_square_subsequent_mask(length);
    const auto options = nn::MultiheadAttentionOptions(8, heads);
    for (const auto& each :
         {options, nn::MultiheadAttentionOptions(options).add_bias_kv(true).add_zero_attn(true)}) {
      expect_as_in_fp32(nn::MultiheadAttention(each), {length, batch}, [&](auto& module, auto x) {
        return std::get<0>(module.forward(x, x * 2, x + 1, padding, true, causal));
      });
    }
    const nn::Transformer transformer(
        nn::TransformerOptions(8, heads, 1, 1).dim_feedforward(16).dropout(0));
    expect_as_in_fp32(transformer, {length, batch}, [&](auto& module, auto x) {
      return module.forward(x, x, causal, causal, causal, padding, padding, padding);
    });
  }
  const nn::MultiheadAttention attention(8, 2);
  const Tensor x = torch::randn({3, 2, 8});
  const c10::InferenceMode inference;
  const Autocast scope(torch::kCPU, torch::kBFloat16);
  const Tensor weights =
      std::get<1>(attention.ptr()->forward(x, x, x, torch::eye(2, 3).to(torch::kBool)));
  EXPECT_EQ(weights[1].select(1, 1).count_nonzero().item<int>(), 0);
}

TEST(StockModules, RecurrentLayersTakeAnFp32State) {
  const Tensor state = torch::randn({2, 3, 4});
  const auto with_state = [&](auto& module, auto x) {
    return std::get<0>(module.forward(x, state));
  };
  expect_as_in_fp32(nn::RNN(nn::RNNOptions(8, 4).num_layers(2)), {5, 3}, with_state);
  expect_as_in_fp32(nn::GRU(nn::GRUOptions(8, 4).bidirectional(true)), {5, 3}, with_state);
  const nn::LSTM lstm(nn::LSTMOptions(8, 4).num_layers(2));
  expect_as_in_fp32(lstm, {5, 3}, [&](auto& module, auto x) {
    return std::get<0>(module.forward(x, std::tuple{state, state}));
  });
  expect_as_in_fp32(lstm, {5, 3}, [&](auto& module, auto x) {
    const auto packed = nn::utils::rnn::pack_padded_sequence(x, torch::tensor({5, 3, 2}));
    return std::get<0>(module.forward_with_packed_input(packed, std::tuple{state, state})).data();
  });
  const auto cell = [&](auto& module, auto x) { return module.forward(x, state[0]); };
  expect_as_in_fp32(nn::RNNCell(8, 4), {3}, cell);
  expect_as_in_fp32(nn::GRUCell(8, 4), {3}, cell);
  expect_as_in_fp32(nn::LSTMCell(8, 4), {3}, [&](auto& module, auto x) {
    return std::get<0>(module.forward(x, std::tuple{state[0], state[1]}));
  });
}

TEST(StockModules, LayersOfTwoInputsTakeOneInFp32) {
  const Tensor other = torch::rand({3, 8});
  const auto beside = [&](auto& module, auto x) { return module.forward(x, other); };
  expect_as_in_fp32(nn::Bilinear(8, 8, 2), {3}, beside);
  expect_as_in_fp32(nn::CosineSimilarity(), {3}, beside);
  expect_as_in_fp32(nn::PairwiseDistance(), {3}, beside);
  const nn::EmbeddingBag bag(nn::EmbeddingBagOptions(9, 4).mode(torch::kSum));
  expect_as_in_fp32(bag, {3}, [](auto& module, auto x) {
    return module.forward(torch::arange(24).view({3, 8}) % 9, Tensor(), x);
  });
  const nn::AdaptiveLogSoftmaxWithLoss head(
      nn::AdaptiveLogSoftmaxWithLossOptions(8, 6, {2, 4}).div_value(2));
  expect_as_in_fp32(head, {3}, [](auto& module, auto x) {
    return module.forward(x, torch::tensor({0, 3, 5})).output;
  });
  expect_as_in_fp32(head, {3}, [](auto& module, auto x) { return module.log_prob(x); });
}

TEST(StockModules, LossesTakeFp32TargetsAndWeights) {
  const Tensor target = torch::rand({3, 8});
  const Tensor weight = torch::rand({8});
  const Tensor labels = torch::tensor({0, 7, 2});
  const auto against = [](const Tensor& given) {
    return [=](auto& module, auto x) { return module.forward(x.sigmoid(), given); };
  };
  const auto all = [&](const Tensor& given, const auto&... losses) {
    (expect_as_in_fp32(losses, {3}, against(given)), ...);
  };
  all(target, nn::L1Loss(), nn::MSELoss(), nn::SmoothL1Loss(), nn::HuberLoss(),
      nn::PoissonNLLLoss(), nn::SoftMarginLoss(), nn::HingeEmbeddingLoss(), nn::CrossEntropyLoss(),
      nn::KLDivLoss(nn::KLDivLossOptions().reduction(torch::kSum)),
      nn::BCELoss(nn::BCELossOptions().weight(weight)),
      nn::BCEWithLogitsLoss(nn::BCEWithLogitsLossOptions().weight(weight).pos_weight(weight)),
      nn::MultiLabelSoftMarginLoss(nn::MultiLabelSoftMarginLossOptions().weight(weight)));
  all(labels, nn::NLLLoss(nn::NLLLossOptions().weight(weight)),
      nn::CrossEntropyLoss(nn::CrossEntropyLossOptions().weight(weight).label_smoothing(0.1)),
      nn::MultiMarginLoss(nn::MultiMarginLossOptions().weight(weight)));
}

TEST(StockModules, LayersOfOneInput) {
  expect_all_as_in_fp32(
      {2, 4}, nn::Conv1d(4, 2, 3), nn::ConvTranspose1d(4, 2, 3), nn::BatchNorm1d(4),
      nn::InstanceNorm1d(nn::InstanceNorm1dOptions(4).affine(true).track_running_stats(true)),
      nn::GroupNorm(2, 4), nn::LayerNorm(nn::LayerNormOptions({8})), nn::LocalResponseNorm(2),
      nn::AvgPool1d(2), nn::AdaptiveAvgPool1d(3), nn::MaxPool1d(2), nn::ReflectionPad1d(2),
      nn::Fold(nn::FoldOptions({3, 5}, {2, 2})), nn::PReLU(), nn::Softplus(), nn::Mish(), nn::GLU(),
      nn::CELU(), nn::LogSigmoid(), nn::Softmin(1), nn::Softshrink(0.1));
  const auto bicubic = nn::UpsampleOptions()
                           .scale_factor(std::vector{2.0, 2.0})
                           .mode(torch::kBicubic)
                           .align_corners(true);
  expect_all_as_in_fp32(
      {2, 4, 6}, nn::Conv2d(nn::Conv2dOptions(4, 2, 3).padding(1).padding_mode(torch::kCircular)),
      nn::ConvTranspose2d(4, 2, 3), nn::BatchNorm2d(4), nn::CrossMapLRN2d(3), nn::LPPool2d(2, 2),
      nn::AdaptiveMaxPool2d(2), nn::Unfold(2), nn::PixelShuffle(2), nn::ReplicationPad2d(1),
      nn::Upsample(bicubic), nn::Softmax2d());
  expect_all_as_in_fp32({2, 2, 4, 4}, nn::Conv3d(2, 2, 3), nn::ConvTranspose3d(2, 2, 3),
                        nn::BatchNorm3d(2), nn::AvgPool3d(2), nn::MaxPool3d(2),
                        nn::AdaptiveAvgPool3d(2), nn::ReflectionPad3d(1));
}

}  // namespace
}  // namespace ampengine::test
