#include "model/model.h"

#include <ampengine/amp/checkpoint.h>
#include <ampengine/ops/attention.h>
#include <ampengine/ops/dropout.h>
#include <ampengine/ops/gelu.h>
#include <ampengine/ops/norm.h>

#include <cmath>

namespace gpt {
namespace {

/// The residual stream. The last branch waits for the next norm, whose kernel also adds it.
struct Residual {
  torch::Tensor sum;
  torch::Tensor branch = {};
};

}  // namespace

/// LibTorch's LayerNorm module cannot go without a bias. Its name keeps it fp32 among 16-bit
/// weights.
struct Norm : torch::nn::Module {
  explicit Norm(const Shape& shape)
      : weight(register_parameter("weight", torch::ones(shape.width))),
        bias(shape.bias ? register_parameter("bias", torch::zeros(shape.width)) : torch::Tensor()) {
  }

  [[nodiscard]] torch::Tensor forward(Residual& x) const {
    if (!x.branch.defined()) return ampengine::layer_norm(x.sum, weight, bias);
    const auto [sum, normed] = ampengine::add_layer_norm(x.sum, x.branch, weight, bias);
    x = {sum};
    return normed;
  }

  torch::Tensor weight;
  torch::Tensor bias;
};

namespace {

constexpr double kInitStd = 0.02;

struct Projection : torch::nn::Module {
  Projection(std::int64_t in, std::int64_t out, bool with_bias, double deviation)
      : weight(register_parameter("weight", torch::randn({out, in}) * deviation)),
        bias(with_bias ? register_parameter("bias", torch::zeros(out)) : torch::Tensor()) {}

  [[nodiscard]] torch::Tensor forward(const torch::Tensor& x) const {
    return torch::linear(x, weight, bias);
  }

  torch::Tensor weight;
  torch::Tensor bias;
};

std::shared_ptr<Projection> from_stream(const Shape& shape, std::int64_t out) {
  return std::make_shared<Projection>(shape.width, out, shape.bias, kInitStd);
}

/// Starts smaller in a deeper model, as two of these a layer add up in the residual stream.
std::shared_ptr<Projection> into_stream(const Shape& shape, std::int64_t in) {
  const double deviation = kInitStd / std::sqrt(2 * static_cast<double>(shape.layers));
  return std::make_shared<Projection>(in, shape.width, shape.bias, deviation);
}

/// One layer's part of a `KeyValueCache`.
struct CachedLayer {
  /// Appends these keys and values, and returns all so far.
  [[nodiscard]] torch::Tensor extend(const torch::Tensor& fresh) const {
    if (!stored->defined())
      *stored = fresh.new_empty({2, fresh.size(1), fresh.size(2), context, fresh.size(4)});
    stored->narrow(3, length, fresh.size(3)).copy_(fresh);
    return stored->narrow(3, 0, length + fresh.size(3));
  }

  torch::Tensor* stored = nullptr;  ///< Null: there is no cache.
  std::int64_t length = 0;
  std::int64_t context = 0;
};

struct Attention : torch::nn::Module {
  explicit Attention(const Shape& shape)
      : heads(shape.heads),
        dropout(shape.dropout),
        c_attn(register_module("c_attn", from_stream(shape, 3 * shape.width))),
        c_proj(register_module("c_proj", into_stream(shape, shape.width))) {}

  [[nodiscard]] torch::Tensor forward(const torch::Tensor& x, const CachedLayer& cache) const {
    const torch::Tensor joined = c_attn->forward(x).view({x.size(0), x.size(1), 3, heads, -1});
    std::vector<torch::Tensor> qkv = joined.unbind(2);
    for (torch::Tensor& part : qkv) part = part.transpose(1, 2);
    if (cache.stored != nullptr) {
      const torch::Tensor all = cache.extend(torch::stack({qkv[1], qkv[2]}));
      qkv = {qkv[0], all[0], all[1]};
    }
    const torch::Tensor mixed =
        ampengine::causal_attention(qkv[0], qkv[1], qkv[2], is_training() ? dropout : 0);
    return c_proj->forward(mixed.transpose(1, 2).flatten(2));
  }

