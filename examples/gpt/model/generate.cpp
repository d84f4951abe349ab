#include "model/generate.h"

#include <ampengine/amp/amp_model.h>
#include <torch/utils.h>

#include <iostream>

#include "commands.h"
#include "model/model_folder.h"
#include "model/model_weights.h"
#include "run/hardware.h"
#include "text/inputs.h"
#include "text/text.h"

namespace gpt {

std::string generate(const Gpt& net, const Tokenizer& tokenizer, std::vector<std::int64_t> tokens,
                     const Settings& settings) {
  constexpr double kTemperature = 0.8;
  const torch::NoGradGuard no_grad;
  const ampengine::AMPModel model(net, pick_dtype(settings.dtype));
  model->eval();
  // A preset's vocabulary may be larger than the text's.
  const torch::Tensor head = net->head().narrow(0, 0, tokenizer.size()).to(torch::kFloat32);
  const std::int64_t length =
      settings.sample_length.value_or(tokenizer.unit() == "tokens" ? 50 : 400);
  KeyValueCache cache;
  for (std::int64_t i = 0; i < length; ++i) {
    // Once the window slides, every token has a new position, and so new keys and values.
    if (cache.length == net->context()) cache.length = 0;
    const std::int64_t unseen = std::min(net->context(), std::ssize(tokens)) - cache.length;
    const torch::Tensor fresh =
        torch::tensor(torch::IntArrayRef(tokens).slice(tokens.size() - unseen)).to(head.device());
    const torch::Tensor logits =
        torch::mv(head, model(fresh.unsqueeze(0), &cache)[0][-1].to(torch::kFloat32));
    if (!logits.isfinite().all().item<bool>()) {
      throw std::runtime_error("training diverged: the model's output is not finite; lower --lr");
    }
    tokens.push_back((logits / kTemperature).softmax(0).multinomial(1).item<std::int64_t>());
  }
  return printable(tokenizer.decode(tokens));
}

void answer_prompt(const Settings& settings) {
  const torch::Device device = pick_device(settings.device);
  const std::filesystem::path folder = settings.init_from
                                           ? find_model(*settings.init_from)
                                           : output_folder(settings, /*unused=*/false);
  if (!settings.init_from && !exists(folder / kWeightsFile)) {
    throw std::runtime_error(
        in_quotes(folder) +
        " holds no finished model; train one first, or name one with --out or --init-from");
  }
  const SavedModel saved(folder);
  const std::vector<std::int32_t> tokens = saved.tokenizer->encode(settings.prompt.value_or(""));
  if (tokens.empty()) throw std::invalid_argument("--prompt is empty; give some text to continue");
  Gpt net(saved.shape);
  load_model(folder, *net);
  net->to(device);
  torch::manual_seed(settings.seed);
  std::cout << generate(net, *saved.tokenizer, {tokens.begin(), tokens.end()}, settings) << '\n';
}

}  // namespace gpt
