#include "step/backward_pass.h"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <deque>
#include <ranges>

#include "ampengine/detail/bindings.h"
#include "hooks/dispatch.h"
#include "hooks/engine.h"
#include "hooks/leaf_tap.h"
#include "hooks/leaves.h"
#include "hooks/thread_modes.h"
#include "optim/param_groups.h"
#include "optim/param_store.h"
#include "runtime/layout.h"

namespace ampengine::detail {
namespace {

/// The mark of the wrapper that the pass comes from, or an empty one.
LossMark origin_of(const BackwardGraph& graph) {
  LossMark origin;
  for (const auto& mark : graph.marks) {
    if (mark->scaler == nullptr) continue;
    const bool are_unscaled = !origin.scale.defined() && !mark->scale.defined();
    const bool are_alike = origin.scaler == mark->scaler && origin.version == mark->version;
    require<std::logic_error>(
        origin.scaler == nullptr || are_unscaled || (are_alike && origin.caller == nullptr),
        "backward: the loss is scaled twice, or its terms by different scales; add the unscaled "
        "terms up, and pass that sum to one optimizer's backward");
    if (origin.scaler == nullptr) origin = *mark;
  }
  return origin;
}

/// Held by a scaled pass with leaves that no wrapper owns, as another thread's may share them.
std::recursive_mutex strangers_mutex;

class BackwardPass {
 public:
  explicit BackwardPass(const BackwardGraph& graph) : origin_(origin_of(graph)) {
    // A pass inside another starts from gradients that have the outer one's scale.
    const auto outer =
        graph.is_nested && origin_.scaler == nullptr ? PassScope::current() : nullptr;
    if (outer) origin_ = {.scaler = outer->scaler, .scale = outer->scale};
    is_inner_ = outer != nullptr;
    is_of_lone_scaler_ =
        std::ranges::any_of(graph.marks, [](auto& mark) { return mark->scaler == nullptr; });
    add_owner(origin_.caller, graph.is_nested);
    bool has_strangers = false;
    for (const at::Tensor& leaf : graph.leaves) {
      bool is_owned = false;
      if (const WeightRecord* record = attached<WeightRecord>(leaf)) {
        for (const Param* param : record->params | std::views::reverse) {
          is_owned = is_owned || param->store.owner != nullptr;
          add_owner(param->store.owner, graph.is_nested);
        }
      }
      has_strangers = has_strangers || !is_owned;
    }
    if (has_strangers && origin_.scale.defined() && !graph.is_nested)
      locks_.emplace_back(strangers_mutex);
    std::ranges::stable_partition(owners_, [](const Owner& each) { return each.is_own(); });
  }
  BackwardPass(const BackwardPass&) = delete;
  BackwardPass& operator=(const BackwardPass&) = delete;
  ~BackwardPass() {
    for (const Owner& each : owners_) --each.step->passes;
    for (const auto& [leaf, earlier] : strangers_) leaf.mutable_grad() = earlier;
  }

  [[nodiscard]] bool has_owners() const { return !owners_.empty(); }

  void run(const BackwardGraph& graph, c10::function_ref<void()> execute) {
    lock_owners();
    begin(graph);
    if (taps_.empty()) locks_.clear();
    try {
      const PassScope scope(origin_.scaler != nullptr ? std::make_shared<LossMark>(origin_)
                                                      : nullptr);
      execute();
    } catch (...) {
      // An owner's gradients must all be at the same point of its window.
      if (std::ranges::any_of(taps_, &LeafTap::has_written)) end(/*failed=*/true);
      throw;
    }
    if (taps_.empty()) lock_owners();
    end(/*failed=*/false);
  }

 private:
  struct Owner {
    GradientOwner* step;
    PassKind kind;
    [[nodiscard]] bool is_own() const { return kind <= PassKind::kOwnScaler; }
  };

  void add_owner(GradientOwner* step, bool is_nested) {
    // The outer pass has seen to all of its owners' parameters.
    if (step == nullptr || (is_nested && step->passes > 0) ||
        std::ranges::count(owners_, step, &Owner::step) > 0) {
      return;
    }
    const bool shares_scaler = origin_.caller == nullptr && origin_.scaler == &step->scale();
    owners_.push_back({step, step == origin_.caller      ? PassKind::kOwnBackward
                             : shares_scaler             ? PassKind::kOwnScaler
                             : origin_.scaler != nullptr ? PassKind::kOtherWrapper
                             : is_of_lone_scaler_        ? PassKind::kLoneScaler
                                                         : PassKind::kPlain});
    ++step->passes;
    kept_alive_.push_back(step->weak_from_this().lock());
  }

  void lock_owners() {
    std::vector<GradientOwner*> steps = c10::fmap(owners_, [](const Owner& x) { return x.step; });
    std::ranges::sort(steps);
    for (GradientOwner* step : steps) locks_.emplace_back(step->pass_mutex);
  }

