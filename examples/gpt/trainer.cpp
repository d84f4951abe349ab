#include "trainer.h"

#include "run/hardware.h"

namespace gpt {
namespace {

auto wrap(const lm::Model& net, const Settings& settings) {
  const Preset& preset = settings.preset;
  const torch::Dtype dtype = pick_dtype(settings.dtype);
  const std::optional<torch::Dtype> matmul_dtype = pick_matmul_dtype(settings.matmul);
  const bool muon = settings.optimizer == "muon";
  ampengine::OptimizerConfig config{.betas = {0.9, preset.beta2},
                                    .compact_state = settings.states == "8bit"};
  if (settings.optimizer == "sgd") config = {.momentum = 0.9};
  // With this, one learning rate serves both Muon's matrices and AdamW's parameters.
  if (muon) config.adjust_lr_fn = ampengine::AdjustLr::kMatchRmsAdamW;
  if (settings.optimizer == "lamb" && settings.update_in_backward) config.max_grad_norm = HUGE_VAL;
  const ampengine::DataParallelOptions data_parallel{.shard_state = settings.shard};
  const auto fused = ampengine::get_optimizer(
      settings.optimizer, net->groups(preset.weight_decay, muon), preset.lr, config);
  if (settings.weights == "fp32") {
    return ampengine::initialize(net, fused, ampengine::linear_cross_entropy, dtype,
                                 {.max_norm = preset.max_norm,
                                  .accumulation_steps = settings.accumulate,
                                  .fast_cpu_matmul = true,
                                  .data_parallel = data_parallel,
                                  .matmul_dtype = matmul_dtype});
  }
  const auto [model, optimizer] = ampengine::convert_to_naive_amp(
      net, fused,
      {.dtype = dtype,
       .clip_grad_norm = settings.update_in_backward ? 0 : preset.max_norm,
       .accumulation_steps = settings.accumulate,
       .data_parallel = data_parallel,
       .update_in_backward = settings.update_in_backward,
       .matmul_dtype = matmul_dtype});
  // Tokens need no cast down, nor the loss's features one up, so a plain wrapper will do.
  return std::tuple(
      ampengine::AMPModel<lm::LanguageModel>(model), ampengine::AMPOptimizer(optimizer),
      ampengine::AMPCriterion(ampengine::linear_cross_entropy, dtype, net, {matmul_dtype}));
}

/// A graph holds its own activations, and gradients that stay, which would undo what the first
/// three flags save. Ranks meet on the host in each step, and the profiler waits for the GPU.
bool allows_graph(const Settings& settings) {
  return !settings.recompute && settings.weights == "fp32" && settings.accumulate == 1 &&
         !settings.profile && settings.log_every > 1 && ampengine::get_world_size() == 1;
}

}  // namespace

Trainer::Trainer(const lm::Model& net, const Settings& settings, bool packed)
    : Trainer(wrap(net, settings), settings, packed) {}

Trainer::Trainer(const Wrapped& wrapped, const Settings& settings, bool packed)
    : model_(std::get<0>(wrapped)),
      optimizer_(std::get<1>(wrapped)),
      criterion_(std::get<2>(wrapped)),
      schedule_(ampengine::cosine_schedule(settings.preset.warmup_steps, settings.preset.steps,
                                           settings.preset.lr_floor)),
      pieces_(settings.accumulate),
      is_lora_(settings.lora_rank.has_value()),
      // In packed samples, the number of tokens that count changes from step to step.
      graph_(allows_graph(settings) && !packed ? StepGraph::on((*model_).head().device())
                                               : nullptr) {
  // Beside a graph, only the timed steps count towards the next sample.
  constexpr std::int64_t kStepsBetweenSamples = 100;
  optimizer_.watch_precision(
      std::max<std::int64_t>(1, kStepsBetweenSamples / (graph_ ? settings.log_every : 1)));
  optimizer_.set_schedule(schedule_);
}

std::vector<lm::Batch> Trainer::own_pieces(const lm::Batch& batch) const {
  const lm::Batch own = batch.piece(ampengine::get_rank(), ampengine::get_world_size());
  std::vector<lm::Batch> pieces;
  pieces.reserve(static_cast<std::size_t>(pieces_));
  for (std::int64_t i = 0; i < pieces_; ++i) pieces.push_back(own.piece(i, pieces_));
  return pieces;
}

torch::Tensor Trainer::loss_of(const lm::Batch& rows) const {
  const torch::Tensor features = model_(rows.tokens, rows.documents);
  return lm::with_matrix((*model_).head(), features.size(-1), [&](const auto& head) {
    return criterion_(features, head, rows.targets);
  });
}

Trainer::Step Trainer::step(const lm::Batch& batch, bool timed) {
  if (!graph_ || timed) return compute(batch, timed);
  if (!graph_batch_.tokens.defined())
    graph_batch_ = {.tokens = torch::empty_like(batch.tokens),
                    .targets = torch::empty_like(batch.targets)};
  graph_batch_.tokens.copy_(batch.tokens);
  graph_batch_.targets.copy_(batch.targets);
  graph_->run([this] { graph_step_ = compute(graph_batch_, /*timed=*/false); });
  return graph_step_;
}

Trainer::Step Trainer::compute(const lm::Batch& batch, bool timed) {
  const torch::Device device = batch.tokens.device();
  Step step{.loss = torch::zeros({}, device)};
  ampengine::MultiTimer timers(timed);
  for (const lm::Batch& rows : own_pieces(batch)) {
    const double count = rows.weight();
    optimizer_.zero_grad(/*set_to_none=*/!graph_);
    timers.start("forward");
    const torch::Tensor mean = loss_of(rows);
    step.phases.forward_ms += 1000 * timers.stop("forward");
    if (timed) step.phases.memory_bytes = ampengine::device_memory_used(device);
    timers.start("backward");
    optimizer_.backward(mean, count);
    step.phases.backward_ms += 1000 * timers.stop("backward");
    timers.start("update");
    step.result = optimizer_.step();
    step.phases.update_ms += 1000 * timers.stop("update");
    step.loss.add_(mean.detach(), count / batch.weight());
  }
  return step;
}

double Trainer::evaluate(const lm::Batches& batches, std::int64_t most_rows) {
  const torch::NoGradGuard no_grad;
  model_->eval();
  torch::Tensor sum = torch::zeros({}, torch::dtype(torch::kFloat64).device(batches.device));
  double weight = 0;
  for (std::int64_t i = 0; i < batches.count_for_validation(most_rows); ++i) {
    const lm::Batch batch = batches.for_validation(i, most_rows);
    for (const lm::Batch& rows : own_pieces(batch)) {
      if (rows.weight() > 0)
        sum.add_(loss_of(rows), rows.weight());  // a short batch leaves some none
    }
    weight += batch.weight();
  }
  model_->train();
  ampengine::all_reduce(sum);
  return sum.item<double>() / weight;
}

// The batches depend on the step alone, so the step is all the data position there is.
void Trainer::save(const std::filesystem::path& file, std::int64_t steps_done) const {
  ampengine::save_checkpoint(file, steps_done, model_, optimizer_, {.trainable_only = is_lora_});
}

std::int64_t Trainer::load(const std::filesystem::path& file) {
  const std::int64_t steps_done = ampengine::load_checkpoint(file, model_, optimizer_);
  optimizer_.set_schedule(schedule_);  // --steps may have changed; the position stays
  return steps_done;
}

}  // namespace gpt
