#include "distributed/buckets.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>
#include <c10/core/Event.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <cmath>

#include "distributed/placement.h"
#include "distributed/sparse_mean.h"
#include "runtime/layout.h"
#include "runtime/streams.h"

namespace ampengine::distributed {
namespace {

/// One bucket travels while the next is packed. Each takes up to twice its size meanwhile.
constexpr std::size_t kMostInFlight = 2;
/// So that the buckets in flight stay small beside the model, there are at least this many.
constexpr std::int64_t kFewestBuckets = 64;
/// That rule makes no bucket smaller than this, and no tensor is cut into smaller ones.
constexpr std::int64_t kSmallBucketBytes = std::int64_t{4} << 20U;

c10::ScalarType sum_type(c10::ScalarType type, const DataParallelOptions& options) {
  if (type != at::kFloat && !c10::isReducedFloatingType(type)) return type;
  return options.bf16_gradients ? at::kBFloat16 : at::kFloat;  // a sum in fp16 could overflow
}

std::int64_t bytes_of(c10::ScalarType type) {
  return static_cast<std::int64_t>(c10::elementSize(type));
}

std::shared_ptr<Group> connected_group(const at::Tensor& parameter, Buckets::Groups& groups,
                                       const char* call) {
  const Ranks ranks = holders(parameter, ParallelMode::DATA);
  std::shared_ptr<Group>& group = groups[ranks];
  if (!group) group = std::make_shared<Group>(ranks);
  // Connecting waits for all ranks, so it must not happen in backward.
  if (group->size() > 1)
    group->all_reduce(at::zeros({1}, parameter.device()), ReduceOp::kSum, call).wait();
  return group;
}

/// Memory that others can see may be another parameter's gradient too.
bool is_reusable(const at::Tensor& grad, const Sharding& sharding, c10::ScalarType type) {
  return grad.defined() && grad.layout() == at::kStrided && grad.scalar_type() == type &&
         detail::is_plain(grad) && !grad.is_conj() && sharding.fits(grad) &&
         !grad.requires_grad() && grad.use_count() == 1 && grad.storage().use_count() == 1;
}

void make_wait(c10::Stream later, c10::Stream earlier) {
  c10::Event event(earlier.device_type());
  event.record(earlier);
  event.block(later);
}

}  // namespace

Buckets::Buckets(const std::vector<at::Tensor>& parameters, const DataParallelOptions& options,
                 Groups& groups, const char* call)
    : sharded_(options.shard_state) {
  // A bucket holds parameters of one kind.
  using Kind = std::tuple<c10::ScalarType, c10::DeviceType, c10::DeviceIndex, int, bool>;
  struct Alike {
    std::shared_ptr<Group> group;
    std::vector<std::pair<std::size_t, const Sharding*>> tensors;
  };
  std::map<Kind, Alike> kinds;
  std::int64_t total_bytes = 0;
  members_.reserve(parameters.size());
  for (const at::Tensor& parameter : parameters) {
    const c10::ScalarType type = parameter.scalar_type();
    const c10::Device device = parameter.device();
    const std::optional<int> owner = sharded_ ? shard_of(parameter)->sharding.owner : std::nullopt;
    Alike& alike = kinds[{type, device.type(), device.index(), marks_of(parameter).experts,
                          owner.has_value()}];
    if (!alike.group) alike.group = connected_group(parameter, groups, call);
    places_[parameter.unsafeGetTensorImpl()] = members_.size();
    members_.push_back({.parameter = parameter,
                        .type = type,
                        .device = device,
                        .sharding = Sharding(parameter, *alike.group, owner)});
    alike.tensors.emplace_back(members_.size() - 1, &members_.back().sharding);
    total_bytes += parameter.numel() * bytes_of(sum_type(type, options));
  }

  const std::int64_t bucket_bytes =
      std::min(options.bucket_bytes, std::max(kSmallBucketBytes, total_bytes / kFewestBuckets));
  for (const auto& [kind, alike] : kinds) {
    const Member& first = members_[alike.tensors.front().first];
    const c10::ScalarType type = sum_type(first.type, options);
    const auto columns = [&](std::int64_t bytes) {
      constexpr std::int64_t kAligned = 32;
      return (bytes - 1) / (bytes_of(type) * alike.group->size() * kAligned) * kAligned + kAligned;
    };
    for (BucketLayout& layout : plan_buckets(alike.tensors, columns(bucket_bytes),
                                             columns(std::max(bucket_bytes, kSmallBucketBytes)))) {
      buckets_.emplace_back(std::move(layout), at::TensorOptions(type).device(first.device),
                            alike.group);
    }
  }
  std::ranges::stable_sort(buckets_, {}, [](const Bucket& each) { return each.tensors().back(); });
  for (std::size_t bucket = 0; bucket < size(); ++bucket) {
    for (const std::size_t i : buckets_[bucket].tensors()) members_[i].buckets.push_back(bucket);
  }
  factors_.resize(size());
}

c10::ScalarType Buckets::Member::gradient_type(bool wide) const {
  return wide && c10::isReducedFloatingType(type) ? at::kFloat : type;
}

std::optional<std::size_t> Buckets::find(const at::Tensor& parameter) const {
  const auto found = places_.find(parameter.unsafeGetTensorImpl());
  return found != places_.end() ? std::optional(found->second) : std::nullopt;
}

bool Buckets::still_fits(std::size_t i) const {
  const Member& member = members_[i];
  const at::Tensor& parameter = member.parameter;
  const Shard* shard = sharded_ ? shard_of(parameter) : nullptr;
  return member.type == parameter.scalar_type() && member.device == parameter.device() &&
         member.sharding.fits(parameter) &&
         (shard == nullptr || shard->sharding == member.sharding);
}

bool Buckets::has_room(std::size_t bucket) const {
  const auto queue = queues_.find(buckets_[bucket].device());
  return queue == queues_.end() || queue->second.size() < kMostInFlight ||
         buckets_[queue->second.front()].ready();
}

void Buckets::make_room(std::size_t bucket) {
  std::deque<std::size_t>& queue = queues_[buckets_[bucket].device()];
  for (; queue.size() >= kMostInFlight; queue.pop_front()) buckets_[queue.front()].finish();
  queue.push_back(bucket);
}

void Buckets::finish_all() {
  for (const auto& [device, queue] : std::exchange(queues_, {})) {
    for (const std::size_t bucket : queue) buckets_[bucket].finish();
  }
}

std::optional<c10::Stream> Buckets::sending_stream(c10::Device device) {
  if (!device.is_cuda()) return std::nullopt;
  auto found = streams_.find(device);
  if (found == streams_.end()) {
    const c10::impl::VirtualGuardImpl gpus(device.type());
    found = streams_.emplace(device, gpus.getStreamFromGlobalPool(device, /*isHighPriority=*/true))
                .first;
  }
  make_wait(found->second, detail::stream_of(device));
  return found->second;
}

// A gradient that is written to or freed before that stream has read it is `outdated`, so what was
// read is not used.
void Buckets::send(std::size_t bucket, std::optional<double> factor) {
  const c10::OptionalStreamGuard on_own_stream(sending_stream(buckets_[bucket].device()));
  make_room(bucket);
  const auto gradient = [&](std::size_t i) {
    Member& member = members_[i];
    const at::Tensor& grad = member.parameter.grad();
    if (!factor || !grad.defined()) return at::Tensor();
    if (grad.layout() == at::kStrided && member.sharding.fits(grad) && detail::is_plain(grad))
      return detail::in_memory_order(grad.tensor_data());
    if (!member.gradient.defined()) {
      // A later backward pass frees a sparse gradient's indices, which must outlast this read.
      if (grad.is_cuda() && grad.is_sparse()) {
        for (const at::Tensor& part : {grad._indices(), grad._values()})
          part.record_stream(detail::stream_of(grad.device()));
      }
      // A sparse gradient's repeated indices are added up in the sum's type, not in 16 bits.
      member.gradient = detail::in_memory_order(member.sharding.laid_out(
          grad.layout() == at::kStrided ? grad : grad.to(buckets_[bucket].sum_type()).to_dense()));
    }
    return member.gradient;
  };
  buckets_[bucket].start_sum(gradient, factor.value_or(1));
  factors_[bucket] = factor.value_or(NAN);
  for (const std::size_t i : buckets_[bucket].tensors()) {
    Member& member = members_[i];
    if (!member.sent) member.leaving = member.sent.emplace(member.parameter).parameter().grad();
    if (bucket == member.buckets.back()) member.gradient.reset();
  }
}

std::vector<bool> Buckets::outdated(double factor) {
  std::vector<bool> result(size());
  for (Member& member : members_) {
    if (!member.sent || member.sent->unchanged()) continue;
    member.gradient.reset();
    for (const std::size_t bucket : member.buckets) result[bucket] = true;
  }
  for (std::size_t bucket = 0; bucket < size(); ++bucket)
    result[bucket] = sent(bucket) && (result[bucket] || factors_[bucket] != factor);
  return result;
}

void Buckets::finish() {
  std::ranges::fill(factors_, std::nullopt);
  for (Member& member : members_) {
    member.sent.reset();
    member.leaving.reset();
    member.gradient.reset();
  }
  for (const auto& [device, stream] : streams_) {
    {
      const c10::StreamGuard on_own_stream(stream);
      for (const std::size_t bucket : std::exchange(queues_[device], {})) buckets_[bucket].finish();
    }
    make_wait(detail::stream_of(device), stream);
  }
  finish_all();
}

std::vector<at::Tensor> Buckets::rows_of_any_rank(
    const std::vector<std::int64_t>& sparse_dims) const {
  std::vector<at::Tensor> masks(members_.size());
  for (std::size_t i = 0; i < members_.size(); ++i) {
    if (sparse_dims[i] == 0 || members_[i].buckets.empty()) continue;
    masks[i] =
        rows_with_gradient(members_[i].parameter, members_[i].parameter.grad(), sparse_dims[i]);
    buckets_[members_[i].buckets.front()]
        .group()
        .all_reduce(masks[i], ReduceOp::kMax, "step")
        .wait();
  }
  return masks;
}

void Buckets::drop_sums() {
  for (Bucket& bucket : buckets_) bucket.drop_sum();
}

void Buckets::store(const Means& means, const Bucket::Vectors& shards) {
  for (Bucket& bucket : buckets_) {
    if (std::ranges::any_of(bucket.tensors(), [&](std::size_t i) { return means.used[i]; }))
      bucket.take_sum(means.factor(bucket.group()), shards);
  }
}

void Buckets::store_whole(const Means& means) {
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> vectors(members_.size());
  for (std::size_t i = 0; i < members_.size(); ++i) {
    if (!means.used[i]) continue;
    const Member& member = members_[i];
    const c10::ScalarType type = member.gradient_type(means.wide);
    at::Tensor& grad = member.parameter.mutable_grad();
    if (!is_reusable(grad, member.sharding, type)) {
      grad.reset();
      grad = at::empty_strided(member.sharding.sizes, member.sharding.strides,
                               at::TensorOptions(type).device(member.device));
    }
    vectors[i] = detail::in_memory_order(grad);
  }
  store(means, [&](std::size_t i) {
    const kernels::Span own = members_[i].sharding.own_span();
    return means.used[i] ? vectors[i].narrow(0, own.offset, own.length) : at::Tensor();
  });
  gather(std::move(vectors), /*gradients=*/true);
}

void Buckets::store_shards(const Means& means) {
  // Each gets its memory as late as it can, while the sums before it give theirs up.
  const auto gradient = [&](std::size_t i) {
    const at::Tensor shard = shard_of(members_[i].parameter)->values;
    if (means.used[i] && (!shard.grad().defined() || shard.grad().is_sparse()))
      shard.mutable_grad() = at::empty_like(shard, members_[i].gradient_type(means.wide));
    return means.used[i] ? detail::in_memory_order(shard.grad()) : at::Tensor();
  };
  store(means, gradient);
  for (std::size_t i = 0; i < members_.size(); ++i) gradient(i);  // an empty one is in no bucket
}

void Buckets::gather_weights() {
  std::vector<at::Tensor> vectors(members_.size());
  for (std::size_t i = 0; i < members_.size(); ++i) {
    // Autograd sees a write to this view as one to the parameter.
    if (shard_of(members_[i].parameter)->values.grad().defined())
      vectors[i] = detail::in_memory_order(members_[i].parameter.detach());
  }
  gather(std::move(vectors), /*gradients=*/false);
}

void Buckets::gather(std::vector<at::Tensor> vectors, bool gradients) {
  const auto narrows = [&](const at::Tensor& vector, const Bucket& bucket) {
    return gradients && bytes_of(bucket.sum_type()) < vector.element_size();
  };
  // On the CPU a message costs less than the copies into a bucket and out of it.
  std::map<Ranks, std::pair<Group*, std::vector<InPlace>>> direct;
  for (std::size_t i = 0; i < members_.size(); ++i) {
    if (!vectors[i].defined() || !vectors[i].is_cpu() || members_[i].buckets.empty()) continue;
    const Bucket& bucket = buckets_[members_[i].buckets.front()];
    if (narrows(vectors[i], bucket)) continue;
    auto& [group, tensors] = direct[bucket.group().ranks()];
    group = &bucket.group();
    tensors.push_back({.whole = std::exchange(vectors[i], {}), .sharding = &members_[i].sharding});
  }
  for (const auto& [ranks, each] : direct) gather_in_place(each.second, *each.first, "step");

  std::map<std::pair<Ranks, c10::DeviceIndex>, std::pair<Group*, at::Tensor>> on_gpus;
  for (std::size_t each = 0; each < size(); ++each) {
    Bucket& bucket = buckets_[each];
    const auto used =
        std::ranges::find_if(bucket.tensors(), [&](std::size_t i) { return vectors[i].defined(); });
    if (used == bucket.tensors().end()) continue;
    const at::Tensor& vector = vectors[*used];
    make_room(each);
    bucket.start_gather([&](std::size_t i) { return vectors[i]; },
                        narrows(vector, bucket) ? bucket.sum_type() : vector.scalar_type());
    if (vector.is_cuda() && bucket.group().size() > 1)
      on_gpus[{bucket.group().ranks(), vector.device().index()}] = {&bucket.group(), vector};
  }
  finish_all();
  // What NCCL has aborted ends unfinished, before the host hears of it. A NaN then makes the step
  // skip such gradients, and keeps such weights from passing for good ones.
  for (const auto& [where, first] : on_gpus) {
    const auto& [group, vector] = first;
    vector[0].masked_fill_(group->all_completed(vector.device(), "step").logical_not(), NAN);
  }
}

}  // namespace ampengine::distributed
