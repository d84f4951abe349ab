#include "ampengine/optim/factory.h"

#include <algorithm>
#include <cctype>
#include <string>

#include "ampengine/optim/fused.h"
#include "base/require.h"

namespace ampengine {

std::shared_ptr<torch::optim::Optimizer> get_optimizer(std::string_view name,
                                                       const std::vector<ParamGroup>& groups,
                                                       double lr, OptimizerConfig config) {
  detail::require(!config.lr || *config.lr == lr, "get_optimizer: lr is given as ", lr,
                  " and, in the config, as ", config.lr.value_or(lr), "; give it once");
  config.lr = lr;
  std::string lower(name);
  std::ranges::transform(lower, lower.begin(),
                         [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  if (lower == "lamb") return std::make_shared<FusedLAMB>(groups, config);
  if (lower == "muon") return std::make_shared<FusedMuon>(groups, config);
  detail::require(lower == "adam" || lower == "adamw", "get_optimizer: unknown name \"", name,
                  "\"; choose adam, adamw, lamb or muon");
  if (lower == "adamw") config.weight_decay = config.weight_decay.value_or(0.01);
  return std::make_shared<FusedAdam>(groups, config);
}

std::shared_ptr<torch::optim::Optimizer> get_optimizer(std::string_view name,
                                                       const std::vector<at::Tensor>& parameters,
                                                       double lr, OptimizerConfig config) {
  return get_optimizer(name, {ParamGroup{.params = parameters}}, lr, std::move(config));
}

}  // namespace ampengine
