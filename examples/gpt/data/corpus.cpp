#include "data/corpus.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "data/packer.h"
#include "data/samples.h"

namespace gpt {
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

/// The last tenth validates.
Corpus running_text(const TokenSpan& all, const std::string& unit, std::int64_t context,
                    std::string identity) {
  const std::size_t cut = all.size - all.size / kOneValidatesIn;
  if (std::cmp_less_equal(all.size - cut, context)) {
    throw std::runtime_error(
        fmt::format("the text is too short: it has {} {}, and a context of {} needs {}", all.size,
                    unit, context, kOneValidatesIn * (context + 1)));
  }
  return {.training = all.part(0, cut),
          .validation = all.part(cut, all.size),
          .size = all.size,
          .prompt = {all[0]},
          .identity = std::move(identity)};
}

Corpus from_text(const DataFiles& files, const Tokenizer& tokenizer, std::int64_t context) {
  TokenFile tokens(tokenizer.size() - 1);
  Fingerprint print;
  std::string pending;
  files.for_each_block([&](std::string_view block) {
    print.add(block);
    const std::size_t cut = tokenizer.last_cut(pending.append(block));
    tokens.append(tokenizer.encode(std::string_view(pending).substr(0, cut)));
    pending.erase(0, cut);
  });
  tokens.append(tokenizer.encode(pending));
  return running_text(
      tokens.map(), tokenizer.unit(), context,
      fmt::format("{} {} bytes with hash {:016x}", kTextIdentity, print.size, print.hash));
}

Corpus from_ids(const DataFiles& files, std::int64_t context, std::int64_t vocabulary) {
  TokenFile tokens(vocabulary - 1);
  Fingerprint print;
  files.for_each_ids(vocabulary, [&](std::span<const std::int32_t> ids) {
    print.add(ids);
    tokens.append(ids);
  });
  const TokenSpan all = tokens.map();
  return running_text(all, "tokens", context,
                      fmt::format("{} token ids with hash {:016x}", all.size, print.hash));
}

/// Up to the first token that counts.
Tokens prompt_of(const Tokens& sample) {
  Tokens prompt(sample.begin(), std::find_if(sample.begin() + 1, sample.end(), Packer::counts));
  prompt[0] &= ~kCountsInLoss;
  return prompt;
}

/// Every tenth sample validates, so that a sorted file validates on all its topics.
Corpus from_samples(const DataFiles& files, const Tokenizer& tokenizer, const ChatFormat& chat,
                    std::int64_t context) {
  Corpus corpus{.training = {}, .validation = {}, .packed = true};
  Packer training(context);
  Packer validation(context);
  Fingerprint print;
  std::size_t samples = 0;
  std::size_t too_long = 0;
  std::ptrdiff_t counted = 0;
  files.for_each_line([&](std::string_view line) {
    const Sample sample = read_sample(line, chat);
    const Tokens tokens = encode_sample(sample, tokenizer);
    if (tokens.size() < 2) return;
    ++samples;
    if (samples == 1 || samples == kOneValidatesIn) corpus.prompt = prompt_of(tokens);
    too_long += (samples % kOneValidatesIn == 0 ? validation : training).add(tokens) ? 1 : 0;
    counted += std::count_if(tokens.begin() + 1, tokens.end(), Packer::counts);
    corpus.size += tokens.size();
    corpus.has_chats = corpus.has_chats || sample.is_chat;
    print.add(tokens);
  });
  corpus.training = training.finish();
  corpus.validation = validation.finish();
  if (corpus.training.size == 0)
    throw std::runtime_error("the samples have no token to learn from");
  corpus.identity = fmt::format("{} samples with hash {:016x}", samples, print.hash);
  corpus.remarks =
      fmt::format("samples  {}, with {} {} that count in the loss; {} packed sequences train\n",
                  samples, counted, tokenizer.unit(), corpus.training.size / (context + 1));
  if (too_long > 0)
    corpus.remarks += fmt::format(
        "note     samples longer than --context {} were cut into pieces: {}\n", context, too_long);
  if (corpus.has_chats && !chat.is_the_models())
    corpus.remarks += "note     the model has no chat format, and is taught ChatML\n";
  if (corpus.validation.size == 0) {
    corpus.validation = corpus.training;
    corpus.remarks +=
        "note     too few samples to keep one back, so val is the training samples' loss\n";
  }
  return corpus;
}

}  // namespace

std::unique_ptr<Tokenizer> tokenizer_for(const DataFiles& files, const ChatFormat& chat,
                                         bool by_bytes) {
  if (files.kind() == DataKind::kTokenIds) {
    std::int32_t largest = 0;
    files.for_each_ids(kLargestVocabulary, [&](std::span<const std::int32_t> ids) {
      largest = std::max(largest, std::ranges::max(ids));
    });
    return id_tokenizer(largest + 1);
  }
  Alphabet alphabet(by_bytes);
  if (files.kind() == DataKind::kText) {
    files.for_each_block([&](std::string_view block) { alphabet.add(block); });
  } else {
    files.for_each_line([&](std::string_view line) { alphabet.add(read_sample(line, chat).text); });
  }
  return alphabet.tokenizer();
}

Corpus read_corpus(const DataFiles& files, const Tokenizer& tokenizer, const ChatFormat& chat,
                   std::int64_t context, std::int64_t vocabulary) {
  if (files.kind() == DataKind::kText) return from_text(files, tokenizer, context);
  if (files.kind() == DataKind::kTokenIds) return from_ids(files, context, vocabulary);
  return from_samples(files, tokenizer, chat, context);
}

}  // namespace gpt
