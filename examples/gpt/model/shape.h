#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace gpt {

/// What a Llama has beyond the sizes that it shares with GPT-2.
struct LlamaShape {
  std::int64_t key_value_heads = 0;
  std::int64_t head_width = 0;
  std::int64_t mlp_width = 0;
  bool mlp_bias = false;
  double norm_eps = 1e-6;
  /// The rotary embedding's angle at position 1, for each pair in a head.
  std::vector<float> frequencies = {};
  /// This token's embedding gets no gradient from being looked up.
  std::int64_t padding_id = -1;
};

struct Shape {
  std::int64_t layers = 0;
  std::int64_t heads = 0;
  std::int64_t width = 0;
  std::int64_t context = 0;
  std::int64_t vocabulary = 0;           ///< In a preset, the least; the text may need more.
  bool bias = false;                     ///< In a Llama, of the attention's layers.
  double dropout = 0;                    ///< In a Llama, of the attention's weights alone.
  bool tied = true;                      ///< Whether the output projection is the token embedding.
  std::optional<LlamaShape> llama = {};  ///< Unset: GPT-2.
};

inline constexpr std::int64_t kLargestLoraRank = 1024;

struct LoraShape {
  std::int64_t rank = 0;
  double alpha = 0;
  /// The layers that get an adapter, by the last part of their names. Empty: all in the blocks.
  std::set<std::string> targets = {};
};

}  // namespace gpt
