#pragma once

#include <ATen/core/Generator.h>

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace ampengine {

/// For a dataset's `get(index)`, under one of `get_dataloader`'s loaders: a new CPU generator that
/// depends on the loader's seed, the epoch and the index alone. Augment with it, as in
/// `torch::rand({3}, generator)`, and a sample is the same after a resume, on any number of workers
/// and ranks. Elsewhere it throws `std::logic_error`.
at::Generator sample_generator(std::size_t index);

namespace detail {

/// While it lives, this thread is fetching a batch for a loader.
class FetchScope {
 public:
  /// If `warns` is not null and is set, a draw from a default generator clears it, and is warned
  /// of.
  FetchScope(std::uint64_t seed, std::int64_t epoch, std::atomic<bool>* warns);
  ~FetchScope();
  FetchScope(const FetchScope&) = delete;
  FetchScope& operator=(const FetchScope&) = delete;

  /// Call when the batch is there.
  void finish() const;
  [[nodiscard]] at::Generator generator(std::size_t index) const;

 private:
  std::uint64_t seed_;
  std::int64_t epoch_;
  std::atomic<bool>* warns_;
  std::int64_t draws_before_;
  const FetchScope* outer_;
};

}  // namespace detail
}  // namespace ampengine
