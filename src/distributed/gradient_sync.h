#pragma once

#include <torch/nn/module.h>

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "ampengine/distributed/replicas.h"
#include "distributed/bucket.h"
#include "distributed/sync.h"
#include "hooks/gradient_hooks.h"

namespace ampengine::distributed {

/// Averages an optimizer's gradients over the DATA ranks, once an update.
///
/// Buckets are all-reduced in a fixed order, each during backward if its gradients are ready by
/// then. Ranks may have sent different numbers of them, so in `average` they first exchange which
/// were sent and which have changed since; then they send the rest, and the changed ones again. The
/// buckets have their own connections, so that the user's collectives can run in between.
class GradientSync {
 public:
  /// What a rank's gradients are: `gradient x factor` is a sum of `count` batches or tokens.
  struct Contribution {
    double factor = 1;
    double count = 0;
    std::optional<bool> weighted;
  };

  /// Checks that the ranks have the same model and `settings`, and gives all the first's values.
  /// `model` may be null.
  GradientSync(const std::vector<at::Tensor>& parameters, std::shared_ptr<torch::nn::Module> model,
               const DataParallelOptions& options, const std::string& settings, const char* call);
  ~GradientSync();
  GradientSync(const GradientSync&) = delete;
  GradientSync& operator=(const GradientSync&) = delete;

  /// Runs a backward pass of the update's last batch, sending gradients as they come.
  void overlap(const std::vector<at::Tensor>& parameters, double factor,
               const std::function<void()>& backward);

  /// Leaves every rank with the same mean gradients, and returns whether any rank had something.
  /// `wide`: those of 16-bit parameters are fp32.
  bool average(const std::vector<at::Tensor>& parameters, const Contribution& own, bool wide);

  /// The first rank's `values`, which are about to change `parameter`. Throws on all ranks unless
  /// they have one shape. An expert's stay as they are.
  [[nodiscard]] static at::Tensor agreed(const at::Tensor& parameter, const at::Tensor& values,
                                         const char* call);

 private:
  struct Planned {
    at::Tensor parameter;
    c10::ScalarType type;
    c10::Device device;
    at::DimVector sizes;
  };
  struct Place {
    std::size_t bucket;
    bool arrived = false;
  };

  [[nodiscard]] Named named(const std::vector<at::Tensor>& parameters) const;
  [[nodiscard]] bool is_planned(const std::vector<at::Tensor>& parameters) const;
  void plan(const std::vector<at::Tensor>& parameters, const std::string& settings,
            const char* call);
  void add_bucket(std::vector<at::Tensor> parameters, const char* call);
  void on_gradient(const at::Tensor& parameter);
  void broadcast_buffers() const;
  void send_gpu_buckets(double factor, bool stale);
  [[nodiscard]] at::Tensor report(const Contribution& own, bool stale,
                                  const std::vector<bool>& edited) const;

  std::shared_ptr<torch::nn::Module> model_;
  DataParallelOptions options_;
  std::map<Ranks, std::shared_ptr<Group>> groups_;
  std::vector<at::Tensor> synced_;
  std::vector<Planned> planned_;
  std::vector<Bucket> buckets_;
  std::shared_ptr<detail::GradientListener> listener_;

  std::mutex mutex_;  ///< Backward has a thread for each device.
  std::unordered_map<const void*, Place> places_;
  std::vector<std::size_t> awaited_;  ///< For each bucket, while `overlap` runs.
  double factor_ = 1;
  std::size_t next_bucket_ = 0;
  int passes_ = 0;
  int passes_last_update_ = 1;
  bool warned_ = false;
};

}  // namespace ampengine::distributed
