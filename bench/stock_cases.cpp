// The GPT step of python_peer.py, as it is written with LibTorch alone.
#include <torch/nn.h>
#include <torch/optim/adamw.h>

#include <cmath>
#include <optional>

#include "cases.h"
#include "stock_autocast.h"

namespace bench {
namespace {

namespace nn = torch::nn;

/// Its layers are functions of a list of parameters: `nn::Linear` is slower than `torch::linear`,
/// and `nn::LayerNorm` cannot go without a bias.
class StockGpt {
 public:
  StockGpt(const Json& shape, torch::Device device)
      : device_(device),
        width_(shape.at("width")),
        heads_(shape.at("heads")),
        bias_(shape.at("bias")),
        dropout_(shape.at("dropout")) {
    words_ = add(torch::randn({shape.at("vocabulary").get<std::int64_t>(), width_}) * 0.02);
    places_ = add(torch::randn({shape.at("context").get<std::int64_t>(), width_}) * 0.02);
    const int layers = shape.at("layers");
    const double into_stream = 0.02 / std::sqrt(2 * layers);
    for (int i = 0; i < layers; ++i) {
      blocks_.push_back({.first_norm = layer(torch::ones(width_)),
                         .qkv = layer(torch::randn({3 * width_, width_}) * 0.02),
                         .mix = layer(torch::randn({width_, width_}) * into_stream),
                         .second_norm = layer(torch::ones(width_)),
                         .up = layer(torch::randn({4 * width_, width_}) * 0.02),
                         .down = layer(torch::randn({width_, 4 * width_}) * into_stream)});
    }
    last_norm_ = layer(torch::ones(width_));
  }

  [[nodiscard]] torch::Tensor loss(const torch::Tensor& tokens,
                                   const torch::Tensor& targets) const {
    torch::Tensor x = drop(torch::embedding(words_, tokens) + places_);
    for (const Block& block : blocks_) {
      const auto qkv =
          linear(block.qkv, norm(block.first_norm, x)).unflatten(2, {3, heads_, -1}).unbind(2);
      const torch::Tensor mixed = torch::scaled_dot_product_attention(
          qkv[0].transpose(1, 2), qkv[1].transpose(1, 2), qkv[2].transpose(1, 2), {}, dropout_,
          /*is_causal=*/true);
      x = x + drop(linear(block.mix, mixed.transpose(1, 2).flatten(2)));
      x = x + drop(linear(block.down,
                          torch::gelu(linear(block.up, norm(block.second_norm, x)), "tanh")));
    }
    return torch::cross_entropy_loss(torch::linear(norm(last_norm_, x), words_).flatten(0, 1),
                                     targets.flatten());
  }

  [[nodiscard]] const std::vector<torch::Tensor>& parameters() const { return parameters_; }

 private:
  struct Layer {
    torch::Tensor weight, bias;
  };
  struct Block {
    Layer first_norm, qkv, mix, second_norm, up, down;
  };

  torch::Tensor add(const torch::Tensor& values) {
    return parameters_.emplace_back(values.to(device_).requires_grad_());
  }
  Layer layer(const torch::Tensor& weight) {
    return {.weight = add(weight),
            .bias = bias_ ? add(torch::zeros(weight.size(0))) : torch::Tensor()};
  }
  static torch::Tensor linear(const Layer& layer, const torch::Tensor& x) {
    return torch::linear(x, layer.weight, layer.bias);
  }
  [[nodiscard]] torch::Tensor norm(const Layer& layer, const torch::Tensor& x) const {
    return torch::layer_norm(x, {width_}, layer.weight, layer.bias);
  }
  [[nodiscard]] torch::Tensor drop(const torch::Tensor& x) const {
    return torch::dropout(x, dropout_, /*train=*/true);
  }

  torch::Device device_;
  std::int64_t width_;
  std::int64_t heads_;
  bool bias_;
  double dropout_;
  std::vector<torch::Tensor> parameters_;
  torch::Tensor words_;
  torch::Tensor places_;
  std::vector<Block> blocks_;
  Layer last_norm_;
};

}  // namespace

Work stock_gpt_step(const Json& spec, torch::Device device) {
  const Json& shape = spec.at("shape");
  const StockGpt net(shape, device);
  const auto adamw = std::make_shared<torch::optim::AdamW>(
      net.parameters(), torch::optim::AdamWOptions(1e-5).weight_decay(0.1));
  const std::int64_t words = shape.at("vocabulary");
  const torch::Tensor text = torch::randint(words, {2, spec.at("batch").get<std::int64_t>(),
                                                    shape.at("context").get<std::int64_t>()})
                                 .to(device);
  const torch::Dtype dtype = dtype_of(spec);
  return [=] {
    adamw->zero_grad();
    std::optional<StockAutocast> scope;
    if (dtype != torch::kFloat32) scope.emplace(device, dtype);
    torch::Tensor loss = net.loss(text[0], text[1]);
    scope.reset();
    loss.backward();
    nn::utils::clip_grad_norm_(net.parameters(), 1);
    adamw->step();
    return loss;
  };
}

}  // namespace bench
