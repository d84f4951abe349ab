#include <ampengine/ops/rotary.h>
#include <ampengine/ops/swiglu.h>

#include "model/model.h"

namespace gpt {
namespace {

struct LlamaAttention : torch::nn::Module {
  LlamaAttention(const Shape& shape, const LlamaShape& llama)
      : head_width(llama.head_width), dropout(shape.dropout) {
    const auto linear = [&](const char* name, std::int64_t in, std::int64_t out) {
      return register_module(name, std::make_shared<Linear>(in, out, shape.bias));
    };
    q_proj = linear("q_proj", shape.width, shape.heads * head_width);
    k_proj = linear("k_proj", shape.width, llama.key_value_heads * head_width);
    v_proj = linear("v_proj", shape.width, llama.key_value_heads * head_width);
    o_proj = linear("o_proj", shape.heads * head_width, shape.width);
  }

  [[nodiscard]] torch::Tensor forward(const torch::Tensor& x, const Positions& positions) const {
    const auto heads = [&](const Linear& layer) {
      return layer.forward(x).unflatten(2, {-1, head_width}).transpose(1, 2);
    };
    const torch::Tensor query = ampengine::rotary(heads(*q_proj), positions.cos, positions.sin);
    const torch::Tensor key = ampengine::rotary(heads(*k_proj), positions.cos, positions.sin);
    return o_proj->forward(
        attend(query, key, heads(*v_proj), is_training() ? dropout : 0, positions));
  }

  std::int64_t head_width;
  double dropout;
  std::shared_ptr<Linear> q_proj, k_proj, v_proj, o_proj;
};

struct LlamaMlp : torch::nn::Module {
  LlamaMlp(const Shape& shape, const LlamaShape& llama) {
    const auto linear = [&](const char* name, std::int64_t in, std::int64_t out) {
      return register_module(name, std::make_shared<Linear>(in, out, llama.mlp_bias));
    };
    gate_proj = linear("gate_proj", shape.width, llama.mlp_width);
    up_proj = linear("up_proj", shape.width, llama.mlp_width);
    down_proj = linear("down_proj", llama.mlp_width, shape.width);
  }

  [[nodiscard]] torch::Tensor forward(const torch::Tensor& x) const {
    const torch::Tensor gate = gate_proj->forward(x);
    return down_proj->forward(ampengine::swiglu(gate, up_proj->forward(x)));
  }

  std::shared_ptr<Linear> gate_proj, up_proj, down_proj;
};

struct LlamaBlock : Block {
  LlamaBlock(const Shape& shape, const LlamaShape& llama)
      : attention_norm(register_module("input_layernorm", std::make_shared<Norm>(shape))),
        attention(register_module("self_attn", std::make_shared<LlamaAttention>(shape, llama))),
        mlp_norm(register_module("post_attention_layernorm", std::make_shared<Norm>(shape))),
        mlp(register_module("mlp", std::make_shared<LlamaMlp>(shape, llama))) {}

  [[nodiscard]] Residual add_to(Residual x, const Positions& positions) const override {
    x.branch = attention->forward(attention_norm->forward(x), positions);
    x.branch = mlp->forward(mlp_norm->forward(x));
    return x;
  }

  std::shared_ptr<Norm> attention_norm;
  std::shared_ptr<LlamaAttention> attention;
  std::shared_ptr<Norm> mlp_norm;
  std::shared_ptr<LlamaMlp> mlp;
};

class Llama : public LanguageModel {
 public:
  Llama(const Shape& shape, const LlamaShape& llama)
      : LanguageModel(shape),
        padding_id_(llama.padding_id),
        frequencies_(register_buffer("frequencies", torch::tensor(llama.frequencies))) {
    embedding_ = register_module("embed_tokens", std::make_shared<torch::nn::Module>())
                     ->register_parameter("weight", torch::empty({shape.vocabulary, shape.width}));
    register_module("layers", blocks_);
    for (std::int64_t i = 0; i < shape.layers; ++i)
      blocks_->push_back(std::make_shared<LlamaBlock>(shape, llama));
    add_output("norm");
  }

 protected:
  // Attention sees only the distance between two positions, so a packed sample may start anywhere.
  torch::Tensor embed(const torch::Tensor& tokens, Positions& positions) override {
    const torch::Tensor angles =
        torch::arange(positions.past, positions.past + tokens.size(1), frequencies_.options())
            .unsqueeze(1) *
        frequencies_;
    positions.cos = angles.cos();
    positions.sin = angles.sin();
    return look_up(embedding_, shape_.width, tokens, padding_id_);
  }

 private:
  std::int64_t padding_id_;
  torch::Tensor frequencies_;
};

}  // namespace

Model make_llama(const Shape& shape) {
  TORCH_CHECK(shape.llama.has_value(), "make_llama: the shape is GPT-2's");
  return std::make_shared<Llama>(shape, shape.llama.value_or(LlamaShape()));
}

}  // namespace gpt
