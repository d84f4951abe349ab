#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace ampengine::lm {

/// How one block's attention differs from another's.
struct BlockShape {
  bool rotates = true;      ///< Off: it has no position embedding.
  std::int64_t window = 0;  ///< Above 0: a token sees only this many, itself among them.
};

/// Llama's decoder, beyond the sizes that it shares with GPT-2. Qwen2, Qwen3, Mistral and SmolLM3
/// are settings of it.
struct LlamaShape {
  std::int64_t key_value_heads = 0;
  std::int64_t head_width = 0;
  std::int64_t mlp_width = 0;
  bool output_bias = false;  ///< Of the attention's last layer.
  bool mlp_bias = false;
  bool head_norm = false;  ///< Each head's query and key get an RMS norm.
  double norm_eps = 1e-6;
  /// The rotary embedding's angle at position 1, for each pair in a head.
  std::vector<float> frequencies = {};
  /// This token's embedding gets no gradient from being looked up.
  std::int64_t padding_id = -1;
  std::vector<BlockShape> blocks = {};  ///< One for each layer, or none if all have the defaults.
};

struct Shape {
  std::int64_t layers = 0;
  std::int64_t heads = 0;
  std::int64_t width = 0;
  std::int64_t context = 0;
  std::int64_t vocabulary = 0;
  bool bias = false;                     ///< In a Llama, of the queries, keys and values.
  double dropout = 0;                    ///< In a Llama, of the attention's weights alone.
  bool tied = true;                      ///< Whether the output projection is the token embedding.
  std::optional<LlamaShape> llama = {};  ///< Unset: GPT-2.
};

inline constexpr std::int64_t kLargestVocabulary = 1 << 24;
inline constexpr std::int64_t kLargestLoraRank = 1024;

struct LoraShape {
  std::int64_t rank = 0;
  double alpha = 0;  ///< The adapters' scale is `alpha / rank`.
  /// The layers that get an adapter, by the last part of their names. Empty: all in the blocks.
  std::set<std::string> targets = {};
  double dropout = 0;  ///< Of an adapter's input.
};

/// PEFT's adapter_config.json.
struct AdapterConfig {
  std::string base;  ///< A model's name or folder.
  std::optional<std::string> revision;
  LoraShape lora;
};

}  // namespace ampengine::lm
