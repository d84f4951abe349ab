// config.json, to and from a `Shape`.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/file_names.h"
#include "config/model_folder.h"
#include "config/settings.h"

namespace ampengine::lm {
namespace {

constexpr std::int64_t kMostLayers = 1 << 10;
constexpr std::int64_t kMostHeads = 1 << 10;
constexpr std::int64_t kWidest = 1 << 16;
constexpr std::int64_t kLongest = 1 << 24;

/// What must hold for the library's GPT-2 to be the folder's.
Json gpt2_options() {
  return {{"layer_norm_epsilon", 1e-5},
          {"scale_attn_weights", true},
          {"scale_attn_by_inverse_layer_idx", false},
          {"add_cross_attention", false}};
}

Shape gpt2_shape(const Config& config) {
  config.require(gpt2_options());
  if (field(config.json, "activation_function") != "gelu_pytorch_tanh")
    config.require({{"activation_function", "gelu_new"}});
  Shape shape{.layers = config.size("n_layer", kMostLayers),
              .heads = config.size("n_head", kMostHeads),
              .width = config.size("n_embd", kWidest),
              .context = config.size("n_positions", kLongest),
              .vocabulary = config.size("vocab_size", kLargestVocabulary),
              .bias = config.json.value("bias", true),
              .tied = config.json.value("tie_word_embeddings", true)};
  if (shape.width % shape.heads != 0) config.refuse("n_head", "a divisor of n_embd");
  config.require({{"n_inner", 4 * shape.width}});
  return shape;
}

std::vector<float> rotary_frequencies(const Config& config, std::int64_t head_width) {
  // transformers 5 gathers under rope_parameters what earlier versions spread over the others.
  // Where a config has both, it takes rope_scaling alone.
  Json json = {{"rope_theta", field(config.json, "rope_theta")}};
  const Json& scaling = field(config.json, "rope_scaling");
  const Json& given = scaling.empty() ? field(config.json, "rope_parameters") : scaling;
  if (!given.is_null()) json.update(given);
  if (!json.contains("rope_type")) json["rope_type"] = json.value("type", "default");
  const Config rope{.file = config.file, .json = json};
  const std::string type = json.at("rope_type");
  if (type != "default" && type != "linear" && type != "llama3")
    rope.refuse("rope_type", "default, linear or llama3");
  rope.require({{"partial_rotary_factor", 1}});

  std::vector<float> frequencies;
  for (std::int64_t i = 0; i < head_width; i += 2) {
    const double plain = std::pow(rope.positive("rope_theta", 10000),
                                  -static_cast<double>(i) / static_cast<double>(head_width));
    double kept = type == "linear" ? 0 : 1;  // the share of the frequency that is not slowed down
    if (type == "llama3") {
      const double turns =
          rope.positive("original_max_position_embeddings") * plain / (2 * std::numbers::pi);
      const double low = rope.positive("low_freq_factor");
      const double high = rope.positive("high_freq_factor");
      kept = turns >= high ? 1 : turns <= low ? 0 : (turns - low) / (high - low);
    }
    const double factor = type == "default" ? 1 : rope.positive("factor");
    frequencies.push_back(static_cast<float>(plain * (kept + (1 - kept) / factor)));
  }
  return frequencies;
}

/// For each architecture that is a setting of Llama's decoder, where its defaults in transformers
/// differ from Llama's.
Json decoder_defaults() {
  const Json qwen = {
      {"num_key_value_heads", 32}, {"max_position_embeddings", 32768}, {"sliding_window", 4096}};
  Json all = {
      {"llama", Json::object()},
      {"mistral",
       {{"num_key_value_heads", 8}, {"max_position_embeddings", 131072}, {"sliding_window", 4096}}},
      {"qwen2", qwen},
      {"qwen3", qwen},
      {"smollm3",
       {{"num_key_value_heads", 4},
        {"max_position_embeddings", 32768},
        {"rope_theta", 2e6},
        {"tie_word_embeddings", true}}}};
  all["qwen3"]["head_dim"] = 128;
  return all;
}

BlockShape block_shape(const Config& config, const std::string& type, std::size_t layer) {
  const Json& json = config.json;
  const bool uses_window = field(json, "use_sliding_window") == true;
  BlockShape block;
  bool slides = type == "mistral";
  if (type == "smollm3") {
    const Json& rotating = field(json, "no_rope_layers");  // despite its name
    const auto interval = config.size("no_rope_layer_interval", kMostLayers, 4);
    block.rotates = rotating.is_null() ? (layer + 1) % interval != 0 : rotating.at(layer) != 0;
    slides = uses_window && !block.rotates;
  } else if (type.starts_with("qwen")) {
    if (!uses_window) return block;
    slides = layer >= json.value("max_window_layers", 28U);
  }
  if (const Json& kinds = field(json, "layer_types"); !kinds.is_null() && type != "llama") {
    slides = kinds.at(layer) == "sliding_attention";
    if (!slides && kinds.at(layer) != "full_attention")
      config.refuse("layer_types", "full_attention or sliding_attention");
  }
  if (slides && !field(json, "sliding_window").is_null())
    block.window = config.size("sliding_window", kLongest);
  return block;
}

Shape llama_shape(const Config& config, const std::string& type) {
  config.require(
      {{"hidden_act", "silu"}, {"partial_rotary_factor", 1}, {"rope_interleaved", false}});
  if (type == "llama") config.require({{"sliding_window", nullptr}});
  const bool bias =
      type != "qwen2" && type != "mistral" && config.json.value("attention_bias", false);
  Shape shape{.layers = config.size("num_hidden_layers", kMostLayers),
              .heads = config.size("num_attention_heads", kMostHeads),
              .width = config.size("hidden_size", kWidest),
              .context = config.size("max_position_embeddings", kLongest, 2048),
              .vocabulary = config.size("vocab_size", kLargestVocabulary),
              .bias = bias || type == "qwen2",
              .dropout = config.probability("attention_dropout"),
              .tied = config.json.value("tie_word_embeddings", false)};
  LlamaShape& llama = shape.llama.emplace(LlamaShape{
      .key_value_heads = config.size("num_key_value_heads", kMostHeads, shape.heads),
      .head_width = config.size("head_dim", kWidest, shape.width / shape.heads),
      .mlp_width = config.size("intermediate_size", 16 * kWidest),
      .output_bias = bias,
      .mlp_bias = (type == "llama" || type == "smollm3") && config.json.value("mlp_bias", false),
      .head_norm = type == "qwen3",
      .norm_eps = config.positive("rms_norm_eps", 1e-6)});
  if (shape.heads % llama.key_value_heads != 0)
    config.refuse("num_key_value_heads", "a divisor of num_attention_heads");
  if (llama.head_width % 2 != 0) config.refuse("head_dim", "heads of an even width");
  while (std::ssize(llama.blocks) < shape.layers)
    llama.blocks.push_back(block_shape(config, type, llama.blocks.size()));
  llama.frequencies = rotary_frequencies(config, llama.head_width);
  if (const Json& padding = field(config.json, "pad_token_id"); padding.is_number_integer())
    llama.padding_id = padding.get<std::int64_t>() + (padding < 0 ? shape.vocabulary : 0);
  return shape;
}

}  // namespace

Shape read_config(const std::filesystem::path& folder, bool as_undated_run) {
  const std::filesystem::path file = folder / kConfigFile;
  return read_json(file, [&](const Json& json) {
    const Config config{.file = file, .json = json};
    const std::string type = json.value("model_type", "gpt2");
    Json whole = field(decoder_defaults(), type);
    if (type != "gpt2" && whole.is_null()) {
      config.refuse("model_type",
                    "gpt2, llama, mistral, qwen2, qwen3 or smollm3. Its Python module trains any "
                    "model of transformers: see docs/python.md");
    }
    config.require({{"quantization_config", nullptr}, {"auto_map", nullptr}, {"is_causal", true}});
    whole.update(json);
    if (Json rope = field(json, "rope_parameters"); as_undated_run && rope.is_object()) {
      // Those runs took rope_scaling as an addition to rope_parameters.
      if (field(json, "rope_scaling").is_object()) rope.update(json.at("rope_scaling"));
      whole["rope_scaling"] = rope;
    }
    return type == "gpt2" ? gpt2_shape(config) : llama_shape({.file = file, .json = whole}, type);
  });
}

void write_config(const std::filesystem::path& folder, const Shape& shape,
                  const std::optional<std::filesystem::path>& source) {
  Json config = source ? read_json_if_present(*source / kConfigFile) : Json::object();
  config.erase("torch_dtype");
  config.update({{"dtype", "float32"}, {"tie_word_embeddings", shape.tied}});
  if (shape.llama) {
    config["attention_dropout"] = shape.dropout;
  } else {
    config.update(gpt2_options());
    config.update({{"model_type", "gpt2"},
                   {"architectures", {"GPT2LMHeadModel"}},
                   {"activation_function", "gelu_new"},
                   {"n_layer", shape.layers},
                   {"n_head", shape.heads},
                   {"n_embd", shape.width},
                   {"n_positions", shape.context},
                   {"vocab_size", shape.vocabulary},
                   {"bias", shape.bias},
                   {"attn_pdrop", shape.dropout},
                   {"embd_pdrop", shape.dropout},
                   {"resid_pdrop", shape.dropout}});
  }
  write_json(folder / kConfigFile, config);
}

}  // namespace ampengine::lm
