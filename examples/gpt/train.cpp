#include "train.h"

#include <ampengine/ampengine.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <random>

#include "model.h"
#include "report.h"

namespace gpt {
namespace {

constexpr std::int64_t kStepsBetweenLines = 10;
constexpr std::int64_t kStepsBetweenEvaluations = 250;
constexpr std::int64_t kQuickEvalBatches = 20;
constexpr std::int64_t kSampleLength = 400;
constexpr double kSampleTemperature = 0.8;

using Clock = std::chrono::steady_clock;
using Model = ampengine::AMPModel<GptImpl>;

torch::Device pick_device(const std::string& name) {
  if (name == "auto") return torch::cuda::is_available() ? torch::kCUDA : torch::kCPU;
  if (name == "cpu") return torch::kCPU;
  const auto gpus = int{static_cast<unsigned char>(torch::cuda::device_count())};
  for (int i = 0; i < gpus; ++i) {
    if (name == "cuda" || name == "cuda:" + std::to_string(i)) return {name};
  }
  throw std::invalid_argument(c10::str("--device is \"", name, "\", and there are ", gpus,
                                       " usable GPUs; choose cpu",
                                       gpus > 0 ? ", cuda or cuda:N" : ""));
}

torch::Dtype pick_dtype(const std::string& name) {
  if (name == "fp32") return torch::kFloat32;
  return name == "bf16" ? torch::kBFloat16 : torch::kFloat16;
}

/// Random windows of a text. A batch depends on the seed and its own number alone.
class Batches {
 public:
  struct Batch {
    torch::Tensor tokens;
    torch::Tensor targets;
  };

  Batches(std::span<const std::int32_t> text, const Preset& preset, std::uint64_t seed,
          torch::Device device)
      : text_(text),
        rows_(preset.batch),
        context_(preset.shape.context),
        seed_(seed),
        device_(device) {}

  [[nodiscard]] Batch at(std::int64_t number) const {
    std::seed_seq seeds{seed_, seed_ >> 32U, static_cast<std::uint64_t>(number)};
    std::mt19937_64 random(seeds);
    torch::Tensor windows = torch::empty(
        {rows_, context_ + 1}, torch::dtype(torch::kInt64).pinned_memory(device_.is_cuda()));
    const auto length = static_cast<std::size_t>(context_ + 1);
    auto* next = windows.data_ptr<std::int64_t>();
    for (std::int64_t row = 0; row < rows_; ++row) {
      next = std::ranges::copy(text_.subspan(random() % (text_.size() - length + 1), length), next)
                 .out;
    }
    windows = windows.to(device_, /*non_blocking=*/true);
    return {.tokens = windows.narrow(1, 0, context_), .targets = windows.narrow(1, 1, context_)};
  }

