// Shows the inside of the GPT example, and ampengine's files, to the tests that compare them with
// Python's. Each command writes a safetensors file:
//   probe logits MODEL TEXT OUT   the text's tokens, their logits, and the first training batches
//   probe copy IN OUT             reads and writes a file
//   probe net IN OUT CHECKPOINT   the same through a model, which it also saves as a checkpoint
//   probe muon IN OUT ADJUST      steps of Muon from "w NAME", on the stacked gradients "g NAME"
#include <ampengine/ampengine.h>

#include <iostream>

#include "model/model_folder.h"
#include "model/model_weights.h"
#include "text/batches.h"
#include "text/inputs.h"
#include "text/text.h"

namespace {

using Tensors = std::map<std::string, torch::Tensor>;

Tensors logits(const std::string& source, const std::string& text) {
  constexpr std::int64_t kContext = 32;
  const gpt::SavedModel saved(gpt::find_model(source));
  gpt::Gpt net(saved.shape);
  gpt::load_model(saved.folder, *net);
  const torch::NoGradGuard no_grad;
  const torch::Tensor tokens = torch::tensor(saved.tokenizer->encode(text)).to(torch::kInt64);
  const torch::Tensor start = tokens.slice(0, 0, 200).unsqueeze(0);
  Tensors result = {{"tokens", tokens}, {"logits", torch::linear(net(start), net->head())}};

  const gpt::Corpus corpus(text, *saved.tokenizer, kContext);
  const gpt::Batches batches{.text = corpus.training(),
                             .rows = 2,
                             .context = kContext,
                             .seed = 1337,
                             .device = torch::kCPU};
  for (int step = 1; step <= 20; ++step) result["batch " + std::to_string(step)] = batches.at(step);
  return result;
}

Tensors muon_steps(const Tensors& in, bool match_rms) {
  Tensors weights;
  std::vector<torch::Tensor> list;
  for (const auto& [name, tensor] : in) {
    if (name.starts_with("w ")) list.push_back(weights[name.substr(2)] = tensor);
  }
  ampengine::FusedMuon muon(list, {.lr = 0.02, .use_muon = true});
  if (match_rms)
    muon.configure(0, {.nesterov = false, .adjust_lr_fn = ampengine::AdjustLr::kMatchRmsAdamW});
  for (std::int64_t step = 0; step < in.begin()->second.size(0); ++step) {
    for (const auto& [name, weight] : weights) weight.mutable_grad() = in.at("g " + name)[step];
    muon.step();
  }
  return weights;
}

void through_a_model(const std::vector<std::string>& args) {
  namespace nn = torch::nn;
  nn::Sequential net(nn::Embedding(5, 3), nn::BatchNorm1d(3), nn::Linear(3, 3));
  const auto head = std::make_shared<nn::Module>();
  head->register_parameter("weight", net->parameters()[0]);
  net->register_module("head", head);
  ampengine::load_weights(args.at(1), net);
  ampengine::save_weights(args.at(2), net);
  ampengine::save_checkpoint(args.at(3), 7, net,
                             ampengine::get_optimizer("adam", net->parameters(), 0.5));
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> args(argv + 1, argv + argc);
    if (args.at(0) == "logits") {
      ampengine::save_weights(args.at(3), logits(args.at(1), gpt::read_bytes(args.at(2))));
    } else if (args.at(0) == "muon") {
      ampengine::save_weights(
          args.at(2), muon_steps(ampengine::load_weights(args.at(1)), args.at(3) != "original"));
    } else if (args.at(0) == "copy") {
      ampengine::save_weights(args.at(2), ampengine::load_weights(args.at(1)));
    } else {
      through_a_model(args);
    }
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
