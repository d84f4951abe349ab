#include "memory_meter.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

namespace bench {
namespace {

class CountingAllocator final : public c10::Allocator {
 public:
  static CountingAllocator& instance() {
    static auto* allocator = new CountingAllocator;  // never destroyed: tensors outlive main
    return *allocator;
  }

  c10::DataPtr allocate(std::size_t size) override {
    void* data = c10::alloc_cpu(size);
    if (data != nullptr) {
      const std::scoped_lock lock(mutex_);
      live_ += sizes_[data] = static_cast<std::int64_t>(size);
      peak_ = std::max(peak_, live_);
      ++allocations_;
    }
    return {data, data, release, c10::Device(c10::kCPU)};
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }

  void reset() {
    peak_ = live_;
    allocations_ = 0;
  }
  [[nodiscard]] MemoryMeter::Reading read() const {
    return {.peak_bytes = peak_, .allocations = allocations_, .live_bytes = live_};
  }

 private:
  static void release(void* data) {
    CountingAllocator& self = instance();
    const std::scoped_lock lock(self.mutex_);
    self.live_ -= self.sizes_[data];
    self.sizes_.erase(data);
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::unordered_map<void*, std::int64_t> sizes_;
  std::int64_t live_ = 0;
  std::int64_t peak_ = 0;
  std::int64_t allocations_ = 0;
};

}  // namespace

MemoryMeter::MemoryMeter(c10::Device device) : device_(device) {
  if (device.is_cpu()) c10::SetCPUAllocator(&CountingAllocator::instance(), /*priority=*/100);
}

void MemoryMeter::reset() const {
  if (device_.is_cpu()) return CountingAllocator::instance().reset();
  c10::getDeviceAllocator(device_.type())->resetPeakStats(device_.index());
  c10::getDeviceAllocator(device_.type())->resetAccumulatedStats(device_.index());
}

MemoryMeter::Reading MemoryMeter::read() const {
  if (device_.is_cpu()) return CountingAllocator::instance().read();
  const auto stats = c10::getDeviceAllocator(device_.type())->getDeviceStats(device_.index());
  const auto all = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  return {.peak_bytes = stats.allocated_bytes[all].peak,
          .allocations = stats.allocation[all].allocated,
          .live_bytes = stats.allocated_bytes[all].current};
}

}  // namespace bench
