#include "io/parts.h"

#include <algorithm>

#include "amp/optimizer_link.h"
#include "io/checkpoint_format.h"
#include "io/named_state.h"

namespace ampengine::io {

Parts::Parts(const detail::ModuleRef& model, detail::AnyOptimizer optimizer,
             const CheckpointOptions& options, const char* call) {
  using detail::require;
  require(optimizer.wrapper == nullptr || options.scaler == nullptr, call,
          ": options.scaler is set, but the AMPOptimizer brings its own; leave it null");
  std::vector<std::pair<std::string, const torch::nn::Module*>> models = {{"", model.module}};
  if (optimizer.inner != nullptr)
    optimizers.push_back({.name = "", .prefix = kOptimizerPrefix, .optimizer = optimizer});
  for (const CheckpointPart& part : options.also) {
    const std::string prefix = "#" + part.name + ".";
    require(!part.name.empty() && part.name.find_first_of(".#") == std::string::npos &&
                std::ranges::count(prefixes_, prefix) == 0,
            call, ": a part of options.also is named ", quote(part.name),
            "; each needs a name of its own, without . or #");
    prefixes_.push_back(prefix);
    detail::refresh_if_mirror(part.model.module);  // the options may be older than its attributes
    models.emplace_back(prefix, part.model.module);
    if (part.optimizer.inner == nullptr) continue;
    const auto same = [&](const OptimizerPart& other) {
      return other.optimizer.inner == part.optimizer.inner;
    };
    require(std::ranges::none_of(optimizers, same), call, ": the optimizer of ", quote(part.name),
            " is given twice; give it with one of its models only");
    optimizers.push_back({.name = part.name,
                          .prefix = kAlsoPrefix + part.name + "." + kOptimizerPrefix,
                          .optimizer = part.optimizer});
  }
  for (OptimizerPart& part : optimizers) {
    if (part.optimizer.wrapper == nullptr && options.scaler == nullptr)
      part.optimizer.wrapper = detail::wrapper_of(*part.optimizer.inner);
  }
  tensors = tensors_of(models);
}

bool Parts::is_foreign(const std::string& name) const {
  return is_outside_model(name) && std::ranges::none_of(prefixes_, [&](const std::string& prefix) {
           return name.starts_with(prefix);
         });
}

}  // namespace ampengine::io
