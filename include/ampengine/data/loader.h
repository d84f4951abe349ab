#pragma once

#include <torch/cuda.h>
#include <torch/data/dataloader/stateless.h>
#include <torch/data/example.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "ampengine/data/sample_generator.h"
#include "ampengine/data/sampler.h"
#include "ampengine/detail/tensor_tree.h"

namespace ampengine {

struct DataLoaderOptions {
  /// On each rank.
  std::size_t batch_size = 1;
  bool shuffle = false;
  std::uint64_t seed = 1024;
  /// Off, every rank gets the whole dataset.
  bool add_sampler = true;
  /// Leaves out a last batch that is short.
  bool drop_last = false;
  /// Puts each batch's tensors in pinned memory, where there is a GPU.
  bool pin_memory = false;
  std::size_t num_workers = 0;
};

namespace detail {

template <class Data, class Target>
struct TensorTree<torch::data::Example<Data, Target>> {
  static constexpr bool kHasTensors = true;
  static void visit(torch::data::Example<Data, Target>& example, const auto& use) {
    for_each_tensor(example.data, use);
    if constexpr (requires { example.target; }) for_each_tensor(example.target, use);
  }
};

/// One batch's samples. The epoch travels with them, as workers run ahead of the loop.
struct BatchRequest {
  [[nodiscard]] std::size_t size() const { return indices.size(); }

  std::vector<std::size_t> indices;
  std::int64_t epoch = 0;
};

/// What the loader's workers run.
template <class Dataset>
struct FetchingDataset {
  using BatchType = typename Dataset::BatchType;

  BatchType get_batch(const BatchRequest& request) {
    FetchScope scope(seed, request.epoch);
    if (has_workers) {
      std::vector<std::uint64_t> numbers(request.indices.begin(), request.indices.end());
      numbers.insert(numbers.end(), {samples, rank});
      scope.replace_default_generator(std::move(numbers));
    }
    BatchType batch = dataset.get_batch(request.indices);
    for_each_tensor(batch, [&](at::Tensor& tensor) {
      if (pin && tensor.defined() && tensor.is_cpu()) tensor = tensor.pin_memory();
    });
    return batch;
  }

  Dataset dataset;
  bool pin;
  std::uint64_t seed;
  bool has_workers;
  /// These two keep apart the random numbers of other datasets, and of ranks with the same samples.
  std::uint64_t samples;
  std::uint64_t rank;
};

/// LibTorch's loader hides its sampler, so it gets this view of one. The owner does the resetting.
struct SamplerView {
  using BatchRequestType = BatchRequest;
  void reset() {}
  [[nodiscard]] std::optional<BatchRequest> next(std::size_t batch_size) const {
    std::optional<std::vector<std::size_t>> indices = sampler->next(batch_size);
    if (!indices) return std::nullopt;
    return BatchRequest{.indices = std::move(*indices), .epoch = sampler->epoch()};
  }
  DataParallelSampler* sampler;
};

/// LibTorch's loader, which by itself refuses to start again after a `break`.
template <class Dataset>
struct RestartableLoader : torch::data::StatelessDataLoader<FetchingDataset<Dataset>, SamplerView> {
  using torch::data::StatelessDataLoader<FetchingDataset<Dataset>,
                                         SamplerView>::StatelessDataLoader;
  RestartableLoader(const RestartableLoader&) = delete;
  RestartableLoader& operator=(const RestartableLoader&) = delete;
  ~RestartableLoader() override = default;

  auto restart() {
    this->shuttle_.drain();
    return this->begin();
  }
};

}  // namespace detail

/// Batches of this rank's share of a LibTorch dataset, in one order for any number of workers.
template <class Dataset>
class DataLoader {
 public:
  using Batch = typename Dataset::BatchType;

  class Iterator {
   public:
    // NOLINTBEGIN(readability-identifier-naming): the standard library's names
    using value_type = Batch;
    using difference_type = std::ptrdiff_t;
    // NOLINTEND(readability-identifier-naming)

    Iterator(DataLoader& loader, torch::data::Iterator<Batch> next)
        : loader_(&loader), next_(std::move(next)) {
      count();
    }

    Batch& operator*() const { return *next_; }
    Batch* operator->() const { return &*next_; }
    Iterator& operator++() {
      ++next_;
      count();
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t /*end*/) const {
      return next_ == loader_->loader_.end();
    }

