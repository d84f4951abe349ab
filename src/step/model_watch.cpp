#include "step/model_watch.h"

#include <algorithm>

#include "base/log.h"
#include "hooks/backward_graph.h"
#include "hooks/module_parameters.h"
#include "optim/param_groups.h"

namespace ampengine::detail {

ModelWatch::ModelWatch(std::shared_ptr<torch::nn::Module> model) : model_(std::move(model)) {
  for_each_parameter(*model_, [&](const at::Tensor& parameter) {
    known_.emplace_back(parameter.getIntrusivePtr());
  });
}

void ModelWatch::after_backward(const std::vector<at::Tensor>& parameters, const at::Tensor& loss,
                                Reached reached) {
  check_registered(parameters);
  check_unregistered(parameters, loss, reached);
}

bool ModelWatch::has_any_of(const std::vector<at::Tensor>& parameters) const {
  const std::unordered_set<const void*> wanted = addresses_of(parameters);
  return std::ranges::any_of(
      known_, [&](const WeakTensor& known) { return wanted.contains(known._unsafe_get_target()); });
}

void ModelWatch::check_registered(const std::vector<at::Tensor>& parameters) {
  std::size_t count = 0;
  bool same = true;
  for_each_parameter(*model_, [&](const at::Tensor& parameter) {
    same = same && count < known_.size() &&
           known_[count]._unsafe_get_target() == parameter.unsafeGetTensorImpl();
    ++count;
  });
  if (same) return;

  std::unordered_set<const void*> fine = addresses_of(parameters);
  for (const WeakTensor& known : known_) fine.insert(known._unsafe_get_target());
  constexpr std::size_t kMostNamed = 12;
  std::vector<std::string> names;
  for (const auto& item : model_->named_parameters()) {
    if (item.value().requires_grad() && fine.insert(item.value().unsafeGetTensorImpl()).second)
      names.push_back(item.key());
  }
  known_ = ModelWatch(model_).known_;
  if (names.empty()) return;
  const bool cut = names.size() > kMostNamed;
  names.resize(std::min(names.size(), kMostNamed));
  log(LogLevel::kWarning,
      c10::str("backward: the model has new parameters, which this optimizer does not train: ",
               c10::Join(", ", names), cut ? " and more" : "",
               "; add them with ampengine::add_param_group, or make a new optimizer"));
}

// Assigning a new layer to a module's member does not register it. Its weight then shows only in
// the autograd graph, while a weight with the same inputs gets no gradient.
void ModelWatch::check_unregistered(const std::vector<at::Tensor>& parameters,
                                    const at::Tensor& loss, Reached reached) {
  std::vector<at::Tensor> unused;
  for (const at::Tensor& parameter : parameters) {
    if (!reached(parameter) && parameter.requires_grad() && parameter.dim() >= 2 &&
        seen_without_gradient_.insert(parameter.unsafeGetTensorImpl()).second) {
      unused.push_back(parameter);
    }
  }
  if (unused.empty()) return;
  std::unordered_set<const void*> listed = addresses_of(parameters);
  for (const WeakTensor& known : known_) listed.insert(known._unsafe_get_target());
  std::vector<at::Tensor> strangers = leaves_of(loss);
  std::erase_if(strangers, [&](const at::Tensor& leaf) {
    return leaf.is_nested() || listed.contains(leaf.unsafeGetTensorImpl());
  });
  if (strangers.empty()) return;
  const std::unordered_set<const void*> suspects = addresses_of(unused);
  for (const auto& item : model_->named_parameters()) {
    const at::Tensor& old = item.value();
    const auto could_replace = [&](const at::Tensor& leaf) {
      return leaf.dim() == old.dim() && leaf.size(1) == old.size(1);
    };
    if (!suspects.contains(old.unsafeGetTensorImpl()) ||
        std::ranges::none_of(strangers, could_replace))
      continue;
    return log(LogLevel::kWarning,
               c10::str("backward: ", item.key(),
                        " got no gradient, and a tensor like it did that neither the model nor the "
                        "optimizer lists. If you replaced its layer, do so with replace_module, "
                        "and add the new parameters with ampengine::add_param_group"));
  }
}

}  // namespace ampengine::detail
