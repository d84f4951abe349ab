#include "model/model_folder.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "model/file_names.h"
#include "run/json_file.h"
#include "text/tokenizer.h"

namespace gpt {
namespace {

namespace fs = std::filesystem;

/// Reads settings, and refuses those out of range by name.
struct Config {
  [[nodiscard]] std::int64_t size(const char* key, std::int64_t most,
                                  std::int64_t otherwise = 0) const {
    const Json value = field(json, key).is_null() ? Json(otherwise) : json.at(key);
    if (!value.is_number_integer() || value < 1 || value > most)
      refuse(key, "a number from 1 to " + std::to_string(most));
    return value;
  }
  [[nodiscard]] double positive(const char* key, double otherwise = 0) const {
    const Json value = field(json, key).is_null() ? Json(otherwise) : json.at(key);
    if (!value.is_number() || value <= 0) refuse(key, "a number above 0");
    return value;
  }
  void require(const Json& expected) const { require_settings(file, json, expected); }
  [[noreturn]] void refuse(const char* key, const std::string& wanted) const {
    refuse_setting(file, json, key, wanted);
  }

  const fs::path& file;
  const Json& json;
};

constexpr std::int64_t kMostLayers = 1 << 10;
constexpr std::int64_t kMostHeads = 1 << 10;
constexpr std::int64_t kWidest = 1 << 16;
constexpr std::int64_t kLongest = 1 << 24;

/// What must hold for this example's GPT-2 to be the folder's.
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
  Json json = {{"rope_theta", field(config.json, "rope_theta")}};
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    if (!field(config.json, key).is_null()) json.update(config.json.at(key));
  }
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

Shape llama_shape(const Config& config) {
  config.require({{"hidden_act", "silu"},
                  {"partial_rotary_factor", 1},
                  {"rope_interleaved", false},
                  {"sliding_window", nullptr}});
  Shape shape{.layers = config.size("num_hidden_layers", kMostLayers),
              .heads = config.size("num_attention_heads", kMostHeads),
              .width = config.size("hidden_size", kWidest),
              .context = config.size("max_position_embeddings", kLongest, 2048),
              .vocabulary = config.size("vocab_size", kLargestVocabulary),
              .bias = config.json.value("attention_bias", false),
              .dropout = config.json.value("attention_dropout", 0.0),
              .tied = config.json.value("tie_word_embeddings", false)};
  LlamaShape& llama = shape.llama.emplace(
      LlamaShape{.key_value_heads = config.size("num_key_value_heads", kMostHeads, shape.heads),
                 .head_width = config.size("head_dim", kWidest, shape.width / shape.heads),
                 .mlp_width = config.size("intermediate_size", 16 * kWidest),
                 .mlp_bias = config.json.value("mlp_bias", false),
                 .norm_eps = config.positive("rms_norm_eps", 1e-6)});
  if (shape.heads % llama.key_value_heads != 0)
    config.refuse("num_key_value_heads", "a divisor of num_attention_heads");
  if (llama.head_width % 2 != 0) config.refuse("head_dim", "heads of an even width");
  if (shape.dropout < 0 || shape.dropout >= 1) config.refuse("attention_dropout", "a probability");
  llama.frequencies = rotary_frequencies(config, llama.head_width);
  if (const Json& padding = field(config.json, "pad_token_id"); padding.is_number_integer())
    llama.padding_id = padding.get<std::int64_t>() + (padding < 0 ? shape.vocabulary : 0);
  return shape;
}

}  // namespace

Shape read_config(const fs::path& folder) {
  const fs::path file = folder / kConfigFile;
  return read_json(file, [&](const Json& json) {
    const Config config{.file = file, .json = json};
    const Json type = json.value("model_type", Json("gpt2"));
    if (type != "gpt2" && type != "llama") config.refuse("model_type", R"("llama" or "gpt2")");
    config.require({{"quantization_config", nullptr}, {"auto_map", nullptr}, {"is_causal", true}});
    return type == "gpt2" ? gpt2_shape(config) : llama_shape(config);
  });
}