  std::int64_t heads;
  double dropout;
  std::shared_ptr<Projection> c_attn;
  std::shared_ptr<Projection> c_proj;
};

struct Mlp : torch::nn::Module {
  explicit Mlp(const Shape& shape)
      : c_fc(register_module("c_fc", from_stream(shape, 4 * shape.width))),
        c_proj(register_module("c_proj", into_stream(shape, 4 * shape.width))) {}

  [[nodiscard]] torch::Tensor forward(const torch::Tensor& x) const {
    return c_proj->forward(ampengine::linear_gelu(x, c_fc->weight, c_fc->bias));
  }

  std::shared_ptr<Projection> c_fc;
  std::shared_ptr<Projection> c_proj;
};

struct Block : torch::nn::Module {
  explicit Block(const Shape& shape)
      : dropout(shape.dropout),
        ln_1(register_module("ln_1", std::make_shared<Norm>(shape))),
        attn(register_module("attn", std::make_shared<Attention>(shape))),
        ln_2(register_module("ln_2", std::make_shared<Norm>(shape))),
        mlp(register_module("mlp", std::make_shared<Mlp>(shape))) {}

  [[nodiscard]] Residual add_to(Residual x, const CachedLayer& cache) const {
    x.branch = ampengine::dropout(attn->forward(ln_1->forward(x), cache), dropout, is_training());
    x.branch = ampengine::dropout(mlp->forward(ln_2->forward(x)), dropout, is_training());
    return x;
  }
  /// From one tensor to one, so that an activation checkpoint keeps no more.
  [[nodiscard]] torch::Tensor forward(const torch::Tensor& x) const {
    const Residual result = add_to({x}, {});
    return result.sum + result.branch;
  }

  double dropout;
  std::shared_ptr<Norm> ln_1;
  std::shared_ptr<Attention> attn;
  std::shared_ptr<Norm> ln_2;
  std::shared_ptr<Mlp> mlp;
};

}  // namespace

GptImpl::GptImpl(const Shape& shape, bool recompute)
    : dropout_(shape.dropout),
      recompute_(recompute),
      wte_(register_module("wte", torch::nn::Embedding(shape.vocabulary, shape.width))),
      wpe_(register_module("wpe", torch::nn::Embedding(shape.context, shape.width))),
      blocks_(register_module("h", torch::nn::ModuleList())),
      ln_f_(register_module("ln_f", std::make_shared<Norm>(shape))) {
  for (std::int64_t i = 0; i < shape.layers; ++i)
    blocks_->push_back(std::make_shared<Block>(shape));
  const torch::NoGradGuard no_grad;
  wte_->weight.mul_(kInitStd);
  wpe_->weight.mul_(kInitStd);
}

torch::Tensor GptImpl::forward(const torch::Tensor& tokens, KeyValueCache* cache) {
  const std::int64_t past = cache != nullptr ? cache->length : 0;
  Residual x{ampengine::dropout(wte_(tokens) + wpe_->weight.narrow(0, past, tokens.size(1)),
                                dropout_, is_training())};
  if (cache != nullptr) {
    cache->layers.resize(blocks_->size());
    cache->length += tokens.size(1);
  }
  for (std::size_t i = 0; i < blocks_->size(); ++i) {
    const Block& block = blocks_->at<Block>(i);
    if (cache != nullptr) {
      x = block.add_to(x, {.stored = &cache->layers[i], .length = past, .context = context()});
    } else if (recompute_) {
      x = {ampengine::checkpoint(block, /*activation_offload=*/false, x.sum)};
    } else {
      x = block.add_to(x, {});
    }
  }
  return ln_f_->forward(x);
}

std::vector<ampengine::ParamGroup> GptImpl::groups(double weight_decay, bool muon) const {
  std::vector<ampengine::ParamGroup> groups = {{.config = {.weight_decay = weight_decay}},
                                               {.config = {.weight_decay = 0.0}}};
  if (muon) groups.push_back({.config = {.weight_decay = weight_decay, .use_muon = true}});
  for (const torch::Tensor& parameter : parameters()) {
    const bool embeds = parameter.is_same(wte_->weight) || parameter.is_same(wpe_->weight);
    const std::size_t matrices = muon && !embeds ? 2 : 0;
    groups[parameter.dim() >= 2 ? matrices : 1].params.push_back(parameter);
  }
  return groups;
}

}  // namespace gpt
