#include "ampengine/optim/factory.h"

#include "ampengine/optim/fused.h"
#include "base/require.h"
#include "optim/fused_options.h"

namespace ampengine {
namespace {

template <class Fused>
std::shared_ptr<torch::optim::Optimizer> make_fused(const std::vector<ParamGroup>& groups,
                                                    const OptimizerConfig& config) {
  return std::make_shared<Fused>(groups, config);
}

constexpr std::pair<std::string_view, decltype(&make_fused<FusedAdam>)> kOptimizers[] = {
    {"adagrad", make_fused<FusedAdagrad>}, {"adam", make_fused<FusedAdam>},
    {"adamw", make_fused<FusedAdam>},  // with a default weight decay
    {"lamb", make_fused<FusedLAMB>},       {"lion", make_fused<FusedLion>},
    {"muon", make_fused<FusedMuon>},       {"rmsprop", make_fused<FusedRMSprop>},
    {"sgd", make_fused<FusedSGD>},         {"sparse_adam", make_fused<FusedSparseAdam>},
};

}  // namespace

std::shared_ptr<torch::optim::Optimizer> get_optimizer(std::string_view name,
                                                       const std::vector<ParamGroup>& groups,
                                                       double lr, OptimizerConfig config) {
  detail::require(!config.lr || *config.lr == lr, "get_optimizer: lr is given as ", lr,
                  " and, in the config, as ", config.lr.value_or(lr), "; give it once");
  config.lr = lr;
  const std::string lower = detail::factory_name(name);
  if (lower == "adamw") config.weight_decay = config.weight_decay.value_or(0.01);
  std::vector<std::string_view> choices;
  for (const auto& [known, make] : kOptimizers) {
    if (known == lower) return make(groups, config);
    choices.push_back(known);
  }
  choices.pop_back();
  throw std::invalid_argument(c10::str("get_optimizer: unknown name \"", name, "\"; choose ",
                                       c10::Join(", ", choices), " or ",
                                       std::rbegin(kOptimizers)->first));
}

std::shared_ptr<torch::optim::Optimizer> get_optimizer(std::string_view name,
                                                       const std::vector<at::Tensor>& parameters,
                                                       double lr, OptimizerConfig config) {
  return get_optimizer(name, {ParamGroup{.params = parameters}}, lr, std::move(config));
}

}  // namespace ampengine
