#include <cmath>

#include "ampengine/lm/model/model.h"
#include "ampengine/ops/dropout.h"
#include "ampengine/ops/gelu.h"

namespace ampengine::lm {
namespace {

constexpr double kInitStd = 0.02;

std::shared_ptr<Linear> random_linear(const Shape& shape, std::int64_t in, std::int64_t out,
                                      double deviation) {
  auto layer = std::make_shared<Linear>(in, out, shape.bias);
  layer->weight.detach().normal_().mul_(deviation);
  return layer;
}

std::shared_ptr<Linear> from_stream(const Shape& shape, std::int64_t out) {
  return random_linear(shape, shape.width, out, kInitStd);
}

/// Starts smaller in a deeper model, as two of these a layer add up in the residual stream.
std::shared_ptr<Linear> into_stream(const Shape& shape, std::int64_t in) {
  return random_linear(shape, in, shape.width,
                       kInitStd / std::sqrt(2 * static_cast<double>(shape.layers)));
}

struct Gpt2Attention : torch::nn::Module {
  explicit Gpt2Attention(const Shape& shape)
      : heads(shape.heads),
        dropout(shape.dropout),
        c_attn(register_module("c_attn", from_stream(shape, 3 * shape.width))),
        c_proj(register_module("c_proj", into_stream(shape, shape.width))) {}

  [[nodiscard]] torch::Tensor forward(const torch::Tensor& x, const Positions& positions) const {
    const torch::Tensor joined = c_attn->forward(x).view({x.size(0), x.size(1), 3, heads, -1});
    std::vector<torch::Tensor> qkv = joined.unbind(2);
    for (torch::Tensor& part : qkv) part = part.transpose(1, 2);
    return c_proj->forward(attend(qkv[0], qkv[1], qkv[2], is_training() ? dropout : 0, positions));
  }

  std::int64_t heads;
  double dropout;
  std::shared_ptr<Linear> c_attn;
  std::shared_ptr<Linear> c_proj;
};

struct Gpt2Mlp : torch::nn::Module {
  explicit Gpt2Mlp(const Shape& shape)
      : c_fc(register_module("c_fc", from_stream(shape, 4 * shape.width))),
        c_proj(register_module("c_proj", into_stream(shape, 4 * shape.width))) {}

  [[nodiscard]] torch::Tensor forward(const torch::Tensor& x) const {
    return c_proj->forward(c_fc->lora_a.defined() || is_quantized(c_fc->weight)
                               ? ampengine::gelu_tanh(c_fc->forward(x))
                               : ampengine::linear_gelu(x, c_fc->weight, c_fc->bias));
  }

  std::shared_ptr<Linear> c_fc;
  std::shared_ptr<Linear> c_proj;
};

struct Gpt2Block : Block {
  explicit Gpt2Block(const Shape& shape)
      : dropout(shape.dropout),
        ln_1(register_module("ln_1", std::make_shared<Norm>(shape))),
        attn(register_module("attn", std::make_shared<Gpt2Attention>(shape))),
        ln_2(register_module("ln_2", std::make_shared<Norm>(shape))),
        mlp(register_module("mlp", std::make_shared<Gpt2Mlp>(shape))) {}

  [[nodiscard]] Residual add_to(Residual x, const Positions& positions) const override {
    x.branch =
        ampengine::dropout(attn->forward(ln_1->forward(x), positions), dropout, is_training());
    x.branch = ampengine::dropout(mlp->forward(ln_2->forward(x)), dropout, is_training());
    return x;
  }

  double dropout;
  std::shared_ptr<Norm> ln_1;
  std::shared_ptr<Gpt2Attention> attn;
  std::shared_ptr<Norm> ln_2;
  std::shared_ptr<Gpt2Mlp> mlp;
};

class Gpt2 : public LanguageModel {
 public:
  explicit Gpt2(const Shape& shape) : LanguageModel(shape) {
    embedding_ =
        register_module("wte", torch::nn::Embedding(shape.vocabulary, shape.width))->weight;
    places_ = register_module("wpe", torch::nn::Embedding(shape.context, shape.width))->weight;
    embedding_.detach().mul_(kInitStd);
    places_.detach().mul_(kInitStd);
    register_module("h", blocks_);
    for (std::int64_t i = 0; i < shape.layers; ++i)
      blocks_->push_back(std::make_shared<Gpt2Block>(shape));
    add_output("ln_f");
  }

 protected:
  torch::Tensor embed(const torch::Tensor& tokens, Positions& positions) override {
    const std::int64_t time = tokens.size(1);
    // Each packed sample starts at position 0.
    const torch::Tensor places =
        positions.documents.defined()
            ? torch::embedding(places_, torch::arange(time, tokens.options()) - positions.documents)
            : places_.narrow(0, positions.past, time);
    return ampengine::dropout(look_up(embedding_, shape_.width, tokens) + places, shape_.dropout,
                              is_training());
  }

 private:
  torch::Tensor places_;
};

}  // namespace

Model make_gpt2(const Shape& shape) { return std::make_shared<Gpt2>(shape); }

}  // namespace ampengine::lm
