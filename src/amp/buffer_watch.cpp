#include <torch/nn/module.h>

#include "amp/wrappers.h"
#include "ampengine/amp/forward_scope.h"
#include "base/log.h"
#include "hooks/thread_modes.h"
#include "runtime/devices.h"

namespace ampengine::detail {

BufferWatch::BufferWatch(std::shared_ptr<torch::nn::Module> model) : model_(std::move(model)) {
  find_new();
}

std::string BufferWatch::find_new() {
  const std::scoped_lock lock(mutex_);
  const OrdinaryThread ordinary;
  std::string names;
  for (const auto& item : model_->named_buffers()) {
    const at::Tensor& buffer = item.value();
    const bool readable = buffer.defined() && buffer.is_floating_point() &&
                          buffer.element_size() > 1 && buffer.layout() == at::kStrided &&
                          !buffer.is_meta() && !is_capturing(buffer.device());
    if (!readable || known_.contains(item.key()) || buffer.isfinite().all().item<bool>()) continue;
    known_.insert(item.key());
    names += (names.empty() ? "" : ", ") + item.key();
  }
  return names;
}

void BufferWatch::check() {
  const std::string names = find_new();
  if (names.empty()) return;
  log(LogLevel::kWarning,
      "a forward that overflowed left these buffers not finite: " + names +
          ". Evaluation will be wrong until they are reset (BatchNorm: reset_running_stats)");
}

void BufferWatch::note_forward() {
  const bool training = model_->is_training();
  if (trained_.exchange(training) && !training) check();
}

std::shared_ptr<BufferWatch> watch_buffers(std::shared_ptr<torch::nn::Module> model) {
  return std::make_shared<BufferWatch>(std::move(model));
}

void note_forward(BufferWatch& watch) { watch.note_forward(); }

}  // namespace ampengine::detail