 private:
  std::span<const std::int32_t> text_;
  std::int64_t rows_;
  std::int64_t context_;
  std::uint64_t seed_;
  torch::Device device_;
};

double evaluate(const Model& model, const auto& criterion, const Batches& batches,
                std::int64_t count) {
  const torch::NoGradGuard no_grad;
  model->eval();
  torch::Tensor sum = torch::zeros({}, (*model).head().device());
  for (std::int64_t i = 0; i < count; ++i) {
    const auto [tokens, targets] = batches.at(i);
    sum += criterion(model(tokens), (*model).head(), targets);
  }
  model->train();
  return sum.item<double>() / static_cast<double>(count);
}

std::string sample(const Model& model, const Corpus& corpus, std::int64_t context) {
  const torch::NoGradGuard no_grad;
  model->eval();
  // A preset's vocabulary may be larger than the text's.
  const torch::Tensor head = (*model).head().narrow(0, 0, corpus.vocabulary()).to(torch::kFloat32);
  std::vector<std::int64_t> tokens = {corpus.training().front()};
  while (std::ssize(tokens) < kSampleLength) {
    const std::int64_t seen = std::min(context, std::ssize(tokens));
    const torch::Tensor window =
        torch::tensor(torch::IntArrayRef(tokens).slice(tokens.size() - seen)).to(head.device());
    const torch::Tensor logits =
        torch::mv(head, model(window.unsqueeze(0))[0][-1].to(torch::kFloat32));
    if (!logits.isfinite().all().item<bool>()) {
      throw std::runtime_error("training diverged: the model's output is not finite; lower --lr");
    }
    tokens.push_back((logits / kSampleTemperature).softmax(0).multinomial(1).item<std::int64_t>());
  }
  return corpus.printable(tokens);
}

void print_header(const Settings& settings, const Corpus& corpus, const Gpt& net,
                  torch::Device device) {
  std::int64_t parameters = 0;
  for (const torch::Tensor& parameter : net->parameters()) parameters += parameter.numel();
  std::cout << "model    " << settings.preset.name << ", " << parameters << " parameters, "
            << settings.dtype << (settings.weights != "fp32" ? " weights, " : ", ")
            << settings.optimizer << ", on " << device << " with " << torch::get_num_threads()
            << " threads\n"
            << "kernels  " << ampengine::describe_kernels(device, pick_dtype(settings.dtype))
            << '\n'
            << "data     " << corpus.size() << ' ' << corpus.unit() << ", " << corpus.vocabulary()
            << " distinct" << (corpus.by_bytes() && !settings.by_bytes ? " (not UTF-8)" : "")
            << '\n'
            << "metrics  " << (settings.out / "metrics.jsonl").string() << '\n'
            << std::flush;
}

using Criterion = decltype(ampengine::AMPCriterion(ampengine::linear_cross_entropy));

std::tuple<Model, ampengine::AMPOptimizer, Criterion> wrap(
    const Gpt& net, const std::shared_ptr<torch::optim::Optimizer>& fused,
    const Settings& settings) {
  const torch::Dtype dtype = pick_dtype(settings.dtype);
  const double max_norm = settings.preset.max_norm;
  if (settings.weights == "fp32") {
    return ampengine::initialize(
        net, fused, ampengine::linear_cross_entropy, dtype,
        {.max_norm = max_norm, .accumulation_steps = settings.accumulate, .fast_cpu_matmul = true});
  }
  const auto [model, optimizer] = ampengine::convert_to_naive_amp(
      net, fused,
      {.dtype = dtype, .clip_grad_norm = max_norm, .accumulation_steps = settings.accumulate});
  // Tokens need no cast down, nor the loss's features one up, so a plain wrapper will do.
  return {Model(net, dtype), optimizer,
          Criterion(ampengine::linear_cross_entropy, dtype, net.ptr())};
}

void run(const Settings& settings, const Corpus& corpus) {
  const Preset& preset = settings.preset;
  const torch::Device device = pick_device(settings.device);
  Report report(settings.out, preset.steps);

  ampengine::keep_freed_memory();
  torch::manual_seed(settings.seed);
  Shape shape = preset.shape;
  shape.vocabulary = std::max(shape.vocabulary, corpus.vocabulary());
  Gpt net(shape, settings.recompute);
  net->to(device);
  print_header(settings, corpus, net, device);

  auto fused = ampengine::get_optimizer(settings.optimizer, net->groups(preset.weight_decay),
                                        preset.lr, {.betas = {0.9, preset.beta2}});
  auto [model, optimizer, criterion] = wrap(net, fused, settings);
  optimizer.set_schedule(
      ampengine::cosine_schedule(preset.warmup_steps, preset.steps, preset.lr_floor));

  const Batches training(corpus.training(), preset, settings.seed, device);
  const Batches validation(corpus.validation(), preset, /*seed=*/0, device);
  auto last_time = Clock::now();
  std::int64_t last_step = 0;
  for (std::int64_t step = 1; step <= preset.steps; ++step) {
    const auto [tokens, targets] = training.at(step);
    const auto inputs = tokens.tensor_split(settings.accumulate);
    const auto labels = targets.tensor_split(settings.accumulate);
    torch::Tensor loss = torch::zeros({}, device);
    ampengine::StepResult result;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const double share =
          static_cast<double>(inputs[i].numel()) / static_cast<double>(tokens.numel());
      optimizer.zero_grad();
      const torch::Tensor mean = criterion(model(inputs[i]), net->head(), labels[i]);
      optimizer.backward(mean, share);
      result = optimizer.step();
      loss.add_(mean.detach(), share);
    }

    // Only the lines below make the host wait for a GPU.
    const bool last = step == preset.steps;
    if (step % kStepsBetweenLines != 0 && !last) continue;
    Metrics metrics{.step = step,
                    .loss = loss.item<double>(),
                    .lr = optimizer.learning_rate(),
                    .scale = optimizer.scaler().get_scale(),
                    .grad_norm = result.grad_norm()};
    metrics.step_ms = std::chrono::duration<double, std::milli>(Clock::now() - last_time).count() /
                      static_cast<double>(step - last_step);
    metrics.tokens_per_s = static_cast<double>(tokens.numel()) / metrics.step_ms * 1000;
    if (last || step % kStepsBetweenEvaluations == 0) {
      const auto count =
          last ? preset.eval_batches : std::min(preset.eval_batches, kQuickEvalBatches);
      metrics.val_loss = evaluate(model, criterion, validation, count);
    }
    report.add(metrics);
    last_time = Clock::now();
    last_step = step;
  }
  const std::string text = sample(model, corpus, shape.context);
  std::cout << "\nsample\n------\n" << text << '\n';
}

}  // namespace

void train(const Settings& settings, const Corpus& corpus) {
  try {
    run(settings, corpus);
  } catch (const c10::Error& error) {
    throw std::runtime_error(error.what_without_backtrace());
  }
}

}  // namespace gpt
