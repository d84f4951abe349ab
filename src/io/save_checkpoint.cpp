#include "amp/optimizer_core.h"
#include "amp/random_state.h"
#include "ampengine/io/checkpoint_file.h"
#include "io/checkpoint_format.h"
#include "io/further_state.h"
#include "io/named_state.h"

namespace ampengine {
namespace io {
namespace {

using detail::Copy;
using detail::require;

constexpr const char* kCall = "save_checkpoint";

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
  detail::list_once(*optimizer.inner, kCall);
  detail::require_savable(*optimizer.inner, kCall);
  const std::vector<NamedTensor> parameters = name_parameters(*optimizer.inner, model);
  StateDict state =
      by_name(optimizer.core != nullptr ? optimizer.core->state(Copy::kNo, kCall)
                                        : detail::optimizer_state(*optimizer.inner, Copy::kNo),
              *optimizer.inner, parameters);
  for (const NamedTensor& parameter : parameters) {
    // A master stands in for its weight, which is its rounding.
    const std::string& name = parameter.names.front();
    const auto master = state.tensors.extract("master." + name);
    if (master) state.scalars["master." + name] = 1;
    if (master || is_outside_model(name))
      contents.tensors[kModelPrefix + name] = master ? master.mapped() : parameter.tensor;
  }
  contents.add(kOptimizerPrefix, state);
}

void add_random_state(Contents& contents) {
  const detail::RandomState random = detail::RandomState::now();
  for (std::size_t i = 0; i < random.states.size(); ++i) {
    contents.tensors[c10::str(kRandomPrefix, "0.", i)] = random.states[i].second;
  }
}

}  // namespace
}  // namespace io

void save_checkpoint(const detail::OutputFile& file, std::int64_t epoch, detail::ModuleRef model,
                     detail::AnyOptimizer optimizer, const CheckpointOptions& options) {
  io::check_scaler(optimizer, options, io::kCall);
  io::writing(io::kCall, file, [&] {
    io::Contents contents;
    contents.texts = {{io::kVersionKey, std::to_string(io::kFormatVersion)},
                      {"epoch", std::to_string(epoch)}};
    const std::vector<io::NamedTensor> tensors = io::tensors_of(*model.module);
    io::add_model(tensors, contents);
    if (optimizer.inner != nullptr) io::add_optimizer(optimizer, tensors, contents);
    if (options.scaler != nullptr) contents.add(io::kScalerPrefix, options.scaler->state_dict());
    if (options.scheduler != nullptr)
      contents.texts[io::kSchedulerKey] = std::to_string(io::step_count(*options.scheduler));
    if (options.extra != nullptr) {
      contents.add(io::kExtraPrefix,
                   {.tensors = options.extra->tensors, .scalars = options.extra->scalars});
      for (const auto& [name, text] : options.extra->texts)
        contents.texts[io::kExtraTextPrefix + name] = text;
    }
    io::add_random_state(contents);
    io::write_tensors(file, contents.tensors, contents.texts, /*sealed=*/true);
  });
}

}  // namespace ampengine
