#pragma once

#include <c10/core/Device.h>

#include <cstdint>

namespace bench {

/// Counts the tensor memory on one device. Make it before any tensor: on the CPU it replaces
/// LibTorch's allocator for the rest of the process.
class MemoryMeter {
 public:
  struct Reading {
    std::int64_t peak_bytes;  ///< Of all live tensors.
    std::int64_t allocations;
    std::int64_t live_bytes;
  };

  explicit MemoryMeter(c10::Device device);
  void reset() const;
  /// Since the last reset.
  [[nodiscard]] Reading read() const;

 private:
  c10::Device device_;
};

}  // namespace bench
