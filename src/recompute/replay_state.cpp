#include "recompute/replay_state.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "ampengine/detail/scripted_module.h"
#include "base/require.h"
#include "hooks/thread_modes.h"
#include "hooks/widening_scope.h"

namespace ampengine::detail {
namespace {

/// Buffers up to this size are always kept, as batch_norm updates its statistics without bumping
/// their version counters. Masks and tables, which no forward changes, can be far larger.
constexpr std::size_t kAlwaysKeptBytes = std::size_t{1} << 16U;

const void* storage_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

/// A script changes a buffer by assigning another tensor to its attribute. Empty for other modules.
std::function<void()> save_attributes(const torch::nn::Module* module) {
  auto* script = dynamic_cast<ScriptedModule*>(const_cast<torch::nn::Module*>(module));
  return script != nullptr ? script->save_attributes() : nullptr;
}

void set_trainable(const std::vector<std::pair<at::Tensor, bool>>& parameters) {
  for (const auto& [parameter, trainable] : parameters) {
    if (parameter.requires_grad() != trainable) parameter.set_requires_grad(trainable);
  }
}

void set_modes(const std::vector<std::pair<torch::nn::Module*, bool>>& modes) {
  for (const auto& [module, training] : modes) {
    if (module->is_training() != training) module->train(training);
  }
}

}  // namespace

ThreadState::ThreadState() : widening_(in_widening_scope(false)) {}

void ThreadState::replay(const std::function<void()>& work) const {
  const OrdinaryThread ordinary;
  const AutocastState present;
  const WideningScope outer = enter_widening(widening_);
  const auto go_back = c10::make_scope_exit([&] {
    leave_widening(outer);
    present.restore();
  });
  autocast_.restore();
  at::autocast::set_autocast_cache_enabled(false);  // no one would clear the cache afterwards
  const c10::AutoGradMode enable_grad(true);
  work();
}

ModuleState::ModuleState(const std::shared_ptr<const torch::nn::Module>& module)
    : root_(module), restore_attributes_(save_attributes(module.get())) {
  std::unordered_set<const void*> seen;
  if (module) add(const_cast<torch::nn::Module&>(*module), seen);  // a replay leaves it as it was
}

// Not `buffers()` and `modules()`, which join a name for each item.
void ModuleState::add(torch::nn::Module& module, std::unordered_set<const void*>& seen) {
  modes_.emplace_back(&module, module.is_training());
  for (const at::Tensor& parameter : module.parameters(/*recurse=*/false)) {
    unkept_.emplace_back(parameter);
    trainable_.emplace_back(parameter, parameter.requires_grad());
  }
  for (const at::Tensor& buffer : module.buffers(/*recurse=*/false)) {
    if (buffer.is_inference() || !seen.insert(buffer.unsafeGetTensorImpl()).second) continue;
    buffers_.push_back({.buffer = buffer,
                        .copy = buffer.tensor_data().clone(),
                        .watch = VersionWatch(buffer),
                        .storage = storage_of(buffer)});
  }
  for (const auto& child : module.children()) add(*child, seen);
}

void ModuleState::drop_unwritten() {
  std::erase_if(buffers_, [&](const Buffer& kept) {
    const bool large = kept.buffer.dim() > 1 && kept.buffer.layout() == at::kStrided &&
                       kept.buffer.nbytes() > kAlwaysKeptBytes;
    if (!large || kept.watch.written() || kept.storage != storage_of(kept.buffer)) return false;
    unkept_.push_back(kept.watch);
    return true;
  });
}

void ModuleState::replay(const std::function<void()>& work) const {
  require<std::logic_error>(std::ranges::none_of(unkept_, &VersionWatch::written),
                            "checkpoint: a parameter or large buffer of the module was changed in "
                            "place since the forward began; run backward before changing it",
                            kMaxNormAdvice);
  auto present_modes = modes_;
  for (auto& [module, training] : present_modes) training = module->is_training();
  auto present_trainable = trainable_;
  for (auto& [parameter, trainable] : present_trainable) trainable = parameter.requires_grad();
  std::vector<std::pair<at::Tensor, VersionWatch>> present;
  present.reserve(buffers_.size());
  const std::function<void()> restore_present_attributes = save_attributes(root_.get());
  const auto go_back = c10::make_scope_exit([&] {
    if (restore_present_attributes) restore_present_attributes();
    set_modes(present_modes);
    set_trainable(present_trainable);
    for (std::size_t i = 0; i < present.size(); ++i) {
      buffers_[i].buffer.set_data(present[i].first);
      present[i].second.rewind();
    }
  });
  if (restore_attributes_) restore_attributes_();
  set_modes(modes_);
  set_trainable(trainable_);
  for (const Buffer& kept : buffers_) {
    present.emplace_back(kept.buffer.tensor_data(), VersionWatch(kept.buffer));
    kept.buffer.set_data(kept.copy.clone());
  }
  work();
}

}  // namespace ampengine::detail
