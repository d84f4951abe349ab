#pragma once

#include <ATen/core/Generator.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace ampengine {

/// For a dataset's `get(index)`, under one of `get_dataloader`'s loaders: a new CPU generator that
/// depends on the loader's seed, the epoch and the index alone. Augment with it, as in
/// `torch::rand({3}, generator)`, and a sample is the same after a resume, on any number of workers
/// and ranks. Elsewhere it throws `std::logic_error`.
at::Generator sample_generator(std::size_t index);

namespace detail {

class OwnGenerator;

/// While it lives, this thread is fetching a batch for a loader.
class FetchScope {
 public:
  FetchScope(std::uint64_t seed, std::int64_t epoch);
  ~FetchScope();
  FetchScope(const FetchScope&) = delete;
  FetchScope& operator=(const FetchScope&) = delete;

  /// Workers run ahead of the loop, in no fixed order. So what a worker would draw from LibTorch's
  /// default generator comes from one that depends on the seed, the epoch and these numbers alone.
  void replace_default_generator(std::vector<std::uint64_t> numbers);
  [[nodiscard]] at::Generator generator(std::vector<std::uint64_t> numbers) const;

 private:
  std::uint64_t seed_;
  std::int64_t epoch_;
  std::unique_ptr<OwnGenerator> replacement_;
  const FetchScope* outer_;
};

}  // namespace detail
}  // namespace ampengine
