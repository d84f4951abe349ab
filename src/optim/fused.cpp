#include "ampengine/optim/fused.h"

#include <c10/core/GradMode.h>
#include <torch/serialize/archive.h>

#include <algorithm>

#include "base/require.h"
#include "hooks/dispatch.h"
#include "hooks/own_step_watch.h"
#include "hooks/thread_modes.h"
#include "optim/gather_for_update.h"
#include "optim/group_options.h"
#include "optim/optimizer_state.h"
#include "optim/param_groups.h"
#include "optim/param_table.h"

namespace ampengine::detail {
namespace {

void require_group(const torch::optim::Optimizer& optimizer, std::size_t group, const char* call) {
  require(group < optimizer.param_groups().size(), call, ": there is no group ", group,
          "; the optimizer has ", optimizer.param_groups().size());
}

}  // namespace

/// For the optimizer's own `step()`. Under `AMPOptimizer` or `GradScaler`, `Step` does the work.
struct FusedOptimizer::Buffers {
  ParameterList parameters;
  ParamTable table;
  DeviceDecision clipped;
  DeviceDecision as_they_are;  ///< Never written.
};

FusedOptimizer::FusedOptimizer(const char* name, const std::vector<ParamGroup>& groups,
                               const OptimizerConfig& config)
    : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(),
                as_group_options(FusedOptions(name).with(config, name))),
      buffers_(std::make_unique<Buffers>()) {
  for (const ParamGroup& group : groups) append_group(*this, group, name);
  require(!all_parameters(*this).empty(), name,
          ": the list of parameters is empty; register the model's layers with register_module");
  const auto has_muon = [&](const torch::optim::OptimizerParamGroup& group) {
    return fused_options(group, name).use_muon() && !group.params().empty();
  };
  require(!fused_options(param_groups_[0], name).in_muon() ||
              std::ranges::any_of(param_groups_, has_muon),
          "FusedMuon: no group has use_muon, so this would be AdamW; put the hidden matrices in a "
          "group with {.use_muon = true}");
}

FusedOptimizer::FusedOptimizer(FusedOptimizer&& other) noexcept = default;
FusedOptimizer& FusedOptimizer::operator=(FusedOptimizer&& other) noexcept = default;
FusedOptimizer::~FusedOptimizer() = default;

at::Tensor FusedOptimizer::step(LossClosure closure) {
  const TrainingCall call("step", *this);
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode enable_grad(true);
    loss = closure();
  }
  OwnStepWatch::announce_step(static_cast<torch::optim::Optimizer*>(this));
  const c10::NoGradGuard no_grad;
  const NoAutocast no_autocast;
  auto& [parameters, table, clipped, as_they_are] = *buffers_;
  parameters.refresh(*this, "step");
  require_replayable(*this, parameters.tensors(), capture_of_first_gpu(parameters.tensors()));
  const StepTensors tensors = gather_for_update(*this, /*masters=*/nullptr, "step");
  if (tensors.params.empty()) return loss;
  table.load(tensors);
  // Without a loss scale, the gradients' norm is needed only for clipping.
  const bool clips = tensors.max_grad_norm != HUGE_VAL;
  DeviceDecision& decision = clips ? clipped : as_they_are;
  const c10::Device device = table.decision_device();
  const kernels::DecisionInputs inputs{.decision = decision.on(device),
                                       .max_grad_norm = tensors.max_grad_norm};
  if (clips) table.scan_and_decide(inputs, device);
  table.update(decision);
  tensors.finish_writing();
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
  return fused_options(param_groups_[group], "config").config();
}

void FusedOptimizer::configure(std::size_t group, const OptimizerConfig& config) {
  require_group(*this, group, "configure");
  const FusedOptions& present = fused_options(param_groups_[group], "configure");
  const FusedOptions changed = present.for_group(config, "configure");
  require(changed.use_muon() == present.use_muon(),
          "configure: use_muon cannot change, as Muon and AdamW keep different state; make a new "
          "optimizer");
  assign_options(param_groups_[group].options(), changed);
}

void FusedOptimizer::save(torch::serialize::OutputArchive& archive) const {
  save_state(*this, archive);
}

void FusedOptimizer::load(torch::serialize::InputArchive& archive) { load_state(*this, archive); }

}  // namespace ampengine::detail
