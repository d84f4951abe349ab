#include "trainer.h"

#include "run/hardware.h"

namespace gpt {
namespace {

auto wrap(const Gpt& net, const Settings& settings) {
  const Preset& preset = settings.preset;
  const torch::Dtype dtype = pick_dtype(settings.dtype);
  const bool muon = settings.optimizer == "muon";
  ampengine::OptimizerConfig config{.betas = {0.9, preset.beta2},
                                    .compact_state = settings.states == "8bit"};
  if (settings.optimizer == "sgd") config = {.momentum = 0.9};
  // With this, one learning rate serves both Muon's matrices and AdamW's parameters.
  if (muon) config.adjust_lr_fn = ampengine::AdjustLr::kMatchRmsAdamW;
  const auto fused = ampengine::get_optimizer(
      settings.optimizer, net->groups(preset.weight_decay, muon), preset.lr, config);
  if (settings.weights == "fp32") {
    return ampengine::initialize(net, fused, ampengine::linear_cross_entropy, dtype,
                                 {.max_norm = preset.max_norm,
                                  .accumulation_steps = settings.accumulate,
                                  .fast_cpu_matmul = true});
  }
  const auto [model, optimizer] =
      ampengine::convert_to_naive_amp(net, fused,
                                      {.dtype = dtype,
                                       .clip_grad_norm = preset.max_norm,
                                       .accumulation_steps = settings.accumulate});
  // Tokens need no cast down, nor the loss's features one up, so a plain wrapper will do.
  return std::tuple(ampengine::AMPModel(net, dtype), ampengine::AMPOptimizer(optimizer),
                    ampengine::AMPCriterion(ampengine::linear_cross_entropy, dtype, net.ptr()));
}

/// A graph holds its own activations, and gradients that stay, which would undo what the first
/// three flags save. Ranks meet on the host in each step, and the profiler waits for the GPU.
bool allows_graph(const Settings& settings) {
  return !settings.recompute && settings.weights == "fp32" && settings.accumulate == 1 &&
         !settings.profile && settings.log_every > 1 && ampengine::get_world_size() == 1;
}

}  // namespace

Trainer::Trainer(const Gpt& net, const Settings& settings)
    : Trainer(wrap(net, settings), settings) {}

Trainer::Trainer(const Wrapped& wrapped, const Settings& settings)
    : model_(std::get<0>(wrapped)),
      optimizer_(std::get<1>(wrapped)),
      criterion_(std::get<2>(wrapped)),
      schedule_(ampengine::cosine_schedule(settings.preset.warmup_steps, settings.preset.steps,
                                           settings.preset.lr_floor)),
      pieces_(settings.accumulate),
      graph_(allows_graph(settings) ? StepGraph::on((*model_).head().device()) : nullptr) {
  // Beside a graph, only the timed steps count towards the next sample.
  constexpr std::int64_t kStepsBetweenSamples = 100;
  optimizer_.watch_precision(
      std::max<std::int64_t>(1, kStepsBetweenSamples / (graph_ ? settings.log_every : 1)));
  optimizer_.set_schedule(schedule_);
}

std::vector<torch::Tensor> Trainer::own_pieces(const torch::Tensor& batch) const {
  return batch.tensor_split(ampengine::get_world_size())
      .at(static_cast<std::size_t>(ampengine::get_rank()))
      .tensor_split(pieces_);
}

torch::Tensor Trainer::loss_of(const torch::Tensor& rows) const {
  return criterion_(model_(rows.slice(1, 0, -1)), (*model_).head(), rows.slice(1, 1));
}

Trainer::Step Trainer::step(const torch::Tensor& batch, bool timed) {
  if (!graph_ || timed) return compute(batch, timed);
  if (!graph_batch_.defined()) graph_batch_ = torch::empty_like(batch);
  graph_batch_.copy_(batch);
  graph_->run([this] { graph_step_ = compute(graph_batch_, /*timed=*/false); });
  return graph_step_;
}

Trainer::Step Trainer::compute(const torch::Tensor& batch, bool timed) {
  Step step{.loss = torch::zeros({}, batch.device())};
  ampengine::MultiTimer timers(timed);
  for (const torch::Tensor& rows : own_pieces(batch)) {
    const auto count = static_cast<double>(rows.size(0));
    optimizer_.zero_grad(/*set_to_none=*/!graph_);
    timers.start("forward");
    const torch::Tensor mean = loss_of(rows);
    step.phases.forward_ms += 1000 * timers.stop("forward");
    if (timed) step.phases.memory_bytes = ampengine::device_memory_used(batch.device());
    timers.start("backward");
    optimizer_.backward(mean, count);
    step.phases.backward_ms += 1000 * timers.stop("backward");
    timers.start("update");
    step.result = optimizer_.step();
    step.phases.update_ms += 1000 * timers.stop("update");
    step.loss.add_(mean.detach(), count / static_cast<double>(batch.size(0)));
  }
  return step;
}

double Trainer::evaluate(const Batches& batches, std::int64_t count) {
  const torch::NoGradGuard no_grad;
  model_->eval();
  torch::Tensor sum = torch::zeros({}, torch::dtype(torch::kFloat64).device(batches.device));
  for (std::int64_t i = 0; i < count; ++i) {
    for (const torch::Tensor& rows : own_pieces(batches.at(i)))
      sum.add_(loss_of(rows), rows.size(0));
  }
  model_->train();
  ampengine::all_reduce(sum);
  return sum.item<double>() / static_cast<double>(count * batches.rows);
}

// The batches depend on the step alone, so the step is all the data position there is.
void Trainer::save(const std::filesystem::path& file, std::int64_t steps_done) const {
  ampengine::save_checkpoint(file, steps_done, model_, optimizer_);
}

std::int64_t Trainer::load(const std::filesystem::path& file) {
  const std::int64_t steps_done = ampengine::load_checkpoint(file, model_, optimizer_);
  optimizer_.set_schedule(schedule_);  // --steps may have changed; the position stays
  return steps_done;
}

}  // namespace gpt
