#include "step/reducer.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <deque>

#include "distributed/gradient_sync.h"
#include "distributed/placement.h"
#include "distributed/sparse_mean.h"
#include "hooks/write_watch.h"
#include "optim/joined.h"
#include "runtime/devices.h"

namespace ampengine::detail {
namespace {

using distributed::GradientSync;
using Mean = GradientSync::Mean;

/// Whether it treats a row without a gradient otherwise than one whose gradient is zero.
bool is_lazy(const torch::optim::Optimizer& optimizer) {
  return std::ranges::any_of(members_of(optimizer), [](const torch::optim::Optimizer* member) {
    return dynamic_cast<const FusedSparseAdam*>(member) != nullptr ||
           dynamic_cast<const FusedAdagrad*>(member) != nullptr;
  });
}

/// Every rank has all of each parameter's state, and gets the whole mean gradient.
class Replicated : public Reducer {
 public:
  Replicated(ParamStore& params, GradState& grads, std::unique_ptr<GradientSync> sync)
      : Reducer(params, grads, /*with_other_ranks=*/true), sync_(std::move(sync)) {}

  [[nodiscard]] bool has_replicas() const override { return true; }

  // The last batch sends its gradients as they come. A CUDA graph cannot hold a collective that the
  // host waits for, so once there is one, it is the step that sends them.
  void backward(const at::Tensor& loss, std::optional<double> weight, bool retain_graph) override {
    watches_.clear();
    if (!may_send() || is_capturing(loss.device())) return loss.backward({}, retain_graph);
    const double count = weight ? grads_->weight() + *weight : grads_->count(/*with_batch=*/true);
    sync_->backward(loss, retain_graph, params_->weights(), count);
  }

  // No rank can know whether a second pass is the last, so only the first is followed by a mean.
  void after_backward() override {
    if (!may_send()) return after_write();
    exchange({.count = grads_->count(/*with_batch=*/true)});
    mean_marks_ =
        c10::fmap(params_->weights(), [](const at::Tensor& x) { return GradientMark(x); });
  }

  // An edit of this rank's own gradient, such as a clip, is not that edit of the mean.
  void after_write() override {
    if (std::exchange(seen_writes_, grads_->writes()) == grads_->writes()) return;
    is_new_ = true;
    watches_.clear();
    if (grads_->batches() == 0 && !grads_->batch_has_pass() && !grads_->is_captured()) return;
    for (const at::Tensor& weight : params_->weights()) {
      if (weight.grad().defined() && !is_capturing(weight.device()))
        watches_.emplace_back(weight, weight.grad());
    }
  }

  bool finish(bool with_batch, Reader reader) override {
    const bool reads = reader != Reader::kNone;
    if (mean_ && !(reads && mean_ == Mean::kInShards)) {
      require<std::logic_error>(!is_new_,
                                "step: a backward pass reached the parameters after unscale_(), "
                                "when the ranks had already averaged; run it before");
      return mean_ != Mean::kNone;
    }
    was_edited_ = was_edited_ || std::ranges::any_of(watches_, [](const Watch& each) {
                    return each.gradient.differs_from(each.weight.grad());
                  });
    params_->shard("step");
    GradientSync::Contribution own{
        .count = grads_->close(with_batch), .is_final = true, .reads = reads};
    is_new_ = is_new_ || seen_writes_ != grads_->writes() || grads_->is_captured() || mean_;
    // The ranks' edits of the mean may differ, and their weights must not.
    own.has_edited_mean =
        !std::ranges::all_of(std::exchange(mean_marks_, {}), &GradientMark::unchanged);
    GradientSync::Outcome outcome = exchange(own);
    // Others were still in `backward`, and may edit the mean before their step.
    own.missed_edits = reader != Reader::kUser;
    while (!outcome.all_final) outcome = exchange(own);
    if (outcome.any_noted) {
      const auto& weights = params_->weights();
      const auto on_gpu = std::ranges::find_if(weights, &at::Tensor::is_cuda);
      if (on_gpu != weights.end() && backend_for(on_gpu->device()) != nullptr)
        grads_->noted().on(on_gpu->device());
      sync_->shard_group()
          .all_reduce(grads_->noted().bytes().view(at::kFloat), ReduceOp::kMax, "step")
          .wait();
    }
    mean_ = outcome.mean;
    return mean_ != Mean::kNone;
  }

  void reset() override {
    watches_.clear();
    mean_marks_.clear();
    mean_.reset();
    has_mean_ = was_edited_ = false;
    is_new_ = true;
  }

 protected:
  [[nodiscard]] bool may_send() const {
    return grads_->next_step_updates() && !has_mean_ && !grads_->is_captured();
  }

  std::unique_ptr<GradientSync> sync_;
  std::optional<Mean> mean_;  ///< Where `finish` has left the mean.

 private:
  struct Watch {
    Watch(at::Tensor its_weight, at::Tensor grad)
        : weight(std::move(its_weight)), gradient(std::move(grad)) {}
    at::Tensor weight;
    WriteWatch gradient;
  };

  GradientSync::Outcome exchange(GradientSync::Contribution own) {
    watches_.clear();
    own.weighted = grads_->weighted();
    own.is_new = is_new_ || !has_mean_;
    own.has_mean = has_mean_ && !params_->sharded();
    own.was_edited = was_edited_;
    // The host cannot read a GPU's note without waiting.
    own.noted = grads_->may_have_noted() &&
                (grads_->noted().device().is_cuda() || grads_->noted().read() > 0);
    own.wide = grads_->is_wide();
    own.keeps_sparse = is_lazy(params_->optimizer());
    const GradientSync::Outcome outcome = sync_->average(params_->weights(), own);
    has_mean_ = true;
    is_new_ = false;
    seen_writes_ = grads_->writes();
    return outcome;
  }

