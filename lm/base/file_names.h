// The files of a model's folder, as Hugging Face names them.
#pragma once

#include <array>

namespace ampengine::lm {

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kGenerationFile = "generation_config.json";
inline constexpr const char* kWeightsFile = "model.safetensors";
/// In place of the weights, it says which shard holds each.
inline constexpr const char* kShardIndexFile = "model.safetensors.index.json";

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";

inline constexpr const char* kTokenizerFile = "tokenizer.json";
inline constexpr const char* kVocabularyFile = "vocab.json";
inline constexpr const char* kMergesFile = "merges.txt";
inline constexpr const char* kTokenizerConfigFile = "tokenizer_config.json";
inline constexpr const char* kSpecialTokensFile = "special_tokens_map.json";
inline constexpr const char* kAddedTokensFile = "added_tokens.json";
inline constexpr const char* kChatTemplateFile = "chat_template.jinja";
inline constexpr const char* kToolTemplateFile = "additional_chat_templates/tool_use.jinja";
/// Only passed on, for llama.cpp's converter.
inline constexpr const char* kSentencePieceFile = "tokenizer.model";
/// A folder needs the first, or else the next two.
inline constexpr std::array kTokenizerFiles = {
    kTokenizerFile,       kVocabularyFile,    kMergesFile,
    kTokenizerConfigFile, kSpecialTokensFile, kAddedTokensFile,
    kChatTemplateFile,    kToolTemplateFile,  kSentencePieceFile};
/// The tokenizer of a model that was trained from scratch.
inline constexpr const char* kSymbolsFile = "symbols.json";

}  // namespace ampengine::lm
