#include <sstream>

#include "base/file_names.h"
#include "base/json_file.h"
#include "tokenizer/bpe_tokenizer.h"
#include "tokenizer/nfc.h"

namespace ampengine::lm {
namespace {

namespace fs = std::filesystem;

std::pair<std::string, std::string> halves(const std::string& line) {
  std::istringstream words(line);
  std::pair<std::string, std::string> pair;
  if (std::string more; !(words >> pair.first >> pair.second) || words >> more)
    throw std::runtime_error("the tokenizer's merge \"" + excerpt(line) + "\" is not two tokens");
  return pair;
}

/// A stage of tokenizer.json as a list of steps: it may be null, one step, or a sequence of them.
std::vector<Json> steps_of(const Json& stage, const char* list) {
  if (stage.is_null()) return {};
  if (stage.at("type") != "Sequence") return {stage};
  std::vector<Json> steps;
  for (const Json& each : stage.at(list))
    std::ranges::copy(steps_of(each, list), std::back_inserter(steps));
  return steps;
}

/// A special token is given as its text, or as an object that has it.
std::string text_of(const Json& token) { return token.is_object() ? token.at("content") : token; }

void add_token(const fs::path& file, const Json& token, std::int32_t id, TokenizerFiles& files) {
  require_settings(file, token, {{"single_word", false}});
  files.added[token.at("content")] = {
      .id = id,
      .takes_space_before = token.value("lstrip", false),
      .takes_space_after = token.value("rstrip", false),
      .normalized = token.value("normalized", !token.value("special", false))};
}

void read_model(const fs::path& file, const Json& json, BpeModel& model) {
  require_settings(file, json, {{"type", "BPE"}});
  require_settings(file, json,
                   {{"continuing_subword_prefix", ""}, {"dropout", 0}, {"end_of_word_suffix", ""}});
  model.vocabulary = json.at("vocab");
  for (const Json& merge : json.at("merges")) {
    model.merges.push_back(merge.is_string() ? halves(merge)
                                             : merge.get<std::pair<std::string, std::string>>());
  }
  model.byte_fallback = field(json, "byte_fallback") == true;
  if (field(json, "unk_token").is_string() && !model.byte_fallback) {
    require_settings(file, json, {{"fuse_unk", false}});
    model.unknown = json.at("unk_token");
  }
  model.ignore_merges = field(json, "ignore_merges") == true;
}

void read_normalizer(const fs::path& file, const Json& json, TokenizerFiles& files) {
  for (const Json& step : steps_of(field(json, "normalizer"), "normalizers")) {
    const Json& pattern = field(field(step, "pattern"), "String");
    if (step.at("type") == "NFC") {
      files.normalizers.emplace_back(to_nfc);
    } else if (step.at("type") == "Prepend") {
      files.adds_first_space = true;
      files.normalizers.emplace_back(
          [first = step.at("prepend").get<std::string>()](std::string_view text) {
            return first + std::string(text);
          });
    } else if (step.at("type") == "Replace" && pattern == " " && step.at("content") == kSpaceMark) {
      files.normalizers.emplace_back(
          [](std::string_view text) { return replace_all(text, " ", kSpaceMark); });
    } else {
      refuse_setting(file, {{"normalizer", step.at("type")}}, "normalizer",
                     "NFC, or SentencePiece's Prepend and Replace");
    }
  }
}

void use_metaspace(const std::string& scheme, bool splits, TokenizerFiles& files) {
  using enum Metaspace::Prepend;
  files.metaspace = {.prepend = scheme == "always"  ? kAlways
                                : scheme == "first" ? kFirst
                                                    : kNever,
                     .splits = splits};
  files.adds_first_space = files.adds_first_space || scheme != "never";
}

void read_pre_tokenizer(const fs::path& file, const Json& json, TokenizerFiles& files) {
  std::vector<Json> steps = steps_of(field(json, "pre_tokenizer"), "pretokenizers");
  const auto refuse = [&](const Json& step) {
    refuse_setting(file, {{"pre_tokenizer", field(step, "type")}}, "pre_tokenizer",
                   "ByteLevel, after any of Digits and Split; or, with byte_fallback, Metaspace");
  };
  if (files.model.byte_fallback) {
    files.gpt2_pattern = false;
    for (const Json& step : steps) {
      if (steps.size() > 1 || step.at("type") != "Metaspace") refuse(step);
      require_settings(file, step, {{"replacement", kSpaceMark}});
      const char* older = field(step, "add_prefix_space") == false ? "never" : "always";
      use_metaspace(step.value("prepend_scheme", older), step.value("split", true), files);
    }
    return;
  }
  if (steps.empty() || steps.back().at("type") != "ByteLevel")
    refuse(steps.empty() ? Json() : steps.back());
  files.add_prefix_space = steps.back().at("add_prefix_space");
  files.gpt2_pattern = steps.back().value("use_regex", true);
  steps.pop_back();
  for (const Json& step : steps) {
    if (step.at("type") == "Digits") {
      files.patterns.emplace_back(step.at("individual_digits") ? R"(\p{N})" : R"(\p{N}+)");
    } else if (step.at("type") == "Split") {
      require_settings(file, step, {{"behavior", "Isolated"}, {"invert", false}});
      if (!step.at("pattern").contains("Regex")) refuse_setting(file, step, "pattern", "a Regex");
      files.patterns.push_back(step.at("pattern").at("Regex"));
    } else {
      refuse(step);
    }
  }
}

/// Takes what goes before a text. After one, only the end-of-text token is ever put.
void read_post_processor(const fs::path& file, const Json& json, TokenizerFiles& files) {
  for (const Json& step : steps_of(field(json, "post_processor"), "processors")) {
    if (step.at("type") == "ByteLevel") continue;  // it only moves offsets
    if (step.at("type") != "TemplateProcessing") {
      refuse_setting(file, {{"post_processor", step.at("type")}}, "post_processor",
                     "ByteLevel or TemplateProcessing");
    }
    for (const Json& piece : step.at("single")) {
      if (piece.contains("Sequence")) break;
      const std::string name = piece.at("SpecialToken").at("id");
      for (const Json& id : step.at("special_tokens").at(name).at("ids")) files.start.push_back(id);
    }
  }
}

void read_one_file(const fs::path& file, TokenizerFiles& files) {
  read_json(file, [&](const Json& json) {
    read_model(file, json.at("model"), files.model);
    read_normalizer(file, json, files);
    read_pre_tokenizer(file, json, files);
    read_post_processor(file, json, files);
    for (const Json& token : field(json, "added_tokens"))
      add_token(file, token, token.at("id"), files);
  });
}

void read_two_files(const fs::path& folder, BpeModel& model) {
  read_json(folder / kVocabularyFile, [&](const Json& json) { model.vocabulary = json; });
  std::istringstream lines(read_text(folder / kMergesFile));
  for (std::string line; std::getline(lines, line);) {
    if (line.find_first_not_of(" \t") != std::string::npos && !line.starts_with("#version"))
      model.merges.push_back(halves(line));
  }
}

/// The settings of transformers, which may add to those of tokenizer.json.
Json read_settings(const fs::path& folder) {
  Json settings = read_json_if_present(folder / kTokenizerConfigFile);
  // The older file counts only beside an older config.
  if (!settings.contains("added_tokens_decoder"))
    settings.update(read_json_if_present(folder / kSpecialTokensFile));
  return settings;
}

/// In transformers, some classes of tokenizer have their own steps and special tokens, whatever
/// tokenizer.json says.
void apply_class(const Json& settings, const Json& model_type, bool has_one_file,
                 TokenizerFiles& files) {
  if (model_type == "mistral") return;  // transformers ignores the class that such a model names
  const Json& named = field(settings, "tokenizer_class");
  const std::string type = named.is_string()                              ? named
                           : model_type.is_null() || model_type == "gpt2" ? "GPT2Tokenizer"
                                                                          : "";
  const Json& prefix = field(settings, "add_prefix_space");
  const bool follows_file = type == "PreTrainedTokenizerFast" || type == "TokenizersBackend";
  if (!follows_file && files.patterns.empty() && prefix.is_boolean() && !files.model.byte_fallback)
    files.add_prefix_space = prefix;
  const auto give_default = [&](const char* role, const char* text) {
    if (!settings.contains(role) && files.model.vocabulary.contains(text))
      files.special[role] = text;
  };
  if (type.starts_with("GPT2Tokenizer")) give_default("bos_token", kGpt2End);
  if (type.starts_with("GPT2Tokenizer") || type.starts_with("Qwen2Tokenizer"))
    give_default("eos_token", kGpt2End);
  if (type.starts_with("Qwen2Tokenizer") && !has_one_file)
    throw std::runtime_error("a Qwen tokenizer is read only from tokenizer.json, which is missing");
  if (!type.starts_with("LlamaTokenizer") || !files.model.byte_fallback) return;
  give_default("bos_token", "<s>");
  give_default("eos_token", "</s>");
  files.normalizers.clear();
  files.adds_first_space = false;
  use_metaspace(prefix == false                     ? "never"
                : field(settings, "legacy") == true ? "always"
                                                    : "first",
                /*splits=*/false, files);
}

void apply_settings(const fs::path& folder, const Json& model_type, bool has_one_file,
                    TokenizerFiles& files) {
  const fs::path file = folder / kTokenizerConfigFile;
  const Json settings = read_settings(folder);
  require_settings(file, settings, {{"split_special_tokens", false}});
  apply_class(settings, model_type, has_one_file, files);
  for (const auto& item : field(settings, "added_tokens_decoder").items())
    add_token(file, item.value(), parse_json(item.key()), files);
  const Json older = read_json_if_present(folder / kAddedTokensFile);
  for (const auto& item : older.items())
    files.added.emplace(item.key(), AddedToken{.id = item.value(), .normalized = true});

  for (const auto& item : settings.items()) {
    const Json& token = item.value().is_object() ? field(item.value(), "content") : item.value();
    if (item.key().ends_with("_token") && token.is_string() && !token.get<std::string>().empty())
      files.special[item.key()] = token;
  }
  std::vector<std::string> named;
  if (!files.special.contains("eos_token") && files.model.vocabulary.contains(kGpt2End))
    named.emplace_back(kGpt2End);  // a text needs an end, though a template does not get this one
  for (const auto& item : files.special) named.push_back(item.second);
  for (const char* list : {"additional_special_tokens", "extra_special_tokens"})
    std::ranges::transform(field(settings, list), std::back_inserter(named), text_of);
  for (const std::string& text : named) {
    if (files.added.contains(text)) continue;
    if (!files.model.vocabulary.contains(text)) {
      throw std::runtime_error("the tokenizer in " + in_quotes(folder) +
                               " has no id for its special token \"" + excerpt(text) + "\"");
    }
    files.added[text] = {.id = files.model.vocabulary.at(text)};
  }
  if (!has_one_file && field(settings, "add_bos_token") == true &&
      files.special.contains("bos_token"))
    files.start = {files.added.at(files.special.at("bos_token")).id};
}

}  // namespace

TokenizerFiles read_tokenizer_files(const fs::path& folder, const fs::path& model_folder) {
  TokenizerFiles files;
  const bool has_one_file = exists(folder / kTokenizerFile);
  if (!has_one_file && !exists(folder / kVocabularyFile)) {
    throw std::runtime_error(in_quotes(folder) + " has neither " + kTokenizerFile + " nor " +
                             kVocabularyFile + "; save the tokenizer again with transformers");
  }
  has_one_file ? read_one_file(folder / kTokenizerFile, files)
               : read_two_files(folder, files.model);
  try {
    const Json config = read_json_if_present(model_folder / kConfigFile);
    apply_settings(folder, field(config, "model_type"), has_one_file, files);
  } catch (const Json::exception& error) {
    throw std::runtime_error("the tokenizer's settings in " + in_quotes(folder) +
                             " are damaged: " + cause_of(error));
  }
  for (const char* name : kTokenizerFiles) {
    if (exists(folder / name)) files.contents[name] = read_bytes(folder / name);
  }
  return files;
}

}  // namespace ampengine::lm
