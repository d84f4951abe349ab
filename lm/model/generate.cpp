#include "ampengine/lm/model/generate.h"

#include <c10/util/ScopeExit.h>
#include <torch/utils.h>

#include "ampengine/amp/amp_model.h"

namespace ampengine::lm {
namespace {

/// Reading the head takes a fifth of a token's time, so that is done in the model's precision. Its
/// rounding would tie tokens that are close, so the likeliest are scored again in fp32.
torch::Tensor logits_of(const torch::Tensor& features, const torch::Tensor& head,
                        torch::Dtype dtype) {
  constexpr std::int64_t kLikeliest = 64;
  const torch::Tensor logits = [&] {
    const Autocast scope(head.device(), dtype);
    return project(features, head).to(torch::kFloat32);
  }();
  const torch::Tensor best = std::get<1>(logits.topk(std::min(kLikeliest, logits.size(0))));
  return logits.index_copy_(
      0, best,
      look_up(head, features.size(0), best).to(torch::kFloat32).mv(features.to(torch::kFloat32)));
}

}  // namespace

std::string generate(const Model& net, const TextFormat& text, const Tokens& prompt,
                     const GenerateOptions& options) {
  if (prompt.empty() || !(options.temperature >= 0))
    throw std::invalid_argument("generate: it needs a prompt, and a temperature of at least 0");
  const torch::NoGradGuard no_grad;
  const AMPModel model(net, options.dtype);
  const auto back = c10::make_scope_exit([&, was = net->is_training()] { net->train(was); });
  net->eval();
  // A model's vocabulary may be larger than its tokenizer's.
  const torch::Tensor head = net->head().narrow(0, 0, text.tokenizer->size());
  const std::int64_t context = net->shape().context;
  std::vector<std::int64_t> tokens(prompt.begin(), prompt.end());
  std::string result;
  KeyValueCache cache;
  for (std::int64_t i = 0; i < options.max_tokens; ++i) {
    // Once the window slides, every token has a new position, and so new keys and values.
    if (cache.length == context) cache.length = 0;
    const std::int64_t unseen = std::min(context, std::ssize(tokens)) - cache.length;
    const torch::Tensor fresh =
        torch::tensor(torch::IntArrayRef(tokens).slice(tokens.size() - unseen)).to(head.device());
    const torch::Tensor features = model(fresh.unsqueeze(0), torch::Tensor(), &cache)[0][-1];
    const torch::Tensor logits = logits_of(features, head, options.dtype);
    if (!logits.isfinite().all().item<bool>()) {
      throw std::runtime_error(
          "training diverged: the model's output is not finite; lower the learning rate");
    }
    const torch::Tensor chosen = options.temperature == 0
                                     ? logits.argmax()
                                     : (logits / options.temperature).softmax(0).multinomial(1);
    const auto next = chosen.item<std::int32_t>();
    if (std::ranges::count(text.stops, next) > 0) break;
    tokens.push_back(next);
    result += text.tokenizer->decode({&next, 1});
    const std::size_t end = result.find(options.stop_text);
    if (!options.stop_text.empty() && end != std::string::npos) return result.substr(0, end);
  }
  return result;
}

std::string answer(const Model& net, const TextFormat& text, const std::vector<Message>& messages,
                   GenerateOptions options) {
  if (!text.chat)
    throw std::invalid_argument("answer: the model has no chat format; call generate");
  if (options.stop_text.empty()) options.stop_text = text.chat->end_of_answer();
  const std::string prompt = text.chat->render(messages, /*for_answer=*/true);
  const std::string result = generate(net, text, text.tokenizer->encode(prompt), options);
  return result.substr(text.tokenizer->adds_first_space() && result.starts_with(' ') ? 1 : 0);
}

}  // namespace ampengine::lm
