#include "ampengine/optim/fused.h"

#include <c10/core/GradMode.h>
#include <torch/serialize/archive.h>

#include <algorithm>

#include "base/require.h"
#include "hooks/thread_modes.h"
#include "optim/group_options.h"
#include "optim/optimizer_state.h"
#include "optim/param_groups.h"
#include "optim/updater.h"

namespace ampengine::detail {
namespace {

void require_group(const torch::optim::Optimizer& optimizer, std::size_t group, const char* call) {
  require(group < optimizer.param_groups().size(), call, ": there is no group ", group,
          "; the optimizer has ", optimizer.param_groups().size());
}

}  // namespace

/// For the optimizer's own `step()`. `AMPOptimizer` and `GradScaler` bring their own.
struct FusedOptimizer::Buffers {
  explicit Buffers(FusedOptimizer& optimizer) : store(optimizer, /*makes_masters=*/true, "step") {}

  ParamStore store;
  Updater updater{store};
};

FusedOptimizer::FusedOptimizer(const char* name, const std::vector<ParamGroup>& groups,
                               const OptimizerConfig& config)
    : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(),
                as_group_options(FusedOptions(name).with(config, name))) {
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
  if (!buffers_) buffers_ = std::make_unique<Buffers>(*this);
  buffers_->store.follow(*this);
  buffers_->store.refresh("step");
  require_replayable(*this, buffers_->store.weights());
  buffers_->updater.update({});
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
