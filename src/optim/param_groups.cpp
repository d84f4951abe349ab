#include "optim/param_groups.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "ampengine/optim/factory.h"
#include "base/require.h"
#include "hooks/leaves.h"
#include "hooks/thread_modes.h"
#include "optim/group_options.h"
#include "optim/joined.h"
#include "runtime/devices.h"
#include "runtime/layout.h"

namespace ampengine::detail {

std::vector<at::Tensor> unique_tensors(const std::vector<at::Tensor>& tensors, const char* call) {
  std::unordered_set<const void*> seen;
  std::vector<at::Tensor> unique;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    require(tensors[i].defined(), call, ": parameter ", i, " is an undefined tensor; leave it out");
    if (seen.insert(tensors[i].unsafeGetTensorImpl()).second) unique.push_back(tensors[i]);
  }
  return unique;
}

void list_once(torch::optim::Optimizer& optimizer, const char* call) {
  sync_groups(optimizer);
  std::unordered_set<const void*> seen;
  std::vector<std::vector<at::Tensor>> lists;
  for (const auto& group : optimizer.param_groups()) {
    lists.push_back(unique_tensors(group.params(), call));
    for (const at::Tensor& parameter : lists.back()) {
      require(seen.insert(parameter.unsafeGetTensorImpl()).second, call, ": a parameter of shape ",
              parameter.sizes(), " in group ", lists.size() - 1,
              " is also in an earlier group; list a tied weight in one group only");
    }
  }
  for (std::size_t i = 0; i < lists.size(); ++i) {
    optimizer.param_groups()[i].params() = std::move(lists[i]);
  }
  sync_groups(optimizer);
}

std::vector<at::Tensor> all_parameters(const torch::optim::Optimizer& optimizer) {
  std::vector<at::Tensor> all;
  for (const auto& group : optimizer.param_groups()) {
    all.insert(all.end(), group.params().begin(), group.params().end());
  }
  return all;
}

std::unordered_set<const void*> addresses_of(const std::vector<at::Tensor>& tensors) {
  std::unordered_set<const void*> addresses;
  for (const at::Tensor& tensor : tensors) addresses.insert(tensor.unsafeGetTensorImpl());
  return addresses;
}

std::uint64_t capture_of_first_gpu(const std::vector<at::Tensor>& parameters) {
  const auto on_gpu = std::ranges::find_if(parameters, &at::Tensor::is_cuda);
  return on_gpu != parameters.end() ? capture_id(on_gpu->device()) : 0;
}

void require_replayable(const torch::optim::Optimizer& optimizer,
                        const std::vector<at::Tensor>& parameters) {
  const std::uint64_t capture = capture_of_first_gpu(parameters);
  if (capture == 0) return;
  require<std::logic_error>(
      updates_in_one_pass(optimizer),
      "step: a stock optimizer waits for the GPU, so it cannot be captured in "
      "a CUDA graph; use one of get_optimizer's");
  const auto captured = [&](const at::Tensor& parameter) {
    return !parameter.grad().defined() || capture_id(parameter.device()) == capture;
  };
  require<std::logic_error>(std::ranges::all_of(parameters, captured),
                            "step: a CUDA graph is being captured, and would replay only the part "
                            "of the step that is on its GPU; put all parameters there");
}

}  // namespace ampengine::detail

