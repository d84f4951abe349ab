#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "ampengine/distributed/replicas.h"
#include "distributed/bucket.h"
#include "hooks/write_watch.h"

namespace ampengine::distributed {

/// Moves the gradients and weights of a fixed list of parameters, bucket by bucket. `GradientSync`
/// sees to it that all ranks make the same calls.
///
/// Gradients are not summed in place, as in PyTorch's DDP: a rank's own stay as they are until all
/// have arrived, so that one which has grown or was cleared meanwhile can be sent again.
class Buckets {
 public:
  using Groups = std::map<Ranks, std::shared_ptr<Group>>;

  /// `parameters` are in the order in which backward will probably reach them. The connections that
  /// `groups` lacks are added to it.
  Buckets(const std::vector<at::Tensor>& parameters, const DataParallelOptions& options,
          Groups& groups, const char* call);

  [[nodiscard]] std::size_t size() const { return buckets_.size(); }
  [[nodiscard]] const Bucket& operator[](std::size_t bucket) const { return buckets_[bucket]; }
  [[nodiscard]] std::size_t parameter_count() const { return members_.size(); }
  [[nodiscard]] const at::Tensor& parameter(std::size_t i) const { return members_[i].parameter; }
  [[nodiscard]] const std::vector<std::size_t>& buckets_of(std::size_t i) const {
    return members_[i].buckets;
  }
  [[nodiscard]] std::optional<std::size_t> find(const at::Tensor& parameter) const;
  /// Whether the i-th parameter still has the type, device and layout that it had at the start.
  [[nodiscard]] bool still_fits(std::size_t i) const;

  /// Whether `send` would start without making the host wait for another rank.
  [[nodiscard]] bool has_room(std::size_t bucket) const;
  /// Starts the sum of gradients x `factor` or, without one, of zeros.
  void send(std::size_t bucket, std::optional<double> factor);
  [[nodiscard]] bool sent(std::size_t bucket) const { return factors_[bucket].has_value(); }
  /// For each bucket that was sent, whether `send` would now send something else.
  [[nodiscard]] std::vector<bool> outdated(double factor);
  [[nodiscard]] bool in_flight() const { return std::ranges::any_of(buckets_, &Bucket::in_flight); }
  /// Waits for all, which then count as not sent.
  void finish();

  /// For each parameter with sparse dimensions, a mask over those of where any rank's gradient has
  /// values. For the others it is undefined.
  [[nodiscard]] std::vector<at::Tensor> rows_of_any_rank(
      const std::vector<std::int64_t>& sparse_dims) const;

  /// What the sums become. Only the parameters that are `used` get a gradient.
  struct Means {
    std::vector<bool> used;
    std::function<double(const Group&)> factor;
    bool wide;  ///< Those of 16-bit parameters are fp32.
  };
  /// Gives each parameter the same gradient on every rank, in its own gradient's memory if it can.
  void store_whole(const Means& means);
  /// Gives each parameter's `Shard` its gradient, and leaves the parameter's own as it is.
  void store_shards(const Means& means);
  void drop_sums();
  /// Gives each parameter whose shard has a gradient the other ranks' shards of it.
  void gather_weights();

 private:
  struct Member {
    at::Tensor parameter;
    c10::ScalarType type;
    c10::Device device;
    Sharding sharding;
    std::vector<std::size_t> buckets = {};
    std::optional<detail::GradientMark> sent = std::nullopt;  ///< Its gradient, as it first left.
    at::Tensor leaving = {};  ///< Keeps that alive for a GPU's sending stream.
    at::Tensor gradient =
        {};  ///< A dense copy where it needs one, from its first bucket to its last.

    [[nodiscard]] c10::ScalarType gradient_type(bool wide) const;
  };

  /// Call before a bucket starts: finishes earlier ones on its device until there is room for it.
  void make_room(std::size_t bucket);
  void finish_all();
  /// For a GPU, the stream on which sums are packed and waited for. So it is that stream which
  /// waits for other ranks to make room, and never backward's, which they might be waiting for. It
  /// is made to follow what the current stream has queued so far.
  std::optional<c10::Stream> sending_stream(c10::Device device);
  void store(const Means& means, const Bucket::Vectors& shards);
  void gather(std::vector<at::Tensor> vectors, bool gradients);

  bool sharded_;
  std::vector<Member> members_;
  std::unordered_map<const void*, std::size_t> places_;
  std::vector<Bucket> buckets_;
  std::vector<std::optional<double>> factors_;  ///< With which each bucket was sent.
  std::unordered_map<c10::Device, std::deque<std::size_t>> queues_;  ///< Of the buckets in flight.
  std::unordered_map<c10::Device, c10::Stream> streams_;
};

}  // namespace ampengine::distributed
