#include <ampengine/ampengine.h>
#include <torch/csrc/jit/serialization/import.h>

#include "ampengine/lm/model/generate.h"
#include "ampengine/lm/model/weights.h"
#include "cases.h"
#include "step_graph.h"
#include "stock_autocast.h"

namespace bench {
namespace lm = ampengine::lm;
namespace {

namespace nn = torch::nn;

torch::Tensor plain_loss(const torch::Tensor& features, const torch::Tensor& head,
                         const torch::Tensor& targets) {
  return torch::cross_entropy_loss(torch::linear(features, head).flatten(0, -2), targets.flatten());
}

/// `our_loss` and `stock_loss` take the network's output and the number of the batch.
template <class Module>
Work train(const Json& spec, const std::shared_ptr<Module>& net,
           const std::vector<ampengine::ParamGroup>& groups, const torch::Tensor& inputs,
           const auto& our_loss, const auto& stock_loss) {
  const torch::Dtype dtype = dtype_of(spec);
  const bool stock = spec.value("stock_autocast", false);
  const bool keep_gradients = spec.value("keep_gradients", false) || spec.value("graph", false);
  const std::vector<torch::Tensor> batches = inputs.tensor_split(spec.value("accumulate", 1));
  const auto loop = [=](const auto& model, ampengine::AMPOptimizer optimizer,
                        const auto& criterion) -> Work {
    if (spec.contains("precision_interval"))
      optimizer.watch_precision(spec.at("precision_interval"));
    return [=]() mutable {
      torch::Tensor loss;
      for (std::size_t i = 0; i < batches.size(); ++i) {
        optimizer.zero_grad(!keep_gradients);
        if (stock) {
          const StockAutocast scope(inputs.device(), dtype);
          loss = stock_loss(net->forward(batches[i]), i);
        } else {
          loss = criterion(model(batches[i]), i);
        }
        optimizer.backward(loss);
        optimizer.step();
      }
      return loss;
    };
  };
  const auto fused =
      ampengine::get_optimizer(spec.value("muon", false) ? "muon" : "adamw", groups, 1e-5,
                               {.compact_state = spec.value("compact", false)});
  // A scale that does not overflow, as a skipped step would be a cheaper one.
  const ampengine::GradScalerOptions scaler{.init_scale = 1024};
  const ampengine::DataParallelOptions data_parallel{.shard_state = spec.value("shard", false)};
  const bool in_backward = spec.value("update_in_backward", false);
  if (spec.value("narrow_weights", false)) {
    const auto [model, optimizer] =
        ampengine::convert_to_naive_amp(net, fused,
                                        {.dtype = dtype,
                                         .clip_grad_norm = in_backward ? 0.0 : 1.0,
                                         .accumulation_steps = std::ssize(batches),
                                         .scaler = scaler,
                                         .data_parallel = data_parallel,
                                         .update_in_backward = in_backward});
    return loop(model, optimizer, ampengine::AMPCriterion(our_loss, dtype, net));
  }
  return std::apply(loop, ampengine::initialize(net, fused, our_loss, dtype,
                                                {.max_norm = 1,
                                                 .accumulation_steps = std::ssize(batches),
                                                 .scaler = scaler,
                                                 .fast_cpu_matmul = true,
                                                 .data_parallel = data_parallel,
                                                 .matmul_dtype = spec.value("int8", false)
                                                                     ? std::optional(torch::kInt8)
                                                                     : std::nullopt}));
}

/// The model in a folder or of a name, with adapters as the example's `--lora` gives it.
lm::Model with_lora(const Json& spec) {
  lm::LoadOptions options{.frozen_as = dtype_of(spec)};
  if (spec.contains("base_bits")) options.bits = spec.at("base_bits").get<int>();
  lm::Model net = lm::load_model(lm::SavedModel(spec.at("source")), options);
  const std::int64_t rank = spec.at("rank");
  net->add_adapters({.rank = rank, .alpha = 2 * static_cast<double>(rank)});
  return net;
}

lm::Model from_scratch(const Json& sizes) {
  return lm::make_gpt2({.layers = sizes.at("layers"),
                        .heads = sizes.at("heads"),
                        .width = sizes.at("width"),
                        .context = sizes.at("context"),
                        .vocabulary = sizes.at("vocabulary"),
                        .bias = sizes.at("bias"),
                        .dropout = sizes.at("dropout")});
}

Work gpt_step(const Json& spec, torch::Device device) {
  const lm::Model net = spec.contains("source") ? with_lora(spec) : from_scratch(spec.at("shape"));
  net->recompute = spec.value("recompute", false);
  net->to(device);
  const std::int64_t batch = spec.at("batch");
  const std::int64_t context = spec.at("shape").at("context");
  if (spec.contains("source")) torch::manual_seed(0);  // PEFT draws the same tokens
  const torch::Tensor text =
      torch::randint(net->shape().vocabulary, {2, batch, context}).to(device);
  const std::vector<torch::Tensor> targets = text[1].tensor_split(spec.value("accumulate", 1));
  return train(
      spec, net, net->groups(0.1, spec.value("muon", false)), text[0],
      [=](const torch::Tensor& y, std::size_t i) {
        return lm::with_matrix(net->head(), y.size(-1), [&](const auto& head) {
          return ampengine::linear_cross_entropy(y, head, targets[i]);
        });
      },
      [=](const torch::Tensor& y, std::size_t i) {
        return plain_loss(y, net->head(), targets[i]);
      });
}

/// As the example runs it on a GPU.
Work gpt_step_in_graph(const Json& spec, torch::Device device) {
  const std::shared_ptr<gpt::StepGraph> graph = gpt::StepGraph::on(device);
  TORCH_CHECK(graph != nullptr, "there are no CUDA graphs on ", device);
  return [graph, step = gpt_step(spec, device), loss = torch::Tensor()]() mutable {
    graph->run([&] { loss = step().detach(); });
    return loss;
  };
}

/// LibTorch's own `nn::Transformer`, with a causal mask on the decoder.
struct TranslatorImpl : nn::Module {
  explicit TranslatorImpl(const Json& shape)
      : transformer(register_module(
            "transformer",
            nn::Transformer(nn::TransformerOptions(shape.at("width"), shape.at("heads"),
                                                   shape.at("layers"), shape.at("layers"))
                                .dim_feedforward(4 * shape.at("width").get<std::int64_t>())
                                .dropout(shape.at("dropout"))))),
        mask(register_buffer(
            "mask", nn::TransformerImpl::generate_square_subsequent_mask(shape.at("context")))) {}

