#include "ampengine/data/sampler.h"

#include <ATen/CPUGeneratorImpl.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <utility>

#include "ampengine/data/loader.h"
#include "base/require.h"

namespace ampengine {

using detail::require;

std::size_t detail::known_size(std::optional<std::size_t> size) {
  require(size.has_value(), "DataParallelSampler: the dataset has no size; override size()");
  return size.value_or(0);
}

DataParallelSampler::DataParallelSampler(std::size_t dataset_size, bool shuffle, std::uint64_t seed,
                                         bool drop_last, int rank, int ranks)
    : dataset_size_(dataset_size),
      shuffle_(shuffle),
      seed_(seed),
      drop_last_(drop_last),
      rank_(static_cast<std::size_t>(rank)),
      ranks_(static_cast<std::size_t>(ranks)) {
  require(rank >= 0 && rank < ranks, "DataParallelSampler: rank is ", rank, " of ", ranks,
          "; it must be from 0 to one less than their number");
  start_epoch(0);
}

void DataParallelSampler::set_epoch(std::int64_t epoch) {
  has_set_epoch_ = true;
  start_epoch(epoch);
}

void DataParallelSampler::start_epoch(std::int64_t epoch) {
  epoch_ = epoch;
  arrange(0);
}

void DataParallelSampler::arrange(std::size_t first) {
  at::Tensor order;
  if (shuffle_) {
    order = at::randperm(static_cast<std::int64_t>(dataset_size_),
                         at::detail::createCPUGenerator(seed_ + static_cast<std::uint64_t>(epoch_)),
                         at::kLong);
  }
  const std::int64_t* shuffled = shuffle_ ? order.const_data_ptr<std::int64_t>() : nullptr;
  indices_.resize(share_of(dataset_size_ - first));
  for (std::size_t i = 0; i < indices_.size(); ++i) {
    const std::size_t place = (first + i * ranks_ + rank_) % dataset_size_;
    indices_[i] = shuffle_ ? static_cast<std::size_t>(shuffled[place]) : place;
  }
  first_ = first;
  taken_ = 0;
}

std::int64_t DataParallelSampler::samples_seen() const {
  return static_cast<std::int64_t>(std::min(first_ + taken_ * ranks_, dataset_size_));
}

void DataParallelSampler::set_samples_seen(std::int64_t samples) {
  const auto seen = static_cast<std::size_t>(samples);
  require(samples >= 0 && seen <= dataset_size_, "set_samples_seen: the count is ", samples,
          "; it must be from 0 to ", dataset_size_);
  if (seen % ranks_ != first_) arrange(seen % ranks_);
  taken_ = seen / ranks_;
}

void DataParallelSampler::reset(std::optional<std::size_t> new_size) {
  const bool moves_on = !has_set_epoch_ && taken_ > 0 && taken_ == indices_.size();
  if (!new_size && !moves_on) return set_samples_seen(0);
  dataset_size_ = new_size.value_or(dataset_size_);
  start_epoch(moves_on ? epoch_ + 1 : epoch_);
}

std::optional<std::vector<std::size_t>> DataParallelSampler::next(std::size_t batch_size) {
  if (taken_ == indices_.size()) return std::nullopt;
  const std::size_t count = std::min(batch_size, indices_.size() - taken_);
  const std::size_t* first = indices_.data() + std::exchange(taken_, taken_ + count);
  return std::vector(first, first + count);
}

void DataParallelSampler::save(torch::serialize::OutputArchive& archive) const {
  archive.write("epoch", c10::IValue(epoch_));
  archive.write("moves_on", c10::IValue(!has_set_epoch_));
  archive.write("taken", c10::IValue(static_cast<std::int64_t>(taken_)));
  archive.write("samples_seen", c10::IValue(samples_seen()));
}

void DataParallelSampler::load(torch::serialize::InputArchive& archive) {
  c10::IValue epoch;
  c10::IValue seen;
  if (archive.try_read("epoch", epoch) && archive.try_read("samples_seen", seen)) {
    require<std::runtime_error>(epoch.isInt() && seen.isInt() && seen.toInt() >= 0 &&
                                    std::cmp_less_equal(seen.toInt(), dataset_size_),
                                "load: the archive holds no DataParallelSampler for this dataset");
    c10::IValue moves_on;
    if (archive.try_read("moves_on", moves_on) && moves_on.isBool() && !moves_on.toBool())
      has_set_epoch_ = true;
    start_epoch(epoch.toInt());
    return set_samples_seen(seen.toInt());
  }
  // The first release saved only this rank's own count.
  c10::IValue taken;
  require<std::runtime_error>(
      archive.try_read("epoch", epoch) && archive.try_read("taken", taken) && epoch.isInt() &&
          taken.isInt() && taken.toInt() >= 0 && taken.toInt() <= std::ssize(indices_),
      "load: the archive holds no DataParallelSampler for this dataset and number of ranks");
  start_epoch(epoch.toInt());
  taken_ = static_cast<std::size_t>(taken.toInt());
}

}  // namespace ampengine
