#include "hooks/leaf_tap.h"

#include <ATen/ops/_amp_foreach_non_finite_check_and_unscale.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <exception>
#include <mutex>

#include "base/require.h"
#include "hooks/backward_graph.h"
#include "hooks/leaves.h"
#include "runtime/layout.h"

namespace ampengine::detail {

struct LeafTap::State : Options {
  at::Tensor unscale(const at::Tensor& arrived) const {
    if (!inverse_scale.defined()) return arrived;
    const bool is_shared = arrived.use_count() > 1;
    at::Tensor gradient = is_narrow(arrived) ? arrived.to(at::kFloat) : arrived;
    if (gradient.layout() == at::kStrided && gradient.is_floating_point() &&
        !gradient.is_nested() && (leaf.is_cpu() || leaf.is_cuda()) && !at::GradMode::is_enabled()) {
      if (gradient.is_same(arrived) &&
          (is_shared || gradient.storage().use_count() > 1 || !is_plain(gradient)))
        gradient = gradient.clone();
      at::Tensor found = overflowed;
      at::_amp_foreach_non_finite_check_and_unscale_({gradient}, found, inverse_scale);
    } else {
      gradient = gradient.mul(inverse_scale);
      overflowed.masked_fill_(stored_values(gradient.detach()).isfinite().all().logical_not(), 1);
    }
    return widens ? gradient : gradient.to(arrived.scalar_type());
  }

  /// Returns what autograd still has to add.
  at::Tensor blend(const at::Tensor& gradient) {
    apply_keep();
    if (!leaf.requires_grad()) return {};  // it was frozen after the forward
    const at::Tensor& sum = leaf.grad();
    if (share.defined() && sum.defined() && sum.layout() == at::kStrided &&
        gradient.layout() == at::kStrided && !at::GradMode::is_enabled() &&
        !has_post_accumulate_hook(leaf)) {
      sum.addcmul_(gradient, share);
      return {};
    }
    const at::Tensor wide = widens && is_narrow(gradient) ? gradient.to(at::kFloat) : gradient;
    return share.defined() ? wide.mul(share) : wide;
  }

  void apply_keep() {
    const c10::NoGradGuard no_grad;
    if (!std::exchange(written, true) && keep.defined() && leaf.grad().defined())
      leaf.grad().mul_(keep);
  }

  std::mutex mutex;
  at::Tensor leaf;  ///< Undefined once the tap has ended.
  bool written = false;
};

namespace {

using torch::autograd::variable_list;

/// One comes before the user's hooks on the leaf, and one after them.
struct TapHook final : torch::autograd::FunctionPreHook {
  TapHook(std::shared_ptr<LeafTap::State> its_state, bool first)
      : state(std::move(its_state)), is_first(first) {}

  variable_list operator()(const variable_list& gradients) override {
    const std::scoped_lock lock(state->mutex);
    if (!state->leaf.defined() || !gradients[0].defined() || is_only_captured()) return gradients;
    return {is_first ? state->unscale(gradients[0]) : state->blend(gradients[0])};
  }

  /// Whether an `autograd::grad` inside the pass wants this gradient, to pass it on still scaled.
  static bool is_only_captured() {
    const auto* chosen = torch::autograd::get_current_graph_task_exec_info();
    if (chosen == nullptr || chosen->empty()) return false;
    const auto found = chosen->find(torch::autograd::get_current_node().get());
    return found == chosen->end() || !found->second.needed_;
  }

  std::shared_ptr<LeafTap::State> state;
  bool is_first;
};

bool is_tap_hook(const std::unique_ptr<torch::autograd::FunctionPreHook>& hook) {
  return dynamic_cast<const TapHook*>(hook.get()) != nullptr;
}

/// Null if the leaf has no tap.
LeafTap::State* tap_on(const at::Tensor& leaf) {
  const auto& hooks = torch::autograd::impl::hooks(leaf);
  const auto* hook = hooks.empty() ? nullptr : dynamic_cast<const TapHook*>(hooks.front().get());
  return hook != nullptr && hook->state->leaf.defined() ? hook->state.get() : nullptr;
}

}  // namespace

LeafTap::LeafTap(const at::Tensor& leaf, Options options)
    : state_(std::make_shared<State>()), exceptions_(std::uncaught_exceptions()) {
  static_cast<Options&>(*state_) = std::move(options);
  state_->leaf = leaf;
  auto& hooks = torch::autograd::impl::hooks(leaf);
  std::erase_if(hooks, is_tap_hook);
  hooks.insert(hooks.begin(), std::make_unique<TapHook>(state_, true));
  hooks.push_back(std::make_unique<TapHook>(state_, false));
  // DistributedDataParallel follows each leaf's node, and during the pass also averages the leaves
  // that get no gradient on this rank. So `keep` cannot wait until the end.
  const auto node = torch::autograd::impl::try_get_grad_accumulator(leaf);
  if (node && has_post_hooks(*node)) state_->apply_keep();
}

// When a node throws, `backward` returns at once, while other devices' threads may be in a hook. So
// the hooks are then only silenced, and the next tap removes them.
LeafTap::~LeafTap() {
  const std::scoped_lock lock(state_->mutex);
  const at::Tensor leaf = std::exchange(state_->leaf, {});
  if (std::uncaught_exceptions() == exceptions_)
    std::erase_if(torch::autograd::impl::hooks(leaf), is_tap_hook);
}

void LeafTap::finish() {
  const std::scoped_lock lock(state_->mutex);
  // A tensor's first `register_hook` drops all the hooks that it had.
  require<std::logic_error>(
      tap_on(state_->leaf) == state_.get(),
      "backward: a hook was registered on a leaf during the pass; register it before");
  state_->apply_keep();
}

bool LeafTap::has_written() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->written;
}

bool LeafTap::is_on(const at::Tensor& leaf) { return tap_on(leaf) != nullptr; }

std::optional<LeafTap::Direct> LeafTap::direct(const at::Tensor& leaf) {
  if (!std::ranges::all_of(torch::autograd::impl::hooks(leaf), is_tap_hook) ||
      has_post_accumulate_hook(leaf)) {
    return std::nullopt;
  }
  const State* tap = tap_on(leaf);
  if (tap == nullptr) return Direct();
  if (tap->inverse_scale.defined() && !tap->is_scanned_later) return std::nullopt;
  const auto value = [](const at::Tensor& x) { return x.defined() ? x.item<double>() : 1; };
  return Direct{.factor = value(tap->inverse_scale) * value(tap->share), .widens = tap->widens};
}

double LeafTap::begin_write(const at::Tensor& leaf) {
  State* tap = tap_on(leaf);
  if (tap == nullptr) return 1;
  const std::scoped_lock lock(tap->mutex);
  return std::exchange(tap->written, true) || !tap->keep.defined() ? 1 : tap->keep.item<double>();
}

}  // namespace ampengine::detail
