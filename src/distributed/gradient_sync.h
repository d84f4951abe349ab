#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <optional>
#include <vector>

#include "ampengine/distributed/replicas.h"
#include "distributed/buckets.h"
#include "distributed/sync.h"

namespace ampengine::distributed {

/// Averages an optimizer's gradients over the DATA ranks. A reduce-scatter gives
/// each rank the sum of its own shards. An all-gather then spreads the mean gradients or, with
/// `shard_state`, the updated weights.
///
/// Buckets are summed in a fixed order, each during backward if its gradients are ready by then.
/// Ranks may have sent different numbers of them, so in `average` they first exchange which were
/// sent and which have changed since; then they send the rest, and the changed ones again. The
/// buckets have their own connections, so that other collectives can run while they travel.
class GradientSync {
 public:
  /// What a rank brings to a meeting.
  struct Contribution {
    double count = 0;  ///< Its gradients are the mean over this many batches or tokens.
    std::optional<bool> weighted = std::nullopt;
    bool is_final = false;    ///< It is about to update, and not at the end of a backward pass.
    bool is_new = false;      ///< This rank has run backward since the last all-reduce, if any.
    bool has_mean = false;    ///< Its gradients include an earlier all-reduce of this update.
    bool was_edited = false;  ///< The user has changed the gradients before they were averaged.
    bool has_edited_mean = false;  ///< The user has changed the averaged gradients.
    bool missed_edits =
        false;           ///< The user has had that mean in hand on other ranks, but not here.
    bool reads = false;  ///< With `shard_state`: all ranks need all of the mean.
    bool noted = false;  ///< This rank may have met an overflow that a clip has since hidden.
    bool wide = false;   ///< The means for 16-bit parameters are fp32.
    bool keeps_sparse = false;  ///< The mean of sparse gradients must tell which rows any rank had.
  };
  /// Where the mean is. `kNone`: no rank had anything.
  enum class Mean : std::uint8_t { kNone, kInShards, kInGradients };
  struct Outcome {
    Mean mean;
    bool all_final;
    bool any_noted;
  };

  /// Checks that the ranks have the same model and `settings`, and gives all the first's values.
  /// `model` may be null. With `shard_state`, here and below, each parameter must have its `Shard`.
  GradientSync(const std::vector<at::Tensor>& parameters, std::shared_ptr<torch::nn::Module> model,
               const DataParallelOptions& options, const std::string& settings, const char* call);
  ~GradientSync();
  GradientSync(const GradientSync&) = delete;
  GradientSync& operator=(const GradientSync&) = delete;

  /// Runs a backward pass of the update's last batch, sending gradients as they come. They will be
  /// the mean over `count`.
  void backward(const at::Tensor& loss, bool retain_graph,
                const std::vector<at::Tensor>& parameters, double count);

  /// The ranks meet, and average if any has something new. A refusal throws on all of them.
  Outcome average(const std::vector<at::Tensor>& parameters, Contribution own);

  /// Whether the last `average` took this parameter in, as it is now.
  [[nodiscard]] bool averages(const at::Tensor& parameter) const {
    const std::optional<std::size_t> place = buckets_->find(parameter);
    return place && buckets_->still_fits(*place);
  }
  /// Gives each parameter whose shard has a gradient the other ranks' shards of it.
  void gather_weights();
  /// The connection for what the ranks exchange between `average` and `gather_weights`.
  [[nodiscard]] Group& shard_group();

  /// The first rank's `values`, which are about to change `parameter`. Throws on all ranks unless
  /// they have one shape. An expert's stay as they are.
  [[nodiscard]] static at::Tensor agreed(const at::Tensor& parameter, const at::Tensor& values,
                                         const char* call);

 private:
  [[nodiscard]] Named named(const std::vector<at::Tensor>& parameters) const;
  [[nodiscard]] bool is_planned(const std::vector<at::Tensor>& parameters) const;
  void plan(const std::vector<at::Tensor>& parameters, const std::string& settings,
            const char* call);
  void on_gradient(const at::Tensor& parameter, double factor);
  void broadcast_buffers() const;
  [[nodiscard]] bool on_gpu(std::size_t bucket) const {
    return (*buckets_)[bucket].device().is_cuda();
  }
  void send_gpu_buckets(std::optional<double> factor);
  /// Every rank's contribution, and what holds on any of them.
  struct Meeting {
    std::vector<Contribution> ranks;
    std::vector<bool> sent;          ///< For each bucket.
    std::vector<bool> outdated;      ///< For each bucket: it has changed since it was sent.
    std::vector<bool> has_gradient;  ///< For each parameter.
    /// For each parameter, the sparse dimensions of its gradients. It is 0 if any is dense.
    std::vector<std::int64_t> sparse_dims;
    bool stale;  ///< The parameters no longer fit the plan.
  };
  [[nodiscard]] Meeting meet(const Contribution& own, bool stale,
                             const std::vector<bool>& outdated) const;

  std::shared_ptr<torch::nn::Module> model_;
  DataParallelOptions options_;
  int number_ = 0;  ///< Tells this optimizer's meetings from another's.
  Buckets::Groups groups_;
  std::vector<at::Tensor> synced_;
  std::unique_ptr<Buckets> buckets_;

  std::vector<std::size_t> awaited_;  ///< For each bucket, the gradients that backward still owes.
  std::size_t next_bucket_ = 0;
};

}  // namespace ampengine::distributed
