#include <algorithm>

#include "amp/wrappers.h"
#include "ampengine/amp/forward_scope.h"
#include "ampengine/detail/mirror_module.h"
#include "base/require.h"
#include "hooks/thread_modes.h"
#include "runtime/devices.h"

namespace ampengine::detail {

BufferWatch::BufferWatch(std::shared_ptr<torch::nn::Module> model)
    : model_(std::move(model)), spoilt_at_start_(find_spoilt()) {}

std::set<std::string> BufferWatch::find_spoilt() const {
  const OrdinaryThread ordinary;
  refresh_if_mirror(model_.get());
  std::set<std::string> names;
  for (const auto& item : model_->named_buffers()) {
    const at::Tensor& buffer = item.value();
    const bool readable = buffer.defined() && buffer.is_floating_point() && buffer.numel() > 0 &&
                          buffer.element_size() > 1 && buffer.layout() == at::kStrided &&
                          !buffer.is_meta() && !is_capturing(buffer.device());
    if (readable && !(buffer.detach().max().item<double>() < HUGE_VAL)) names.insert(item.key());
  }
  return names;
}

void BufferWatch::check() const {
  std::vector<std::string> names;
  std::ranges::set_difference(find_spoilt(), spoilt_at_start_, std::back_inserter(names));
  require<std::runtime_error>(
      names.empty(), "a forward has left NaN or infinity in the model's buffers ",
      c10::Join(", ", names),
      ", which skipping a step cannot undo; reset them, and update them only with finite values");
}

void BufferWatch::note_forward() {
  const bool training = model_->is_training();
  if (trained_ && !training) check();
  trained_ = training;
}

std::shared_ptr<BufferWatch> watch_buffers(std::shared_ptr<torch::nn::Module> model) {
  return std::make_shared<BufferWatch>(std::move(model));
}

void note_forward(BufferWatch& watch) { watch.note_forward(); }

}  // namespace ampengine::detail
