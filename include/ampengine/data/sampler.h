#pragma once

#include <torch/data/samplers/base.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "ampengine/detail/cxx20.h"
#include "ampengine/distributed/ranks.h"

namespace ampengine {
namespace detail {
/// Throws for a dataset that does not know its size.
std::size_t known_size(std::optional<std::size_t> size);
}  // namespace detail

/// Gives each DATA rank its share of a dataset. The order is 0..n-1 or, shuffled, `randperm` seeded
/// with seed + epoch. It is repeated up to a multiple of the R ranks, or cut to one with
/// `drop_last`, and rank r takes places r, r + R, and so on.
class DataParallelSampler : public torch::data::samplers::Sampler<> {
 public:
  explicit DataParallelSampler(std::size_t dataset_size, bool shuffle = false,
                               std::uint64_t seed = 0, bool drop_last = false,
                               int rank = get_rank(ParallelMode::DATA),
                               int ranks = get_world_size(ParallelMode::DATA));

  template <class Dataset>
    requires(!std::derived_from<Dataset, DataParallelSampler>) &&
            requires(const Dataset& dataset) { detail::known_size(dataset.size()); }
  explicit DataParallelSampler(const Dataset& dataset, bool shuffle = false, std::uint64_t seed = 0,
                               bool drop_last = false)
      : DataParallelSampler(detail::known_size(dataset.size()), shuffle, seed, drop_last) {}

  /// Restarts, in the order of this epoch. Until it is first called, a `reset` after a whole pass
  /// moves on to the next epoch.
  void set_epoch(std::int64_t epoch);
  [[nodiscard]] std::int64_t epoch() const { return epoch_; }
  /// This rank's samples in an epoch.
  [[nodiscard]] std::size_t size() const { return share_of(dataset_size_); }
  /// How far into the epoch's order the ranks are, if each has taken as many samples as this one.
  [[nodiscard]] std::int64_t samples_seen() const;
  /// Goes on from such a count, which may come from another number of ranks.
  void set_samples_seen(std::int64_t samples);

  void reset(std::optional<std::size_t> new_size = std::nullopt) override;
  std::optional<std::vector<std::size_t>> next(std::size_t batch_size) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  [[nodiscard]] std::size_t share_of(std::size_t samples) const {
    return (samples + (drop_last_ ? 0 : ranks_ - 1)) / ranks_;
  }
  void start_epoch(std::int64_t epoch);
  /// Lists this rank's share of the order, from place `first` on.
  void arrange(std::size_t first);

  std::size_t dataset_size_;
  bool shuffle_;
  std::uint64_t seed_;
  bool drop_last_;
  std::size_t rank_;
  std::size_t ranks_;
  std::int64_t epoch_ = 0;
  bool has_set_epoch_ = false;
  std::size_t first_ = 0;
  std::vector<std::size_t> indices_;
  std::size_t taken_ = 0;
};

}  // namespace ampengine