  bool has_mean_ = false;  ///< The ranks have averaged at least once for this update.
  bool is_new_ = true;     ///< This rank's gradients have changed since.
  std::int64_t seen_writes_ = 0;
  std::vector<GradientMark> mean_marks_;  ///< The mean, as `backward` left it.
  std::deque<Watch> watches_;             ///< This rank's own gradients.
  bool was_edited_ = false;
};

/// Each rank gets the mean gradient of its shards alone, and `.grad` stays its own.
class Sharded final : public Replicated {
 public:
  using Replicated::Replicated;

  void after_backward() override { after_write(); }

  void prepare_update(DecisionOptions& options) override {
    if (mean_ == Mean::kInGradients) cut_gradients();
    options.shards = &sync_->shard_group();
    // On the device, so that the host need not wait for the scan.
    options.with_other_ranks = [&shards = *options.shards](const Totals& own, c10::Device device) {
      const at::Tensor row =
          at::cat(c10::fmap(own, [&](const at::Tensor& total) { return total.to(device); }));
      const at::Tensor rows = at::empty({shards.size(), row.numel()}, row.options());
      shards.all_gather_into(rows, row, "step").wait();
      return Totals{rows.flatten()};
    };
    Reducer::prepare_update(options);
  }

  void publish() override { sync_->gather_weights(); }

  void reset() override {
    Replicated::reset();
    is_cut_ = false;
    for (const at::Tensor& weight : params_->weights()) {
      if (distributed::Shard* shard = distributed::shard_of(weight))
        shard->values.mutable_grad().reset();
    }
  }

 private:
  /// Gives each shard its part of the whole mean, which the user has had in hand.
  void cut_gradients() {
    params_->shard("step");
    std::string with_gradients;
    for (const auto& param : params_->params()) {
      const at::Tensor& grad = param->weight.grad();
      with_gradients += grad.defined() ? '1' : '0';
      require<std::logic_error>(!grad.defined() || sync_->averages(param->weight),
                                "step: a parameter was unfrozen, added or given a gradient after "
                                "unscale_(), which shard_state cannot follow; do it before");
      param->held().mutable_grad() =
          grad.defined() ? param->held_part(grad.detach().to_dense()) : at::Tensor();
      if (grad.defined() && grad.is_sparse() && is_lazy(params_->optimizer())) {
        distributed::keep_only(
            distributed::rows_with_gradient(param->weight, grad, grad.sparse_dim()), param->weight,
            /*in_shard=*/true);
      }
    }
    if (std::exchange(is_cut_, true)) return;  // a second try, and the other ranks have gone on
    // Ranks that differ now would exchange other shards.
    distributed::World::get()
        .group(ParallelMode::DATA)
        .meet("step", c10::str(" with gradients for ", std::ranges::count(with_gradients, '1'),
                               " parameters, pattern ", std::hash<std::string>()(with_gradients)));
  }

  bool is_cut_ = false;
};

}  // namespace

std::unique_ptr<Reducer> Reducer::make(ParamStore& params, GradState& grads,
                                       const DataParallelOptions& options,
                                       const std::string& settings,
                                       std::shared_ptr<torch::nn::Module> model, const char* call) {
  // Also on one rank, so that a program which works there works on several.
  if (options.enabled && options.shard_state) require_shardable(params.optimizer(), call);
  if (!options.enabled || get_world_size(ParallelMode::DATA) == 1) {
    require(
        !params.has_sharded_state(), call,
        ": this rank has only a shard of the optimizer's state; leave data_parallel.enabled on");
    return std::make_unique<Reducer>(params, grads, options.enabled && get_world_size() > 1);
  }
  const auto lacks_kernels = [](const at::Tensor& x) { return backend_for(x.device()) == nullptr; };
  if (options.shard_state) params.start_sharding(call);
  auto sync = std::make_unique<GradientSync>(
      params.weights(), std::move(model), options,
      c10::str(settings, "\nparameters without fused kernels ",
               options.shard_state ? std::ranges::count_if(params.weights(), lacks_kernels) : 0),
      call);
  // The state is cut only once the ranks have agreed, so that an error leaves it whole.
  options.shard_state ? params.shard(call) : params.make_whole(call);
  if (options.shard_state) return std::make_unique<Sharded>(params, grads, std::move(sync));
  return std::make_unique<Replicated>(params, grads, std::move(sync));
}

void Reducer::prepare_update(DecisionOptions& options) {
  if (!with_other_ranks_ || !distributed::is_spread(params_->weights())) return;
  options.spread = &params_->weights();
  options.with_other_ranks = [](const Totals& own, c10::Device /*device*/) {
    kernels::Sums sum;
    for (const at::Tensor& total : own)
      sum = kernels::merge(sum, Readback(total).get<kernels::Sums>());
    distributed::Group& everyone = distributed::World::get().group(ParallelMode::GLOBAL);
    everyone.meet("step", " for the gradient norm");
    return Totals{everyone.all_gather(DeviceValue(sum).bytes(), "step").flatten()};
  };
}

}  // namespace ampengine::detail
