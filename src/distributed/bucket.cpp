#include "distributed/bucket.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "runtime/streams.h"

namespace ampengine::distributed {
namespace {

constexpr const char* kAveraging = "averaging gradients";

/// to = from x factor, worked out in the wider of their types.
void scale_into(at::Tensor to, const at::Tensor& from, double factor) {
  if (factor == 1) {
    to.copy_(from);
  } else if (to.dtype() == from.dtype()) {
    at::mul_out(to, from, factor);
  } else if (c10::isReducedFloatingType(to.scalar_type())) {
    to.copy_(from.to(at::kFloat).mul(factor));
  } else {
    to.copy_(from).mul_(factor);
  }
}

/// Some rows of a bucket, from `first` on.
struct Rows {
  std::int64_t first;
  at::Tensor values;
};

/// Calls `use(in_rows, in_vector)` with the two views of what the block has in these rows, if any.
/// The second is undefined if the vector is.
void with_block(const Block& block, const Rows& rows, const at::Tensor& vector, const auto& use) {
  const std::int64_t first = std::max(block.first_row, rows.first);
  const std::int64_t count =
      std::min(block.first_row + block.rows, rows.first + rows.values.size(0)) - first;
  if (count <= 0) return;
  const std::int64_t offset = block.offset + (first - block.first_row) * block.stride;
  use(rows.values.narrow(0, first - rows.first, count).narrow(1, block.column, block.length),
      vector.defined() ? vector.as_strided({count, block.length}, {block.stride, 1},
                                           vector.storage_offset() + offset)
                       : vector);
}

/// In the order of the ranks, so that it does not depend on the buckets or on whose shard it is,
/// and in at least fp32. It writes to its arguments, and the result is `own`.
at::Tensor sum_over_ranks(const at::Tensor& own, const at::Tensor& others, std::int64_t rank) {
  std::vector<at::Tensor> rows = others.unbind();
  rows.insert(rows.begin() + rank, own);
  if (rank == 1) std::swap(rows[0], rows[1]);  // the same sum, without the copy at the end
  const at::Tensor sum =
      c10::isReducedFloatingType(own.scalar_type()) ? rows[0].to(at::kFloat) : rows[0];
  for (const at::Tensor& row : std::span(rows).subspan(1)) sum.add_(row);
  return own.copy_(sum);
}

}  // namespace

Bucket::Bucket(BucketLayout layout, at::TensorOptions sums, std::shared_ptr<Group> group)
    : layout_(std::move(layout)), sums_(sums), group_(std::move(group)) {
  std::int64_t filled = 0;
  for (const Block& block : layout_.blocks) {
    filled += block.rows * block.length;
    if (tensors_.empty() || tensors_.back() != block.tensor) tensors_.push_back(block.tensor);
  }
  padded_ = filled < layout_.width * group_->size();
}

bool Bucket::has_own_row(const Block& block) const {
  return group_->rank() >= block.first_row && group_->rank() < block.first_row + block.rows;
}

// On the CPU, copies are a large part of the cost, so this rank's own row does not pass through
// Gloo.
void Bucket::start_sum(const Vectors& values, double factor) {
  finish();
  sum_.reset();
  const c10::NoGradGuard no_grad;
  const auto buffer = [&](std::int64_t count) {
    return padded_ ? at::zeros({count, layout_.width}, sums_)
                   : at::empty({count, layout_.width}, sums_);
  };
  const auto pack = [&](const std::vector<Rows>& parts) {
    for (const Block& block : layout_.blocks) {
      const at::Tensor vector = values(block.tensor);
      for (const Rows& part : parts) {
        with_block(block, part, vector, [&](const at::Tensor& to, const at::Tensor& from) {
          from.defined() ? scale_into(to, from, factor) : static_cast<void>(to.zero_());
        });
      }
    }
  };
  const int rank = group_->rank();
  if (group_->size() == 1 || !sums_.device().is_cpu()) {
    const at::Tensor rows = buffer(group_->size());
    pack({{.first = 0, .values = rows}});
    at::Tensor sum = group_->size() == 1 ? rows[0] : at::empty({layout_.width}, sums_);
    if (group_->size() > 1) pending_ = group_->reduce_scatter_into(sum, rows, kAveraging);
    on_arrival_ = [sum, rows] { return sum; };
    return;
  }
  const at::Tensor own = buffer(1);
  const at::Tensor others = buffer(group_->size() - 1);
  pack({{.first = 0, .values = others.slice(0, 0, rank)},
        {.first = rank, .values = own},
        {.first = rank + 1, .values = others.slice(0, rank)}});
  const at::Tensor received = at::empty(others.sizes(), sums_);
  pending_ = group_->exchange_rows(received, others, kAveraging);
  on_arrival_ = [own, received, rank] { return sum_over_ranks(own[0], received, rank); };
}

void Bucket::start_gather(const Vectors& tensors, c10::ScalarType type) {
  if (group_->size() == 1) return;
  const c10::NoGradGuard no_grad;
  const Rows own{.first = group_->rank(),
                 .values = at::empty({1, layout_.width}, sums_.dtype(type))};
  if (padded_) own.values.zero_();  // it is not read, but old memory must not travel
  std::vector<std::pair<Block, at::Tensor>> targets;
  for (const Block& block : layout_.blocks) {
    const at::Tensor vector = tensors(block.tensor);
    if (vector.defined()) targets.emplace_back(block, vector);
    with_block(block, own, vector, [](const at::Tensor& to, const at::Tensor& from) {
      from.defined() ? to.copy_(from) : to.zero_();
    });
  }
  const Rows rows{.first = 0,
                  .values = at::empty({group_->size(), layout_.width}, own.values.options())};
  pending_ = group_->all_gather_into(rows.values, own.values, "gathering shards");
  on_arrival_ = [own, rows, targets = std::move(targets)] {
    for (const auto& [block, vector] : targets)
      with_block(block, rows, vector,
                 [](const at::Tensor& from, const at::Tensor& to) { to.copy_(from); });
    return at::Tensor();
  };
}

void Bucket::finish() {
  if (!on_arrival_) return;
  pending_.wait();
  const c10::NoGradGuard no_grad;
  sum_ = std::exchange(on_arrival_, nullptr)();
}

void Bucket::take_sum(double factor, const Vectors& shards) {
  const c10::NoGradGuard no_grad;
  const at::Tensor sum = std::exchange(sum_, {});
  // It was allocated on the stream that sent it.
  if (sum.is_cuda()) sum.record_stream(detail::stream_of(sum.device()));
  // A mean that travels in 16 bits is rounded to them here, so that all ranks get the same.
  if (c10::isReducedFloatingType(sum.scalar_type())) sum.mul_(std::exchange(factor, 1));
  for (const Block& block : layout_.blocks) {
    const at::Tensor shard = shards(block.tensor);
    if (!shard.defined() || !has_own_row(block)) continue;
    scale_into(shard.narrow(0, block.offset % block.stride, block.length),
               sum.narrow(0, block.column, block.length), factor);
  }
}

}  // namespace ampengine::distributed
