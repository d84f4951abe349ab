// Notices writes to a tensor. Tested on LibTorch 2.11, and built on 2.16.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

namespace ampengine::detail {

/// Notices the writes that autograd counts, without keeping the tensor's memory alive.
class VersionWatch {
 public:
  explicit VersionWatch(const at::Tensor& tensor);
  [[nodiscard]] bool written() const;
  /// Hides the writes since construction, for a caller that has undone them.
  void rewind();

 private:
  c10::VariableVersion counter_;
  std::uint32_t version_;
};

/// Also notices writes through `data()`, such as those of LibTorch's `clip_grad_norm_`, which
/// autograd does not count. It never waits for a GPU.
class WriteWatch {
 public:
  /// `tensor` may be undefined.
  explicit WriteWatch(at::Tensor tensor);
  ~WriteWatch();
  WriteWatch(const WriteWatch&) = delete;
  WriteWatch& operator=(const WriteWatch&) = delete;

  /// Whether `present` is another tensor than the watched one, or that one was written to.
  [[nodiscard]] bool differs_from(const at::Tensor& present) const;

 private:
  at::Tensor tensor_;
  std::optional<VersionWatch> version_;
  std::optional<std::uint64_t> checksum_;  ///< Used on the CPU.
  c10::Storage marked_;                    ///< Used on a GPU.
};

}  // namespace ampengine::detail
