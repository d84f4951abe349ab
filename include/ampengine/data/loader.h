#pragma once

#include <torch/cuda.h>
#include <torch/data/dataloader/stateless.h>
#include <torch/data/example.h>

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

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

/// Pins in the loader's workers.
template <class Dataset>
struct PinningDataset {
  using BatchType = typename Dataset::BatchType;

  BatchType get_batch(const std::vector<std::size_t>& indices) {
    BatchType batch = dataset.get_batch(indices);
    for_each_tensor(batch, [&](at::Tensor& tensor) {
      if (pin && tensor.defined() && tensor.is_cpu()) tensor = tensor.pin_memory();
    });
    return batch;
  }

  Dataset dataset;
  bool pin;
};

/// LibTorch's loader hides its sampler, so it gets this view of one. The owner does the resetting.
struct SamplerView {
  using BatchRequestType = std::vector<std::size_t>;
  void reset() {}
  [[nodiscard]] std::optional<BatchRequestType> next(std::size_t batch_size) const {
    return sampler->next(batch_size);
  }
  DataParallelSampler* sampler;
};

/// LibTorch's loader, which by itself refuses to start again after a `break`.
template <class Dataset>
struct RestartableLoader : torch::data::StatelessDataLoader<PinningDataset<Dataset>, SamplerView> {
  using torch::data::StatelessDataLoader<PinningDataset<Dataset>, SamplerView>::StatelessDataLoader;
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
    void count() { loader_->position_ += *this == std::default_sentinel ? 0 : 1; }

    DataLoader* loader_;
    mutable torch::data::Iterator<Batch> next_;
  };

  DataLoader(Dataset dataset, const DataLoaderOptions& options)
      : options_(options),
        sampler_(detail::known_size(dataset.size()), options.shuffle, options.seed,
                 /*drop_last=*/false, options.add_sampler ? get_rank(ParallelMode::DATA) : 0,
                 options.add_sampler ? get_world_size(ParallelMode::DATA) : 1),
        loader_({.dataset = std::move(dataset),
                 .pin = options.pin_memory && torch::cuda::is_available()},
                {&sampler_},
                torch::data::DataLoaderOptions(options.batch_size)
                    .workers(options.num_workers)
                    .drop_last(options.drop_last)) {
    if (options.batch_size == 0)
      throw std::invalid_argument("get_dataloader: batch_size is 0; it must be at least 1");
  }

  /// Starts at the epoch's first batch or, the first time after `set_position`, at that position.
  Iterator begin() {
    position_ = std::exchange(start_, 0);
    sampler_.reset();
    sampler_.next(static_cast<std::size_t>(position_) * options_.batch_size);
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
    if (epoch != sampler_.epoch()) set_position(epoch, 0);
  }
  [[nodiscard]] std::int64_t epoch() const { return sampler_.epoch(); }
  /// The batches of this epoch that the loop has been given, the present one included.
  [[nodiscard]] std::int64_t position() const { return position_; }

  /// Makes the next loop go on after a saved `epoch()` and `position()`.
  void set_position(std::int64_t epoch, std::int64_t position) {
    if (position < 0 || position > size()) {
      throw std::invalid_argument("set_position: position is " + std::to_string(position) +
                                  "; it must be from 0 to " + std::to_string(size()));
    }
    sampler_.set_epoch(epoch);
    position_ = start_ = position;
  }

 private:
  DataLoaderOptions options_;
  DataParallelSampler sampler_;
  detail::RestartableLoader<Dataset> loader_;
  std::int64_t position_ = 0;
  std::int64_t start_ = 0;
};

/// Use it as LibTorch's: `for (auto& batch : *loader)`.
template <class Dataset>
std::unique_ptr<DataLoader<Dataset>> get_dataloader(Dataset dataset,
                                                    const DataLoaderOptions& options = {}) {
  return std::make_unique<DataLoader<Dataset>>(std::move(dataset), options);
}

}  // namespace ampengine
