// An activation checkpoint runs its function again during backward, and that must see the weights
// that the forward saw. This tells an update in backward which weights have to wait for it.
#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_set>

namespace ampengine::detail {

/// The memory that one function's operators have read, while it may be run again. Autograd's
/// graph would not do: it lacks what is read without a gradient, as through `detach()`.
class ReplayReads {
 public:
  /// Reads are recorded only while one of these lives, as each takes a lock.
  struct Wanted {
    Wanted();
    ~Wanted();
    Wanted(const Wanted&) = delete;
    Wanted& operator=(const Wanted&) = delete;
  };

  ReplayReads() = default;
  ~ReplayReads();
  ReplayReads(const ReplayReads&) = delete;
  ReplayReads& operator=(const ReplayReads&) = delete;

  void add(const at::Tensor& tensor);

  static bool are_wanted();
  /// Whether a function that may yet be run again has read this tensor's memory.
  static bool include(const at::Tensor& tensor);

 private:
  std::unordered_set<const void*> storages_;
};

}  // namespace ampengine::detail
