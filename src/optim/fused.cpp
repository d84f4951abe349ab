#include "ampengine/optim/fused.h"

#include <c10/core/GradMode.h>
#include <torch/serialize/archive.h>

#include "diagnostics/require.h"
#include "optim/fused_state.h"
#include "optim/optimizer_state.h"
#include "optim/param_groups.h"
#include "optim/pipeline.h"

namespace ampengine::detail {
namespace {

const char* name_of(Algorithm algorithm) {
  return algorithm == Algorithm::kLamb ? "FusedLAMB" : "FusedAdam";
}

void require_group(const torch::optim::Optimizer& optimizer, std::size_t group, const char* call) {
  require(group < optimizer.param_groups().size(), call, ": there is no group ", group,
          "; the optimizer has ", optimizer.param_groups().size());
}

}  // namespace

FusedOptimizer::FusedOptimizer(Algorithm algorithm, const std::vector<ParamGroup>& groups,
                               const OptimizerConfig& config)
    : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(),
                FusedOptions(algorithm).with(config, name_of(algorithm)).clone()),
      pipeline_(std::make_unique<Pipeline>()) {
  for (const ParamGroup& group : groups) append_group(*this, group, name_of(algorithm));
  require(!all_parameters(*this).empty(), name_of(algorithm),
          ": the list of parameters is empty; register the model's layers with register_module");
}

FusedOptimizer::FusedOptimizer(FusedOptimizer&& other) noexcept = default;
FusedOptimizer& FusedOptimizer::operator=(FusedOptimizer&& other) noexcept = default;
FusedOptimizer::~FusedOptimizer() = default;

at::Tensor FusedOptimizer::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode enable_grad(true);
    loss = closure();
  }
  pipeline_->step(*this, {});
  return loss;
}

void FusedOptimizer::add_param_group(const torch::optim::OptimizerParamGroup& group) {
  require(!group.has_options(),
          "add_param_group: a fused optimizer cannot take LibTorch's options; call "
          "ampengine::add_param_group(optimizer, {parameters, config})");
  append_group(*this, {.params = group.params()}, "add_param_group");
}

OptimizerConfig FusedOptimizer::config(std::size_t group) const {
  require_group(*this, group, "config");
  const FusedOptions& options = fused_options(param_groups_[group], "config");
  const kernels::Hyper& hyper = options.hyper;
  OptimizerConfig config{.lr = hyper.lr,
                         .betas = std::tuple(hyper.beta1, hyper.beta2),
                         .eps = hyper.eps,
                         .weight_decay = hyper.weight_decay,
                         .bias_correction = hyper.bias_correction,
                         .adamw_mode = hyper.adamw_mode};
  if (options.algorithm == Algorithm::kLamb) {
    config.max_grad_norm = options.max_grad_norm;
    config.grad_averaging = hyper.grad_averaging;
    config.use_nvlamb = hyper.use_nvlamb;
  }
  return config;
}

void FusedOptimizer::configure(std::size_t group, const OptimizerConfig& config) {
  require_group(*this, group, "configure");
  // In place: callers may hold a reference to the options.
  const FusedOptions changed =
      fused_options(param_groups_[group], "configure").for_group(config, "configure");
  dynamic_cast<FusedOptions&>(param_groups_[group].options()) = changed;
}

void FusedOptimizer::save(torch::serialize::OutputArchive& archive) const {
  const StateDict state = optimizer_state(*this, Copy::kNo);
  c10::Dict<std::string, at::Tensor> tensors;
  c10::Dict<std::string, double> scalars;
  for (const auto& [name, tensor] : state.tensors) tensors.insert(name, tensor);
  for (const auto& [name, scalar] : state.scalars) scalars.insert(name, scalar);
  archive.write("ampengine_tensors", c10::IValue(tensors));
  archive.write("ampengine_scalars", c10::IValue(scalars));
}

void FusedOptimizer::load(torch::serialize::InputArchive& archive) {
  c10::IValue tensors;
  c10::IValue scalars;
  require<std::runtime_error>(archive.try_read("ampengine_tensors", tensors) &&
                                  archive.try_read("ampengine_scalars", scalars),
                              "load: the archive holds no fused optimizer; it must come from "
                              "saving FusedAdam or FusedLAMB");
  StateDict state;
  for (const auto& item : tensors.toGenericDict()) {
    state.tensors[item.key().toStringRef()] = item.value().toTensor();
  }
  for (const auto& item : scalars.toGenericDict()) {
    state.scalars[item.key().toStringRef()] = item.value().toDouble();
  }
  StateReader reader(state, "load");
  prepare_optimizer_load(*this, reader)();
}

}  // namespace ampengine::detail
