// Shows the inside of the GPT example, and ampengine's files, to the tests that compare them with
// Python's. Each command writes a safetensors file:
//   probe logits MODEL TEXT OUT   the text's tokens, and the logits of the first 200
//   probe gradients MODEL TEXT OUT  those of an adapter, on that text
//   probe samples DATA FOLDER...  to "out": the data's tokens in each model's format
//   probe batches FLAGS...        to "out": the data's tokens, and the first batches of such a run
//   probe scripted FILE IN OUT    the losses of a TorchScript model's fp32 steps on IN's batches
//   probe copy IN OUT             reads and writes a file
//   probe net IN OUT CHECKPOINT   the same through a model, which it also saves as a checkpoint
//   probe muon IN OUT ADJUST      steps of Muon from "w NAME", on the stacked gradients "g NAME"
//   probe table IN OUT OPTIMIZER  steps from "table", on sparse gradients of "rows" and "values"
//   probe digits IN OUT           a small ResNet's test accuracies by seed, in fp32 and in bf16
#include <ampengine/ampengine.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>

#include "ampengine/lm/data/batches.h"
#include "ampengine/lm/model/weights.h"
#include "base/text.h"
#include "run/inputs.h"

namespace {

namespace lm = ampengine::lm;

using Tensors = std::map<std::string, torch::Tensor>;

Tensors logits(const std::string& source, const std::string& text) {
  const lm::SavedModel saved(source);
  const lm::Model net = lm::load_model(saved);
  net->eval();
  const torch::NoGradGuard no_grad;
  const torch::Tensor tokens =
      torch::tensor(saved.text.tokenizer->encode_start(text)).to(torch::kInt64);
  const torch::Tensor start = tokens.slice(0, 0, 200).unsqueeze(0);
  return {{"tokens", tokens}, {"logits", torch::linear(net->forward(start), net->head())}};
}

/// Those of the adapters, for the text's first 200 tokens.
Tensors gradients(const std::string& source, const std::string& text) {
  const lm::SavedModel saved(source);
  const lm::Model net = lm::load_model(saved);
  const torch::Tensor tokens = torch::tensor(saved.text.tokenizer->encode_start(text))
                                   .to(torch::kInt64)
                                   .slice(0, 0, 200)
                                   .unsqueeze(0);
  ampengine::linear_cross_entropy(net->forward(tokens.slice(1, 0, -1)), net->head(),
                                  tokens.slice(1, 1))
      .backward();
  Tensors result;
  for (const auto& item : net->named_parameters()) {
    if (item.value().requires_grad()) result[item.key()] = item.value().grad();
  }
  return result;
}

/// For each folder in the list: "FOLDER" has the data's tokens with their flags, or "FOLDER error"
/// has the message as bytes. One process serves all, since each would take a second to start.
Tensors samples(const std::string& data, std::span<const std::string> folders) {
  Tensors result;
  for (const std::string& folder : folders) {
    try {
      const lm::TokenSpan row = lm::read_corpus({data}, lm::SavedModel(folder).text,
                                                {.context = 1 << 14, .trains_whole_model = true})
                                    .training.tokens;
      lm::Tokens tokens(row.size);
      for (std::size_t i = 0; i < row.size; ++i) tokens[i] = row[i];
      result[folder] = torch::tensor(tokens);
    } catch (const std::runtime_error& error) {
      const std::string_view text = error.what();
      result[folder + " error"] =
          torch::tensor(std::vector<std::uint8_t>(text.begin(), text.end()));
    }
  }
  return result;
}

Tensors batches(const gpt::Settings& settings) {
  const gpt::Inputs inputs = gpt::read_inputs(settings, gpt::date_of_run(settings), /*quiet=*/true);
  lm::Tokens all;
  for (const lm::TokenSpan& part :
       {inputs.corpus.training.tokens, inputs.corpus.validation.tokens}) {
    for (std::size_t i = 0; i < part.size; ++i) all.push_back(part[i]);
  }
  const lm::Batches source{
      .data = inputs.corpus.training, .rows = settings.preset.batch, .seed = settings.seed};
  Tensors result = {{"all", torch::tensor(all)}};
  for (int step = 1; step <= settings.preset.steps; ++step) {
    const lm::Batch batch = source.for_step(step);
    result["batch " + std::to_string(step)] = torch::stack(
        {batch.tokens, batch.targets, source.data.packed ? batch.documents : batch.tokens * 0});
  }
  return result;
}

Tensors scripted_steps(const std::string& file, const Tensors& in) {
  const torch::jit::Module net = torch::jit::load(file);
  auto [model, optimizer, criterion] =
      ampengine::initialize(net, ampengine::get_optimizer("adamw", net.parameters(), 1e-5),
                            torch::nn::CrossEntropyLoss(), torch::kFloat32);
  std::vector<torch::Tensor> losses;
  for (std::int64_t step = 0; step < in.at("images").size(0); ++step) {
    optimizer.zero_grad();
    losses.push_back(criterion(model(in.at("images")[step]).toTensor(), in.at("labels")[step]));
    optimizer.backward(losses.back());
    optimizer.step();
  }
  return {{"losses", torch::stack(losses)}};
}

/// The script's results under bf16 autocast, by their place in its tuple.
Tensors scripted_forward(const std::string& file, const Tensors& in) {
  const ampengine::AMPModel model(torch::jit::load(file), torch::kBFloat16);
  Tensors results;
  const c10::IValue tuple = model(in.at("x"));
  for (const c10::IValue& result : tuple.toTupleRef().elements())
    results.emplace(std::to_string(results.size()), result.toTensor());
  return results;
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

Tensors table_steps(const Tensors& in, const std::string& name) {
  const torch::Tensor& table = in.at("table");
  const auto optimizer = ampengine::get_optimizer(name, {table}, 0.01);
  for (std::int64_t step = 0; step < in.at("rows").size(0); ++step) {
    table.mutable_grad() = torch::sparse_coo_tensor(in.at("rows")[step].unsqueeze(0),
                                                    in.at("values")[step], table.sizes());
    optimizer->step();
  }
  return {{"table", table}};
}

struct SmallResNet : torch::nn::Module {
  SmallResNet() {
    for (const std::int64_t inputs : {1, 32, 32, 32, 32}) {
      layers->push_back(torch::nn::Sequential(
          torch::nn::Conv2d(torch::nn::Conv2dOptions(inputs, 32, 3).padding(1).bias(false)),
          torch::nn::BatchNorm2d(32)));
    }
  }
  torch::Tensor forward(const torch::Tensor& images) {
    const auto layer = [&](std::size_t i, const torch::Tensor& x) {
      return layers->at<torch::nn::SequentialImpl>(i).forward(x);
    };
    torch::Tensor x = layer(0, images).relu();
    for (const std::size_t i : {1, 3}) x = (x + layer(i + 1, layer(i, x).relu())).relu();
    return head(x.mean({2, 3}));
  }
  torch::nn::ModuleList layers = register_module("layers", torch::nn::ModuleList());
  torch::nn::Linear head = register_module("head", torch::nn::Linear(32, 10));
};

torch::Tensor digits_accuracy(const Tensors& in, torch::Dtype dtype, std::uint64_t seed) {
  constexpr int kSteps = 200;
  torch::manual_seed(seed);
  const auto net = std::make_shared<SmallResNet>();
  auto [model, optimizer, criterion] =
      ampengine::initialize(net, ampengine::get_optimizer("adamw", net->parameters(), 1e-2),
                            torch::nn::CrossEntropyLoss(), dtype);
  optimizer.set_schedule(ampengine::linear_schedule(10, kSteps));
  for (int step = 0; step < kSteps; ++step) {
    const torch::Tensor batch = torch::randperm(in.at("labels").size(0)).slice(0, 0, 32);
    optimizer.zero_grad();
    optimizer.backward(
        criterion(model(in.at("images").index({batch})), in.at("labels").index({batch})));
    optimizer.step();
  }
  net->eval();
  const torch::NoGradGuard no_grad;
  return model(in.at("test images")).argmax(1).eq(in.at("test labels")).mean(torch::kFloat32);
}

Tensors digits(const Tensors& in) {
  const auto by_seed = [&](torch::Dtype dtype) {
    return torch::stack({digits_accuracy(in, dtype, 1), digits_accuracy(in, dtype, 2),
                         digits_accuracy(in, dtype, 3)});
  };
  return {{"fp32", by_seed(torch::kFloat32)}, {"bf16", by_seed(torch::kBFloat16)}};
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
      ampengine::save_weights(args.at(3), logits(args.at(1), lm::read_bytes(args.at(2))));
    } else if (args.at(0) == "gradients") {
      ampengine::save_weights(args.at(3), gradients(args.at(1), lm::read_bytes(args.at(2))));
    } else if (args.at(0) == "samples") {
      ampengine::save_weights("out", samples(args.at(1), std::span(args).subspan(2)));
    } else if (args.at(0) == "batches") {
      if (const auto settings = gpt::parse_flags(argc - 1, argv + 1))
        ampengine::save_weights("out", batches(*settings));
    } else if (args.at(0) == "scripted") {
      ampengine::save_weights(args.at(3),
                              scripted_steps(args.at(1), ampengine::load_weights(args.at(2))));
    } else if (args.at(0) == "forward") {
      ampengine::save_weights(args.at(3),
                              scripted_forward(args.at(1), ampengine::load_weights(args.at(2))));
    } else if (args.at(0) == "muon") {
      ampengine::save_weights(
          args.at(2), muon_steps(ampengine::load_weights(args.at(1)), args.at(3) != "original"));
    } else if (args.at(0) == "table") {
      ampengine::save_weights(args.at(2),
                              table_steps(ampengine::load_weights(args.at(1)), args.at(3)));
    } else if (args.at(0) == "digits") {
      ampengine::save_weights(args.at(2), digits(ampengine::load_weights(args.at(1))));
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