namespace ampengine {
namespace detail {
namespace {

namespace optim = torch::optim;

/// If the options are of this type, moves the fields that the type has from `config` into them.
template <class Options>
void take_fields(optim::OptimizerOptions& any, OptimizerConfig& config) {
  auto* options = dynamic_cast<Options*>(&any);
  if (options == nullptr) return;
  options->weight_decay(std::exchange(config.weight_decay, {}).value_or(options->weight_decay()));
  if constexpr (requires { options->eps(); }) {
    options->eps(std::exchange(config.eps, {}).value_or(options->eps()));
  }
  if constexpr (requires { options->betas(); }) {
    options->betas(std::exchange(config.betas, {}).value_or(options->betas()));
  }
  if constexpr (requires { options->momentum(); }) {
    options->momentum(std::exchange(config.momentum, {}).value_or(options->momentum()));
  }
  if constexpr (requires { options->nesterov(); }) {
    options->nesterov(std::exchange(config.nesterov, {}).value_or(options->nesterov()));
  }
  if constexpr (requires { options->alpha(); }) {
    options->alpha(std::exchange(config.alpha, {}).value_or(options->alpha()));
    options->centered(std::exchange(config.centered, {}).value_or(options->centered()));
  }
  if constexpr (requires { options->lr_decay(); }) {
    options->lr_decay(std::exchange(config.lr_decay, {}).value_or(options->lr_decay()));
  }
}

std::unique_ptr<optim::OptimizerOptions> group_options(const optim::Optimizer& optimizer,
                                                       OptimizerConfig config, const char* call) {
  const optim::OptimizerOptions& defaults = optimizer.defaults();
  if (is_fused(optimizer))
    return as_group_options(fused_options(defaults, call).for_group(config, call));
  require(config.compact_state != true && config.use_muon != true, call,
          ": the group sets compact_state or use_muon, which need a fused optimizer; see "
          "get_optimizer");
  const NamedOptions given = named_options(config);
  std::unique_ptr<optim::OptimizerOptions> options = defaults.clone();
  if (config.lr) options->set_lr(*config.lr);
  take_fields<optim::AdamOptions>(*options, config);
  take_fields<optim::AdamWOptions>(*options, config);
  take_fields<optim::SGDOptions>(*options, config);
  take_fields<optim::RMSpropOptions>(*options, config);
  take_fields<optim::AdagradOptions>(*options, config);
  config.lr.reset();
  for (const auto& [name, value] : named_options(config)) {
    require(false, call, ": the group sets ", config_name(name),
            ", which this optimizer lacks; leave it unset");
  }
  check_ranges(given, call);
  return options;
}

/// Adagrad makes its state in its constructor, and fails on a parameter that came later.
void add_adagrad_state(optim::Optimizer& optimizer, const optim::OptimizerParamGroup& group) {
  const auto* options = dynamic_cast<const optim::AdagradOptions*>(&group.options());
  if (options == nullptr) return;
  for (const at::Tensor& parameter : group.params()) {
    auto state = std::make_unique<optim::AdagradParamState>();
    state->step(0).sum(at::full_like(parameter.detach(), options->initial_accumulator_value()));
    optimizer.state()[parameter.unsafeGetTensorImpl()] = std::move(state);
  }
}

/// The parameters of an optimizer's first groups, so that adding a group need not read them all
/// again. An optimizer has no place for it, so it is attached to the first parameter.
struct ListedParameters {
  const void* last_group = nullptr;  ///< The memory of its list, to tell that it is the same.
  std::size_t count = 0;
  std::unordered_set<const void*> addresses;
};

bool lists(const optim::Optimizer& optimizer, const at::Tensor& parameter) {
  const auto& groups = optimizer.param_groups();
  const auto first = std::ranges::find_if(groups, [](auto& g) { return !g.params().empty(); });
  if (first == groups.end()) return false;
  auto& listed = attach<ListedParameters>(first->params().front());
  if (listed.count > groups.size() ||
      (listed.count > 0 && groups[listed.count - 1].params().data() != listed.last_group)) {
    listed = {};
  }
  for (; listed.count < groups.size(); ++listed.count) {
    listed.addresses.merge(addresses_of(groups[listed.count].params()));
    listed.last_group = groups[listed.count].params().data();
  }
  // The user may have taken it out of its group since.
  const void* address = parameter.unsafeGetTensorImpl();
  return listed.addresses.contains(address) &&
         addresses_of(all_parameters(optimizer)).contains(address);
}

}  // namespace

void append_group(optim::Optimizer& whole, const ParamGroup& group, const char* call) {
  sync_groups(whole, /*only_new=*/true);
  optim::Optimizer& optimizer = *members_of(whole).back();
  require(dynamic_cast<optim::LBFGS*>(&optimizer) == nullptr, call,
          ": LBFGS works on one group only; make a new LBFGS with all the parameters");

  std::vector<at::Tensor> parameters = unique_tensors(group.params, call);
  for (const at::Tensor& parameter : parameters) {
    require(parameter.is_leaf(), call, ": a tensor of shape ", parameter.sizes(),
            " is the result of an operation; only leaf tensors can be optimized");
    require(!lists(whole, parameter), call, ": a parameter of shape ", parameter.sizes(),
            " is also in an earlier group; list a tied weight in one group only");
    require(!is_fused(optimizer) || kernel_dtype(parameter.scalar_type()), call,
            ": a parameter has type ", parameter.scalar_type(),
            "; fp32, fp16, bf16 and fp64 are supported");
  }
  // Not through Optimizer::add_param_group, which overwrites options with the defaults.
  auto options = group_options(optimizer, group.config, call);
  if (is_fused(optimizer)) {
    const FusedOptions& fused = fused_options(*options, call);
    for (const at::Tensor& parameter : parameters)
      static_cast<void>(fused.rule_for(parameter, call));
  }
  add_adagrad_state(
      optimizer, optimizer.param_groups().emplace_back(std::move(parameters), std::move(options)));
  sync_groups(whole, /*only_new=*/true);
}

}  // namespace detail

void add_param_group(const detail::OptimizerRef& optimizer, const ParamGroup& group) {
  const detail::OrdinaryThread ordinary(*optimizer);
  detail::append_group(*optimizer, group, "add_param_group");
}

}  // namespace ampengine
