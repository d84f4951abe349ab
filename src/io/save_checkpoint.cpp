#include <torch/optim/sgd.h>

#include "amp/wrappers.h"
#include "ampengine/io/checkpoint_file.h"
#include "hooks/leaves.h"
#include "hooks/thread_modes.h"
#include "io/checkpoint_format.h"
#include "io/named_state.h"
#include "io/replica_files.h"
#include "io/scheduler_state.h"
#include "optim/joined.h"
#include "optim/optimizer_state.h"
#include "optim/param_groups.h"
#include "runtime/random_state.h"

namespace ampengine {
namespace io {
namespace {

using detail::Copy;
using detail::require;

constexpr const char* kSaveCall = "save_checkpoint";

void add_model(const std::vector<NamedTensor>& model, Contents& contents) {
  for (const NamedTensor& named : model) {
    const std::string stored = kModelPrefix + named.names.front();
    contents.tensors[stored] = named.tensor;
    for (std::size_t i = 1; i < named.names.size(); ++i)
      contents.texts[kModelPrefix + named.names[i]] = stored;
  }
}

/// Whether a parameter that it has trained may have no state in it.
bool may_be_stateless(const torch::optim::Optimizer& optimizer) {
  return !detail::has_known_state(optimizer) ||
         std::ranges::any_of(detail::members_of(optimizer), [](const auto* member) {
           return typeid(*member) == typeid(torch::optim::SGD);
         });
}

/// Adds the names of the parameters that it has state for to `trained`.
void add_optimizer(const OptimizerPart& part, const std::vector<NamedTensor>& model,
                   Contents& contents, std::set<std::string>& trained) {
  const detail::AnyOptimizer optimizer = part.optimizer;
  detail::list_once(*optimizer.inner, kSaveCall);
  detail::require_savable(*optimizer.inner, kSaveCall);
  const std::vector<NamedTensor> parameters = name_parameters(*optimizer.inner, model, part.name);
  StateDict state =
      by_name(optimizer.wrapper != nullptr
                  ? optimizer.wrapper->state(Copy::kNo, kSaveCall)
                  : detail::ParamStore(*optimizer.inner, /*makes_masters=*/false, kSaveCall)
                        .state(Copy::kNo, kSaveCall),
              *optimizer.inner, parameters);
  const bool is_stateless = may_be_stateless(*optimizer.inner);
  for (const NamedTensor& parameter : parameters) {
    if (is_stateless && detail::was_in_graph(parameter.tensor))
      detail::attach<detail::WeightRecord>(parameter.tensor).has_trained = true;
    // The master is saved in place of the 16-bit weight, which is just the master rounded.
    const std::string& name = parameter.names.front();
    const auto master = state.tensors.extract("master." + name);
    const auto remainder = state.tensors.extract("remainder." + name);
    if (remainder) contents.tensors[kRemainderPrefix + name] = remainder.mapped();
    if (master || remainder) state.scalars["master." + name] = 1;
    contents.tensors.emplace(kModelPrefix + name, parameter.tensor);  // if no model has it
    if (master) contents.tensors[kModelPrefix + name] = master.mapped();
    const std::string own = "state." + name + ".";
    if (!items_under(state.tensors, own).empty() || !items_under(state.scalars, own).empty())
      trained.insert(name);
  }
  contents.add(part.prefix, state);
}

/// Adds those that have trained without leaving any state, and says so in the file, for the next
/// save.
void add_other_trained(const std::vector<NamedTensor>& model, Contents& contents,
                       std::set<std::string>& trained) {
  for (const NamedTensor& named : model) {
    const auto* record = detail::attached<detail::WeightRecord>(named.tensor);
    if (record != nullptr && record->has_trained && trained.insert(named.names.front()).second)
      contents.texts[kTrainedPrefix + named.names.front()] = "1";
  }
}

/// One that has trained, as a GAN's frozen half has, would be lost.
void drop_frozen(const std::vector<NamedTensor>& model, const std::set<std::string>& trained,
                 Contents& contents) {
  contents.texts[kTrainableOnlyKey] = "1";
  for (const NamedTensor& named : model) {
    if (!named.frozen || trained.contains(named.names.front())) continue;
    for (const std::string& name : named.names) {
      contents.tensors.erase(kModelPrefix + name);
      contents.tensors.erase(kRemainderPrefix + name);
      contents.texts.erase(kModelPrefix + name);
    }
  }
}

void add_random_state(Contents& contents) {
  for (const auto& [device, state] : detail::RandomState::now().states) {
    contents.tensors[kRandomPrefix +
                     (device.is_cpu() ? "cpu" : "cuda." + std::to_string(device.index()))] = state;
  }
}

Contents collect(std::int64_t epoch, const Parts& parts, const CheckpointOptions& options) {
  Contents contents;
  contents.texts = {{kVersionKey, std::to_string(kFormatVersion)},
                    {"epoch", std::to_string(epoch)}};
  add_model(parts.tensors, contents);
  std::set<std::string> trained;
  for (const OptimizerPart& part : parts.optimizers)
    add_optimizer(part, parts.tensors, contents, trained);
  add_other_trained(parts.tensors, contents, trained);
  const auto is_sharded = [](const auto& item) { return distributed::is_stub(item.second); };
  require(!options.this_rank_alone || std::ranges::none_of(contents.tensors, is_sharded),
          "with shard_state this rank has only a shard of the optimizer's state; turn "
          "this_rank_alone off and call it on all ranks, or leave the optimizer out");
  if (options.trainable_only) drop_frozen(parts.tensors, trained, contents);
  if (options.scaler != nullptr) contents.add(kScalerPrefix, options.scaler->state_dict());
  if (options.scheduler.is_set()) add_scheduler(options.scheduler, contents);
  if (options.extra != nullptr) {
    contents.add(kExtraPrefix,
                 {.tensors = options.extra->tensors, .scalars = options.extra->scalars});
    for (const auto& [name, text] : options.extra->texts)
      contents.texts[kExtraTextPrefix + name] = text;
  }
  add_random_state(contents);
  return contents;
}

}  // namespace
}  // namespace io

void save_checkpoint(const detail::OutputFile& file, std::int64_t epoch, detail::ModuleRef model,
                     detail::AnyOptimizer optimizer, const CheckpointOptions& options) {
  using io::kSaveCall;
  const detail::OrdinaryThread ordinary;
  const io::Parts parts(model, optimizer, options, kSaveCall);
  const io::Replicas replicas(parts.tensors, options.this_rank_alone, kSaveCall);
  replicas.require_own_path(file, kSaveCall);
  const auto together = [&](const std::function<void()>& work) {
    replicas.everyone->agree(kSaveCall, [&] { io::writing(kSaveCall, file, work); });
  };
  io::Contents contents;
  together([&] { contents = io::collect(epoch, parts, options); });
  distributed::Group& group = *replicas.same_weights;
  together([&] {
    // With experts, the ranks that share a file are not all that have its shards.
    if (replicas.have_all_shards()) {
      distributed::require_same_stubs(contents.tensors, kSaveCall);
    } else if (!options.this_rank_alone) {
      distributed::gather_stubs(contents.tensors, kSaveCall);
    }
    io::gather_parts(group, io::take_own_part(contents, parts.optimizers), contents, kSaveCall);
  });
  together([&] { io::write_together(group, file, contents, kSaveCall); });
}

}  // namespace ampengine