void write_config(const fs::path& folder, const Shape& shape,
                  const std::optional<fs::path>& source) {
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
  if (source && exists(*source / kGenerationFile))
    write_bytes(folder / kGenerationFile, read_bytes(*source / kGenerationFile));
}

std::vector<fs::path> weight_files(const fs::path& folder) {
  const fs::path index = folder / kShardIndexFile;
  if (exists(folder / kWeightsFile) || !exists(index)) return {folder / kWeightsFile};
  return read_json(index, [&](const Json& json) {
    std::set<fs::path> shards;
    for (const Json& entry : json.at("weight_map")) {
      const std::string name = entry;
      const auto is_plain = [](unsigned char c) {
        return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
      };
      if (!name.ends_with(".safetensors") || !std::ranges::all_of(name, is_plain))
        refuse_setting(index, {{"the shard", name}}, "the shard",
                       "a plain name of a safetensors file");
      shards.insert(folder / name);
    }
    return std::vector(shards.begin(), shards.end());
  });
}

AdapterConfig read_adapter_config(const fs::path& folder) {
  const fs::path file = folder / kAdapterConfigFile;
  return read_json(file, [&](const Json& json) {
    const Config config{.file = file, .json = json};
    config.require({{"peft_type", "LORA"}, {"bias", "none"}});
    // PEFT gains options often. Each is off by default, so all others must be off.
    const std::set<std::string> known = {"auto_mapping",
                                         "base_model_name_or_path",
                                         "bias",
                                         "fan_in_fan_out",
                                         "inference_mode",
                                         "init_lora_weights",
                                         "lora_alpha",
                                         "lora_dropout",
                                         "megatron_core",
                                         "peft_type",
                                         "peft_version",
                                         "qalora_group_size",
                                         "r",
                                         "revision",
                                         "target_modules",
                                         "task_type"};
    for (const auto& item : json.items()) {
      if (!known.contains(item.key()) && !item.value().empty() && item.value() != false)
        config.refuse(item.key().c_str(), "plain LoRA");
    }
    // The other ways to start also change the base model.
    if (const Json& start = field(json, "init_lora_weights");
        start.is_string() && start != "gaussian")
      config.refuse("init_lora_weights", "plain LoRA");
    if (!json.at("target_modules").is_array()) config.refuse("target_modules", "a list of names");
    AdapterConfig adapter{.base = json.at("base_model_name_or_path"),
                          .revision = {},
                          .lora = {.rank = config.size("r", kLargestLoraRank),
                                   .alpha = config.positive("lora_alpha")}};
    for (const Json& target : json.at("target_modules")) {
      const std::string name = target;
      adapter.lora.targets.insert(name.substr(name.rfind('.') + 1));
    }
    adapter.dropout = json.value("lora_dropout", 0.0);
    if (field(json, "revision").is_string()) adapter.revision = json.at("revision");
    return adapter;
  });
}

void write_adapter_config(const fs::path& folder, const AdapterConfig& adapter,
                          const Shape& shape) {
  const double alpha = adapter.lora.alpha;
  const bool whole =
      alpha < 1e15 && alpha == std::floor(alpha);  // some readers insist on an integer
  write_json(folder / kAdapterConfigFile,
             {{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", adapter.base},
              {"revision", adapter.revision ? Json(*adapter.revision) : Json()},
              {"r", adapter.lora.rank},
              {"lora_alpha", whole ? Json(static_cast<std::int64_t>(alpha)) : Json(alpha)},
              {"lora_dropout", 0.0},
              {"target_modules", adapter.lora.targets},
              {"bias", "none"},
              {"fan_in_fan_out", !shape.llama},  // GPT-2's matrices are stored as [in, out]
              {"inference_mode", true}});
}

}  // namespace gpt
