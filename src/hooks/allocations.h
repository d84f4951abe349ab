// Listens to LibTorch's allocators. Tested on LibTorch 2.11 and 2.16.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <vector>

namespace ampengine::detail {

struct Allocation {
  c10::Device device;
  std::uintptr_t address;
  std::int64_t bytes;
  std::uint64_t serial;  ///< From 1. It tells apart blocks that had one address.
};

/// Follows the blocks that LibTorch's allocators hand out during its life.
class AllocationWatch {
 public:
  /// The peak is that of `device`, which must be the CPU or have an index.
  explicit AllocationWatch(c10::Device device);
  ~AllocationWatch();
  AllocationWatch(const AllocationWatch&) = delete;
  AllocationWatch& operator=(const AllocationWatch&) = delete;

  [[nodiscard]] std::int64_t peak() const;
  /// On all devices.
  [[nodiscard]] std::vector<Allocation> live() const;

 private:
  friend class Ledger;

  c10::Device device_;
  std::uint64_t first_serial_ = 0;
  std::int64_t bytes_ = 0;
  std::int64_t peak_ = 0;
};

// What only LibTorch's CUDA allocator offers.
double gpu_memory_fraction(c10::Device device);
void set_gpu_memory_fraction(c10::Device device, double fraction);

/// From now on, for good. A size of 0 is a free. The listener runs under the allocator's lock.
void listen_to_gpu_allocator(void (*listener)(c10::Device device, std::uintptr_t address,
                                              std::int64_t size));

/// From now on, large CPU tensors ask for huge pages, unless the program has its own allocator.
void use_huge_pages();

}  // namespace ampengine::detail
