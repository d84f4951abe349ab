#include "ampengine/lm/data/corpus.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "data/data_files.h"
#include "data/packer.h"
#include "data/samples.h"
#include "tokenizer/alphabet.h"

namespace ampengine::lm {
namespace {

constexpr std::size_t kOneValidatesIn = 10;

/// FNV-1a. Run folders hold it, so it must stay as it is.
struct Fingerprint {
  void add(std::string_view bytes) {
    for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
    size += bytes.size();
  }
  void add(std::span<const std::int32_t> tokens) {
    add({reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes()});
  }

  std::uint64_t hash = 0xcbf29ce484222325;
  std::size_t size = 0;
};

/// A text's or a token file's tokens, and their `Corpus::identity`.
std::pair<TokenSpan, std::string> running_tokens(const DataFiles& files, const Tokenizer& tokenizer,
                                                 const DataOptions& options) {
  Fingerprint print;
  if (files.kind() == DataKind::kTokenIds) {
    const std::int64_t vocabulary = std::max(options.vocabulary, tokenizer.size());
    TokenFile tokens(vocabulary - 1);
    files.for_each_ids(vocabulary, [&](std::span<const std::int32_t> ids) {
      print.add(ids);
      tokens.append(ids);
    });
    const TokenSpan all = tokens.map();
    return {all, fmt::format("{} token ids with hash {:016x}", all.size, print.hash)};
  }
  TokenFile tokens(tokenizer.size() - 1);
  std::string pending;
  files.for_each_block([&](std::string_view block) {
    print.add(block);
    const std::size_t cut = tokenizer.last_cut(pending.append(block));
    tokens.append(tokenizer.encode(std::string_view(pending).substr(0, cut)));
    pending.erase(0, tokenizer.after_cut(pending, cut));
  });
  tokens.append(tokenizer.encode(pending));
  return {tokens.map(),
          fmt::format("{} {} bytes with hash {:016x}", kTextIdentity, print.size, print.hash)};
}

/// Without `held_out`, the last tenth validates.
Corpus running_text(const DataFiles& files, const DataFiles* held_out, const TextFormat& text,
                    const DataOptions& options) {
  const auto [all, identity] = running_tokens(files, *text.tokenizer, options);
  const std::string unit = files.kind() == DataKind::kText ? text.tokenizer->unit() : "tokens";
  const std::size_t cut = held_out != nullptr ? all.size : all.size - all.size / kOneValidatesIn;
  const TokenSpan validation = held_out != nullptr
                                   ? running_tokens(*held_out, *text.tokenizer, options).first
                                   : all.part(cut, all.size);
  const auto require = [&](const char* name, std::size_t size, std::size_t windows) {
    if (size / windows > static_cast<std::size_t>(options.context)) return;
    throw std::runtime_error(
        fmt::format("the {} is too short: it has {} {}, and a context of {} needs {}", name, size,
                    unit, options.context, windows * (options.context + 1)));
  };
  require("text", all.size, held_out != nullptr ? 1 : kOneValidatesIn);
  require("validation text", validation.size, 1);
  return {.training = {.tokens = all.part(0, cut), .context = options.context},
          .validation = {.tokens = validation, .context = options.context},
          .text = text,
          .size = all.size,
          .prompt = {all[0]},
          .identity = identity};
}

/// Up to the first token that counts.
Tokens prompt_of(const Tokens& sample) {
  Tokens prompt(sample.begin(), std::find_if(sample.begin() + 1, sample.end(), Packer::counts));
  prompt[0] &= ~kCountsInLoss;
  return prompt;
}

/// Without `held_out`, every tenth sample validates, so that a sorted file does on all its topics.
Corpus packed_samples(const DataFiles& files, const DataFiles* held_out, const TextFormat& text,
                      const DataOptions& options) {
  Corpus corpus;
  SampleMaker maker(text, options);
  Packer training(options.context);
  Packer validation(options.context);
  Fingerprint print;
  files.for_each_record([&](const Value& record) {
    const Sample sample = maker.write(record);
    const Tokens tokens = maker.encode(sample);
    if (tokens.size() < 2) return;
    const std::size_t number = ++corpus.samples;
    if (number == 1 || number == kOneValidatesIn) corpus.prompt = prompt_of(tokens);
    const bool validates = held_out == nullptr && number % kOneValidatesIn == 0;
    corpus.cut_samples += (validates ? validation : training).add(tokens) ? 1 : 0;
    corpus.counted += std::count_if(tokens.begin() + 1, tokens.end(), Packer::counts);
    corpus.size += tokens.size();
    corpus.has_chats = corpus.has_chats || sample.is_chat;
    print.add(tokens);
  });
  corpus.text = maker.format();  // what only validates teaches the model nothing
  if (held_out != nullptr) {
    held_out->for_each_record(
        [&](const Value& record) { validation.add(maker.encode(maker.write(record))); });
  }
  corpus.training = {.tokens = training.finish(), .context = options.context, .packed = true};
  corpus.validation = {.tokens = validation.finish(), .context = options.context, .packed = true};
  if (corpus.training.rows() == 0)
    throw std::runtime_error("the samples have no token to learn from");
  if (corpus.validation.rows() == 0 && held_out != nullptr)
    throw std::runtime_error("the validation samples have no token that counts in the loss");
  if (corpus.validation.rows() == 0) corpus.validation = corpus.training;
  corpus.identity = fmt::format("{} samples with hash {:016x}", corpus.samples, print.hash);
  return corpus;
}

/// For a model that is trained from scratch.
std::unique_ptr<Tokenizer> tokenizer_for(const std::list<DataFiles>& all,
                                         const DataOptions& options) {
  std::int32_t largest = 0;
  Alphabet alphabet(options.by_bytes);
  SampleMaker maker({}, options);
  for (const DataFiles& files : all) {
    if (files.kind() == DataKind::kTokenIds) {
      files.for_each_ids(kLargestVocabulary, [&](std::span<const std::int32_t> ids) {
        largest = std::max(largest, std::ranges::max(ids));
      });
    } else if (files.kind() == DataKind::kText) {
      files.for_each_block([&](std::string_view block) { alphabet.add(block); });
    } else {
      files.for_each_record([&](const Value& record) { alphabet.add(maker.write(record).text); });
    }
  }
  return all.front().kind() == DataKind::kTokenIds ? id_tokenizer(largest + 1)
                                                   : alphabet.tokenizer();
}

void check_options(const DataOptions& options) {
  const auto& [prompt, completion, text, messages] = options.columns;
  const int layouts =
      (prompt.empty() ? 0 : 1) + (text.empty() ? 0 : 1) + (messages.empty() ? 0 : 1);
  if (layouts > 1 || prompt.empty() != completion.empty()) {
    throw std::invalid_argument(
        "the columns must name a prompt and its completion, or else a text, or else messages");
  }
  if (options.context < 1)
    throw std::invalid_argument(
        fmt::format("the context is {}; it must be at least 1", options.context));
}

}  // namespace

Corpus read_corpus(const std::vector<std::filesystem::path>& data, TextFormat text,
                   const DataOptions& options) {
  check_options(options);
  std::list<DataFiles> all;
  const DataFiles& files = all.emplace_back(data, options);
  const DataFiles* held_out =
      options.validation ? &all.emplace_back(std::vector{*options.validation}, options) : nullptr;
  if (all.back().kind() != files.kind()) {
    throw std::runtime_error(
        "the validation data must be of the training data's kind: text, samples or token ids");
  }
  if (!text.tokenizer) text.tokenizer = tokenizer_for(all, options);
  return (files.kind() == DataKind::kSamples ? packed_samples : running_text)(files, held_out, text,
                                                                              options);
}

}  // namespace ampengine::lm