   private:
    void count() {
      const bool at_end = *this == std::default_sentinel;
      if (!at_end)
        loader_->seen_ = std::min(loader_->seen_ + loader_->joint_batch(), loader_->samples_);
      const std::int64_t left = loader_->samples_ - loader_->seen_;
      // The order is repeated up to a multiple of the ranks, which may fill a last batch.
      const bool drops_rest =
          loader_->options_.drop_last && left <= loader_->joint_batch() - loader_->ranks_;
      loader_->pass_was_whole_ = at_end || left == 0 || drops_rest;
    }

    DataLoader* loader_;
    mutable torch::data::Iterator<Batch> next_;
  };

  DataLoader(Dataset dataset, const DataLoaderOptions& options)
      : options_(options),
        samples_(static_cast<std::int64_t>(detail::known_size(dataset.size()))),
        ranks_(options.add_sampler ? get_world_size(ParallelMode::DATA) : 1),
        sampler_(static_cast<std::size_t>(samples_), options.shuffle, options.seed,
                 /*drop_last=*/false, options.add_sampler ? get_rank(ParallelMode::DATA) : 0,
                 ranks_),
        loader_({.dataset = std::move(dataset),
                 .pin = options.pin_memory && torch::cuda::is_available(),
                 .seed = options.seed,
                 .has_workers = options.num_workers > 0,
                 .samples = static_cast<std::uint64_t>(samples_),
                 .rank = static_cast<std::uint64_t>(get_rank(ParallelMode::DATA))},
                {&sampler_},
                torch::data::DataLoaderOptions(options.batch_size)
                    .workers(options.num_workers)
                    .drop_last(options.drop_last)) {
    if (options.batch_size == 0)
      throw std::invalid_argument("get_dataloader: batch_size is 0; it must be at least 1");
  }

  /// Starts at the epoch's first batch or, the first time after `set_samples_seen`, at that place.
  /// After a whole pass it is the next epoch's, unless the program ever calls `set_epoch`.
  Iterator begin() {
    if (std::exchange(pass_was_whole_, false) && !resumes_ && !has_set_epoch_)
      sampler_.set_epoch(epoch() + 1);
    if (!std::exchange(resumes_, false)) seen_ = 0;
    sampler_.set_samples_seen(seen_);
    return {*this, loader_.restart()};
  }
  [[nodiscard]] std::default_sentinel_t end() const { return {}; }

  /// Batches in an epoch.
  [[nodiscard]] std::int64_t size() const {
    const bool short_one = !options_.drop_last && sampler_.size() % options_.batch_size != 0;
    return static_cast<std::int64_t>(sampler_.size() / options_.batch_size) + (short_one ? 1 : 0);
  }

  /// Chooses the order. Setting the present epoch again changes nothing.
  void set_epoch(std::int64_t epoch) {
    has_set_epoch_ = true;
    if (epoch != sampler_.epoch()) set_samples_seen(epoch, 0);
  }
  [[nodiscard]] std::int64_t epoch() const { return sampler_.epoch(); }

  /// The samples of this epoch that the loop has been given, on all ranks together. Those of the
  /// present batch count.
  [[nodiscard]] std::int64_t samples_seen() const { return seen_; }

  /// Makes the next loop go on after a saved `epoch()` and `samples_seen()`, whatever the number of
  /// ranks and the batch size were.
  void set_samples_seen(std::int64_t epoch, std::int64_t samples) {
    if (samples < 0 || samples > samples_) {
      throw std::invalid_argument("set_samples_seen: the count is " + std::to_string(samples) +
                                  "; it must be from 0 to " + std::to_string(samples_));
    }
    sampler_.set_epoch(epoch);
    seen_ = samples;
    resumes_ = true;
  }

 private:
  [[nodiscard]] std::int64_t joint_batch() const {
    // A batch size of SIZE_MAX, for "all", must not overflow.
    const auto most = static_cast<std::size_t>(std::max<std::int64_t>(samples_, 1));
    return static_cast<std::int64_t>(std::min(options_.batch_size, most)) * ranks_;
  }

  DataLoaderOptions options_;
  std::int64_t samples_;
  int ranks_;
  DataParallelSampler sampler_;
  detail::RestartableLoader<Dataset> loader_;
  std::int64_t seen_ = 0;
  bool pass_was_whole_ = false;
  bool has_set_epoch_ = false;
  bool resumes_ = false;
};

/// Use it as LibTorch's: `for (auto& batch : *loader)`.
template <class Dataset>
std::unique_ptr<DataLoader<Dataset>> get_dataloader(Dataset dataset,
                                                    const DataLoaderOptions& options = {}) {
  return std::make_unique<DataLoader<Dataset>>(std::move(dataset), options);
}

}  // namespace ampengine