  torch::Tensor forward(const torch::Tensor& source_and_target) {
    return transformer(source_and_target[0], source_and_target[1], torch::Tensor(), mask);
  }

  nn::Transformer transformer;
  torch::Tensor mask;
};
TORCH_MODULE(Translator);

Work transformer_step(const Json& spec, torch::Device device) {
  const Json& shape = spec.at("shape");
  Translator net(shape);
  net->to(device);
  const std::vector<std::int64_t> sizes = {3, shape.at("context"), spec.at("batch"),
                                           shape.at("width")};
  const torch::Tensor data = torch::randn(sizes).to(device);
  const auto loss = [=](const torch::Tensor& y, std::size_t /*batch*/) {
    return torch::mse_loss(y, data[2]);
  };
  return train(spec, net.ptr(), {{.params = net->parameters()}}, data.slice(0, 0, 2), loss, loss);
}

Work scripted_step(const Json& spec, torch::Device device) {
  const torch::jit::Module net = torch::jit::load(spec.at("file").get<std::string>(), device);
  const std::int64_t batch = spec.at("batch");
  const std::int64_t size = spec.at("shape").at("width");
  const torch::Tensor images = torch::randn({batch, 3, size, size}).to(device);
  const torch::Tensor labels = torch::randint(1000, {batch}).to(device);
  auto wrapped =
      ampengine::initialize(net, ampengine::get_optimizer("adamw", net.parameters(), 1e-5),
                            nn::CrossEntropyLoss(), dtype_of(spec), {.max_norm = 1});
  return [=]() mutable {
    auto& [model, optimizer, criterion] = wrapped;
    optimizer.zero_grad();
    torch::Tensor loss = criterion(model(images).toTensor(), labels);
    optimizer.backward(loss);
    optimizer.step();
    return loss;
  };
}

nn::Sequential mlp() {
  nn::Sequential net(nn::Linear(784, 1024), nn::ReLU(), nn::Linear(1024, 1024), nn::ReLU(),
                     nn::Linear(1024, 1024), nn::ReLU(), nn::Linear(1024, 10));
  return net;
}

nn::Sequential cnn() {
  nn::Sequential net;
  std::int64_t channels = 3;
  for (const std::int64_t width : {32, 64, 128}) {
    for (int repeat = 0; repeat < 2; ++repeat) {
      net->push_back(
          nn::Conv2d(nn::Conv2dOptions(std::exchange(channels, width), width, 3).padding(1)));
      net->push_back(nn::BatchNorm2d(width));
      net->push_back(nn::ReLU());
    }
    net->push_back(nn::MaxPool2d(2));
  }
  net->push_back(nn::Flatten());
  net->push_back(nn::Linear(channels * 4 * 4, 10));
  return net;
}

}  // namespace

Work training_step(const Json& spec, torch::Device device) {
  const std::string model = spec.at("model");
  if (model == "gpt")
    return spec.value("graph", false) ? gpt_step_in_graph(spec, device) : gpt_step(spec, device);
  if (model == "scripted") return scripted_step(spec, device);
  if (model == "transformer") return transformer_step(spec, device);
  const std::int64_t batch = spec.at("batch");
  nn::Sequential net = model == "mlp" ? mlp() : cnn();
  net->to(device);
  const torch::Tensor inputs =
      model == "mlp" ? torch::randn({batch, 784}) : torch::randn({batch, 3, 32, 32});
  const torch::Tensor labels = torch::randint(10, {batch}).to(device);
  const auto loss = [=](const torch::Tensor& y, std::size_t /*batch*/) {
    return torch::cross_entropy_loss(y, labels);
  };
  return train(spec, net.ptr(), {{.params = net->parameters()}}, inputs.to(device), loss, loss);
}

Work generation(const Json& spec, torch::Device device) {
  const lm::SavedModel saved(spec.at("source"));
  const lm::Model net = lm::load_model(saved, {.frozen_as = dtype_of(spec)});
  net->to(device);
  const lm::GenerateOptions options{.max_tokens = spec.at("tokens"), .dtype = dtype_of(spec)};
  return [=, format = saved.text, prompt = spec.at("prompt").get<std::string>()] {
    const std::string text = lm::generate(net, format, format.tokenizer->encode(prompt), options);
    return torch::scalar_tensor(std::ssize(format.tokenizer->encode(text)));
  };
}

Work output_loss(const Json& spec, torch::Device device) {
  const std::int64_t tokens = spec.at("tokens");
  const std::int64_t width = spec.at("width");
  const std::int64_t words = spec.at("vocabulary");
  const torch::Tensor features = torch::randn({tokens, width}, device).requires_grad_();
  const torch::Tensor head = torch::randn({words, width}, device).mul_(0.02).requires_grad_();
  const torch::Tensor targets = torch::randint(words, {tokens}).to(device);
  // Three in four are ignored. These stay on the CPU, so that the host can skip them on a GPU too.
  const torch::Tensor few =
      targets.cpu().masked_fill(torch::arange(tokens).remainder(4).ne(0), -100);
  const bool ignores = spec.value("ignore", false);
  const bool chunked = spec.at("chunked");
  // On the CPU both get ampengine's matmuls, so that the loss itself is what is compared.
  const auto loss = [=](const torch::Tensor& x) {
    return chunked ? ampengine::linear_cross_entropy(x, head, ignores ? few : targets)
                   : plain_loss(x, head, targets);
  };
  const auto criterion =
      std::get<2>(ampengine::initialize(nn::Identity(), ampengine::get_optimizer("adam", {head}, 0),
                                        loss, dtype_of(spec), {.fast_cpu_matmul = true}));
  return [=] {
    features.mutable_grad().reset();
    head.mutable_grad().reset();
    torch::Tensor result = criterion(features);
    result.backward();
    return result;
  };
}

}  // namespace bench
