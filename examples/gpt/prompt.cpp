#include "prompt.h"

#include <torch/utils.h>

#include <iostream>

#include "ampengine/lm/model/weights.h"
#include "base/text.h"
#include "commands.h"
#include "run/hardware.h"
#include "run/inputs.h"

namespace gpt {

lm::GenerateOptions generation_for(const Settings& settings, const lm::TextFormat& text,
                                   bool is_answer) {
  const std::string unit = text.tokenizer->unit();
  const std::int64_t length = unit == "characters" || unit == "bytes" ? 400 : is_answer ? 200 : 50;
  return {.max_tokens = settings.sample_length.value_or(length),
          .temperature = is_answer ? 0 : 0.8,
          .dtype = pick_dtype(settings.dtype),
          .stop_text = is_answer && text.chat ? text.chat->end_of_answer() : ""};
}

void answer_prompt(const Settings& settings) {
  const torch::Device device = pick_device(settings.device);
  const std::filesystem::path out = output_folder(settings, /*unused=*/false);
  if (!settings.init_from && !has_finished_model(out)) {
    throw std::runtime_error(
        lm::in_quotes(out) +
        " holds no finished model; train one first, or name one with --out or --init-from");
  }
  const lm::SavedModel saved = open_model(settings.init_from.value_or(out), settings);
  const lm::Tokenizer& tokenizer = *saved.text.tokenizer;
  const std::string prompt = settings.prompt.value_or("");
  const lm::Tokens plain = tokenizer.encode(prompt);
  if (plain.empty()) throw std::invalid_argument("--prompt is empty; give some text to continue");
  const lm::Model net =
      lm::load_model(saved, {.frozen_as = pick_dtype(settings.dtype), .bits = settings.base_bits});
  net->to(device);
  torch::manual_seed(settings.seed);
  const bool is_chat = saved.text.chat && !settings.no_chat;
  const lm::GenerateOptions options = generation_for(settings, saved.text, is_chat);
  if (is_chat) {
    std::cout << lm::printable(lm::answer(net, saved.text, {{"user", prompt}}, options)) << '\n';
    return;
  }
  const std::string start = tokenizer.adds_first_space() ? prompt : tokenizer.decode(plain);
  const std::string rest = lm::generate(net, saved.text, tokenizer.encode_start(prompt), options);
  std::cout << lm::printable(start + rest) << '\n';
}

}  // namespace gpt