  void begin(const BackwardGraph& graph) {
    const OrdinaryThread ordinary;
    const c10::NoGradGuard no_grad;
    const bool scaled = origin_.scale.defined();
    std::unordered_set<const void*> taken;  // by an earlier owner, which has the say
    for (const Owner& each : owners_) {
      const Blend blend = each.step->begin_pass(each.kind);
      const bool blends = blend.keep != 1 || blend.share != 1 || blend.on_device.defined();
      LeafTap::Options options{.widens = scaled || blend.widens, .is_scanned_later = each.is_own()};
      // All get a tap, and not only the graph's leaves, for the sake of passes inside this one.
      for (std::size_t i = 0; (blends || options.widens) && i < each.step->weights().size(); ++i) {
        const at::Tensor& weight = each.step->weights()[i];
        if ((!weight.requires_grad() && !weight.grad().defined()) ||
            !(scaled || blends || is_narrow(weight)) ||
            taken.contains(weight.unsafeGetTensorImpl()))
          continue;
        if (blends) set_factors(options, blend, weight);
        tap(weight, options);
      }
      if (owners_.size() > 1) taken.merge(addresses_of(each.step->weights()));
    }
    // An inner pass hands the gradients of its other leaves back to the outer one, still scaled.
    for (std::size_t i = 0; scaled && !is_inner_ && i < graph.leaves.size(); ++i) {
      const at::Tensor& leaf = graph.leaves[i];
      if (LeafTap::is_on(leaf)) continue;
      strangers_.emplace_back(leaf, std::exchange(leaf.mutable_grad(), {}));
      tap(leaf, {});
    }
  }

  /// `options` may still have them from the weight before.
  static void set_factors(LeafTap::Options& options, const Blend& blend, const at::Tensor& weight) {
    const auto like = at::TensorOptions(moment_type(c10::toRealValueType(weight.scalar_type())))
                          .device(weight.device());
    if (options.share.defined() && options.share.device() == like.device() &&
        options.share.dtype() == like.dtype())
      return;
    if (blend.on_device.defined()) {
      options.keep = blend.on_device[0].to(like);
      options.share = blend.on_device[1].to(like);
    } else {
      options.keep = blend.keep != 1 ? at::full({}, blend.keep, like) : at::Tensor();
      options.share = at::full({}, blend.share, like);
    }
  }

  void tap(const at::Tensor& leaf, LeafTap::Options options) {
    if (origin_.scale.defined()) {
      auto& [inverse_scale, overflowed] = on_devices_[leaf.device()];
      if (!overflowed.defined()) {
        inverse_scale = origin_.scale.to(leaf.device()).reciprocal();
        overflowed = at::zeros({}, inverse_scale.options());
      }
      options.inverse_scale = inverse_scale;
      options.overflowed = overflowed;
    }
    taps_.emplace_back(leaf, std::move(options));
  }

  void end(bool failed) {
    const OrdinaryThread ordinary;
    const c10::NoGradGuard no_grad;
    const NoAutocast no_autocast;
    for (LeafTap& each : taps_) each.finish();
    at::Tensor overflowed;
    const auto add = [&](const at::Tensor& found) {
      if (!found.defined()) return;
      const at::Tensor here = found.to(origin_.scale.options());
      overflowed = overflowed.defined() ? overflowed.maximum(here) : here;
    };
    for (const auto& [device, tensors] : on_devices_) add(tensors.second);
    for (const Owner& each : owners_) {
      if (overflowed.defined() && each.is_own() && !failed) add(each.step->find_overflow());
    }
    for (auto& [leaf, earlier] : strangers_) {
      if (!failed) earlier = sum_unless(overflowed, earlier, leaf.grad());
    }
    for (const Owner& each : owners_) each.step->end_pass(each.kind, overflowed);
  }

  /// On a GPU the host does not know of an overflow, so the gradient that it adds is then zeros.
  static at::Tensor sum_unless(const at::Tensor& overflowed, const at::Tensor& earlier,
                               const at::Tensor& added) {
    if (!added.defined() || (overflowed.is_cpu() && overflowed.item<float>() != 0)) return earlier;
    if (!overflowed.is_cpu())
      stored_values(added).masked_fill_(overflowed.to(added.device(), at::kBool), 0);
    if (!earlier.defined()) return added;
    const bool has_history = earlier.requires_grad() || added.requires_grad();
    const c10::AutoGradMode as_the_pass(has_history);
    if (earlier.layout() != at::kStrided) return added.add(earlier);
    return has_history ? earlier.add(added) : earlier.add_(added);
  }

  /// A hook, or Python's garbage collector, may drop a wrapper during the pass.
  std::vector<std::shared_ptr<GradientOwner>> kept_alive_;
  std::vector<std::unique_lock<std::recursive_mutex>> locks_;  ///< They outlast the taps.
  LossMark origin_;
  bool is_inner_ = false;
  bool is_of_lone_scaler_ = false;
  std::vector<Owner> owners_;
  /// The leaves of a scaled pass that no wrapper owns, each with the `.grad` that it is to be left
  /// with. Nobody would skip their step, so they get nothing from a pass that overflows.
  std::vector<std::pair<at::Tensor, at::Tensor>> strangers_;
  std::unordered_map<c10::Device, std::pair<at::Tensor, at::Tensor>> on_devices_;
  std::deque<LeafTap> taps_;
};

void run_pass(BackwardGraph& graph, c10::function_ref<void()> execute) {
  BackwardPass pass(graph);
  graph.sum_shared_gradients_in_fp32(/*everywhere=*/pass.has_owners() || !graph.marks.empty());
  pass.run(graph, execute);
}

}  // namespace

void watch_backward_passes() { install_engine(run_pass); }

void run_backward_pass(const std::vector<torch::autograd::Edge>& roots, bool accumulates,
                       const std::vector<torch::autograd::Edge>& inputs,
                       c10::function_ref<void()> run) {
  BackwardGraph graph(roots, accumulates, inputs);
  run_pass(graph, run);
}

}  // namespace ampengine::detail
