#include "amp/wrappers.h"
#include "ampengine/io/checkpoint_file.h"
#include "hooks/thread_modes.h"
#include "io/checkpoint_format.h"
#include "io/named_state.h"
#include "io/replica_files.h"
#include "io/scheduler_state.h"
#include "optim/optimizer_state.h"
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

void add_optimizer(detail::AnyOptimizer optimizer, const std::vector<NamedTensor>& model,
                   Contents& contents) {
  detail::list_once(*optimizer.inner, kSaveCall);
  detail::require_savable(*optimizer.inner, kSaveCall);
  const std::vector<NamedTensor> parameters = name_parameters(*optimizer.inner, model);
  StateDict state =
      by_name(optimizer.wrapper != nullptr ? optimizer.wrapper->state(Copy::kNo, kSaveCall)
                                           : detail::optimizer_state(*optimizer.inner, Copy::kNo),
              *optimizer.inner, parameters);
  for (const NamedTensor& parameter : parameters) {
    // The master is saved in place of the 16-bit weight, which is just the master rounded.
    const std::string& name = parameter.names.front();
    const auto master = state.tensors.extract("master." + name);
    const auto remainder = state.tensors.extract("remainder." + name);
    if (remainder) contents.tensors[kRemainderPrefix + name] = remainder.mapped();
    if (master || remainder) state.scalars["master." + name] = 1;
    if (master || is_outside_model(name))
      contents.tensors[kModelPrefix + name] = master ? master.mapped() : parameter.tensor;
  }
  contents.add(kOptimizerPrefix, state);
}

/// One that has optimizer state has trained, as a GAN's frozen half has, and would be lost.
void drop_frozen(const std::vector<NamedTensor>& model, Contents& contents) {
  contents.texts[kTrainableOnlyKey] = "1";
  for (const NamedTensor& named : model) {
    const std::string state = c10::str(kOptimizerPrefix, "state.", named.names.front(), ".");
    if (!named.frozen || !items_under(contents.tensors, state).empty() ||
        !items_under(contents.texts, state).empty())
      continue;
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

Contents collect(std::int64_t epoch, const std::vector<NamedTensor>& model,
                 detail::AnyOptimizer optimizer, const CheckpointOptions& options) {
  Contents contents;
  contents.texts = {{kVersionKey, std::to_string(kFormatVersion)},
                    {"epoch", std::to_string(epoch)}};
  add_model(model, contents);
  if (optimizer.inner != nullptr) add_optimizer(optimizer, model, contents);
  if (options.trainable_only) drop_frozen(model, contents);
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
  io::check_scaler(optimizer, options, kSaveCall);
  const std::vector<io::NamedTensor> tensors = io::tensors_of(*model.module);
  const io::Replicas replicas(tensors, options.this_rank_alone, kSaveCall);
  replicas.require_own_path(file, kSaveCall);
  const auto together = [&](const std::function<void()>& work) {
    replicas.everyone->agree(kSaveCall, [&] { io::writing(kSaveCall, file, work); });
  };
  io::Contents contents;
  together([&] { contents = io::collect(epoch, tensors, optimizer, options); });
  together([&] {
    io::gather_parts(*replicas.same_weights, io::take_own_part(contents), contents, kSaveCall);
    if (replicas.same_weights->rank() == 0)
      io::write_tensors(file, contents.tensors, contents.texts, /*sealed=*/true);
  });
}

}  // namespace ampengine
