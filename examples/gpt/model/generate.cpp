#include "model/generate.h"

#include <ampengine/amp/amp_model.h>
#include <torch/utils.h>

#include <iostream>

#include "commands.h"
#include "model/file_names.h"
#include "model/model_weights.h"
#include "run/hardware.h"
#include "run/run_folder.h"
#include "text/text.h"

namespace gpt {
namespace {

/// Reading the head takes a fifth of a token's time, so that is done in the model's precision. Its
/// rounding would tie tokens that are close, so the likeliest are scored again in fp32.
torch::Tensor logits_of(const torch::Tensor& features, const torch::Tensor& head,
                        torch::Dtype dtype) {
  constexpr std::int64_t kLikeliest = 64;
  const torch::Tensor logits = [&] {
    const ampengine::Autocast scope(head.device(), dtype);
    return project(features, head).to(torch::kFloat32);
  }();
  const torch::Tensor best = std::get<1>(logits.topk(std::min(kLikeliest, logits.size(0))));
  return logits.index_copy_(
      0, best,
      look_up(head, features.size(0), best).to(torch::kFloat32).mv(features.to(torch::kFloat32)));
}

}  // namespace

std::string generate(const Model& net, const Tokenizer& tokenizer, const Tokens& prompt,
                     const std::optional<std::string>& end_of_answer, const Settings& settings) {
  constexpr double kTemperature = 0.8;
  const torch::NoGradGuard no_grad;
  const torch::Dtype dtype = pick_dtype(settings.dtype);
  const ampengine::AMPModel model(net, dtype);
  model->eval();
  // A model's vocabulary may be larger than its tokenizer's.
  const torch::Tensor head = net->head().narrow(0, 0, tokenizer.size());
  const std::int64_t context = net->shape().context;
  const bool by_letters = tokenizer.unit() == "characters" || tokenizer.unit() == "bytes";
  const std::int64_t length = settings.sample_length.value_or(by_letters      ? 400
                                                              : end_of_answer ? 200
                                                                              : 50);
  std::vector<std::int64_t> tokens(prompt.begin(), prompt.end());
  std::string text;
  KeyValueCache cache;
  for (std::int64_t i = 0; i < length; ++i) {
    // Once the window slides, every token has a new position, and so new keys and values.
    if (cache.length == context) cache.length = 0;
    const std::int64_t unseen = std::min(context, std::ssize(tokens)) - cache.length;
    const torch::Tensor fresh =
        torch::tensor(torch::IntArrayRef(tokens).slice(tokens.size() - unseen)).to(head.device());
    const torch::Tensor features = model(fresh.unsqueeze(0), torch::Tensor(), &cache)[0][-1];
    const torch::Tensor logits = logits_of(features, head, dtype);
    if (!logits.isfinite().all().item<bool>()) {
      throw std::runtime_error("training diverged: the model's output is not finite; lower --lr");
    }
    const torch::Tensor next =
        end_of_answer ? logits.argmax() : (logits / kTemperature).softmax(0).multinomial(1);
    tokens.push_back(next.item<std::int64_t>());
    if (tokens.back() == tokenizer.end()) break;
    text += tokenizer.decode(Tokens{next.item<std::int32_t>()});
    const std::size_t end =
        end_of_answer && !end_of_answer->empty() ? text.find(*end_of_answer) : std::string::npos;
    if (end != std::string::npos) return text.substr(0, end);
  }
  return text;
}

void answer_prompt(const Settings& settings) {
  const torch::Device device = pick_device(settings.device);
  const std::filesystem::path out = output_folder(settings, /*unused=*/false);
  if (!settings.init_from && !has_finished_model(out)) {
    throw std::runtime_error(
        in_quotes(out) +
        " holds no finished model; train one first, or name one with --out or --init-from");
  }
  const SavedModel saved(settings.init_from.value_or(out), settings.revision);
  const Tokenizer& tokenizer = *saved.tokenizer;
  const std::string prompt = settings.prompt.value_or("");
  const Tokens plain = tokenizer.encode(prompt);
  if (plain.empty()) throw std::invalid_argument("--prompt is empty; give some text to continue");
  const Model net = load_model(saved, pick_dtype(settings.dtype), settings.base_bits);
  net->to(device);
  torch::manual_seed(settings.seed);
  std::string text;
  if (saved.chat.is_the_models() && !settings.no_chat) {
    const std::string question =
        saved.chat.render(std::vector<Message>{{"user", prompt}}, /*for_answer=*/true);
    text =
        generate(net, tokenizer, tokenizer.encode(question), saved.chat.end_of_answer(), settings);
  } else {
    Tokens tokens = tokenizer.start();
    tokens.insert(tokens.end(), plain.begin(), plain.end());
    text = tokenizer.decode(plain) + generate(net, tokenizer, tokens, std::nullopt, settings);
  }
  std::cout << printable(text) << '\n';
}

}  // namespace gpt
