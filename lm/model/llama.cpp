#include "ampengine/lm/model/model.h"
#include "ampengine/ops/norm.h"
#include "ampengine/ops/rotary.h"
#include "ampengine/ops/swiglu.h"

namespace ampengine::lm {
namespace {

/// Qwen3's RMS norm of each head. Its name keeps it fp32 among 16-bit weights.
struct HeadNorm : torch::nn::Module {
  explicit HeadNorm(const LlamaShape& llama)
      : eps(llama.norm_eps), weight(register_parameter("weight", torch::ones(llama.head_width))) {}

  double eps;
  torch::Tensor weight;
};

struct LlamaAttention : torch::nn::Module {
  LlamaAttention(const Shape& shape, const LlamaShape& llama, const BlockShape& its_block)
      : head_width(llama.head_width), dropout(shape.dropout), block(its_block) {
    const auto linear = [&](const char* name, std::int64_t heads) {
      return register_module(name,
                             std::make_shared<Linear>(shape.width, heads * head_width, shape.bias));
    };
    q_proj = linear("q_proj", shape.heads);
    k_proj = linear("k_proj", llama.key_value_heads);
    v_proj = linear("v_proj", llama.key_value_heads);
    o_proj = register_module("o_proj", std::make_shared<Linear>(shape.heads * head_width,
                                                                shape.width, llama.output_bias));
    if (!llama.head_norm) return;
    q_norm = register_module("q_norm", std::make_shared<HeadNorm>(llama));
    k_norm = register_module("k_norm", std::make_shared<HeadNorm>(llama));
  }

  [[nodiscard]] torch::Tensor forward(const torch::Tensor& x, const Positions& positions) const {
    // From (batch, time, width) to (batch, heads, time, head width).
    const auto heads = [&](const Linear& layer, const HeadNorm* norm, bool rotates) {
      torch::Tensor y = layer.forward(x).unflatten(2, {-1, head_width});
      if (norm != nullptr) y = ampengine::rms_norm(y, norm->weight, norm->eps);
      y = y.transpose(1, 2);
      return rotates ? ampengine::rotary(y, positions.cos, positions.sin) : y;
    };
    const torch::Tensor query = heads(*q_proj, q_norm.get(), block.rotates);
    const torch::Tensor key = heads(*k_proj, k_norm.get(), block.rotates);
    return o_proj->forward(attend(query, key, heads(*v_proj, nullptr, false),
                                  is_training() ? dropout : 0, positions, block.window));
  }

  std::int64_t head_width;
  double dropout;
  BlockShape block;
  std::shared_ptr<Linear> q_proj, k_proj, v_proj, o_proj;
  std::shared_ptr<HeadNorm> q_norm, k_norm;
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
  LlamaBlock(const Shape& shape, const LlamaShape& llama, const BlockShape& block)
      : attention_norm(register_module("input_layernorm", std::make_shared<Norm>(shape))),
        attention(
            register_module("self_attn", std::make_shared<LlamaAttention>(shape, llama, block))),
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
    std::vector<BlockShape> blocks = llama.blocks;
    blocks.resize(static_cast<std::size_t>(shape.layers));
    for (const BlockShape& block : blocks)
      blocks_->push_back(std::make_shared<LlamaBlock>(shape, llama, block));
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
  if (!shape.llama) throw std::invalid_argument("make_llama: the shape is GPT-2's; set its llama");
  return std::make_shared<Llama>(shape, *shape.llama);
}

}  // namespace ampengine::lm
