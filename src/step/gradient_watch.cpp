#include "step/gradient_watch.h"

#include <utility>

#include "base/log.h"

namespace ampengine::detail {

std::optional<GradientWatch::Ends> GradientWatch::ends_of(
    const torch::optim::Optimizer& optimizer) {
  std::optional<Ends> ends;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      const at::Tensor& grad = parameter.grad();
      if (!grad.defined()) continue;
      const Seen seen{
          .gradient = grad.unsafeGetTensorImpl(),
          .version = grad.is_inference()
                         ? 0
                         : grad.unsafeGetTensorImpl()->version_counter().current_version()};
      ends = Ends{ends ? ends->front() : seen, seen};
    }
  }
  return ends;
}

void GradientWatch::after_backward(const torch::optim::Optimizer& optimizer, bool scaled) {
  if (!std::exchange(had_backward_, true) && !ends_of(optimizer)) {
    log(LogLevel::kWarning,
        "backward: the loss reached none of the optimizer's parameters, so step() has nothing to "
        "train; check that the optimizer was made from this model's parameters()");
  }
  after_backward_ = scaled && !warned_of_edit_ ? ends_of(optimizer) : std::nullopt;
}

void GradientWatch::before_update(const torch::optim::Optimizer& optimizer) {
  const std::optional<Ends> before = std::exchange(after_backward_, std::nullopt);
  if (!before) return;
  const std::optional<Ends> now = ends_of(optimizer);
  if (!now) return;
  const auto edited = [](const Seen& old, const Seen& present) {
    return old.gradient == present.gradient && old.version != present.version;
  };
  if (!edited(before->front(), now->front()) || !edited(before->back(), now->back())) return;
  warned_of_edit_ = true;
  log(LogLevel::kWarning,
      "step: the gradients were changed while they were still multiplied by the loss scale, so a "
      "clip would be far too strong; call unscale_() first, or clip with AMPOptions::max_norm");
}

}  // namespace ampengine::detail
