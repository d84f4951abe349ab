#include "hooks/allocations.h"

#include <ATen/Context.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "base/huge_pages.h"
#include "base/require.h"

namespace ampengine::detail {

class Ledger {
 public:
  static Ledger& get() {
    static auto* ledger = new Ledger;  // never destroyed: tensors outlive main
    return *ledger;
  }

  /// A size of 0 is a free.
  static void note(c10::Device device, std::uintptr_t address, std::int64_t size) {
    Ledger& self = get();
    if (!self.watched) return;
    const std::scoped_lock lock(self.mutex);
    if (const auto old = self.blocks.extract(address)) self.count(old.mapped(), -1);
    if (size == 0 || !self.watched) return;
    const Allocation block{
        .device = device, .address = address, .bytes = size, .serial = self.next_serial++};
    self.blocks.emplace(address, block);
    self.count(block, 1);
  }

  std::mutex mutex;
  std::atomic<bool> watched = false;
  std::vector<AllocationWatch*> watches;
  std::unordered_map<std::uintptr_t, Allocation>
      blocks;  ///< Host and GPUs share one address space.
  std::uint64_t next_serial = 1;

 private:
  void count(const Allocation& block, std::int64_t sign) const {
    for (AllocationWatch* watch : watches) {
      if (block.device != watch->device_ || block.serial < watch->first_serial_) continue;
      watch->bytes_ += sign * block.bytes;
      watch->peak_ = std::max(watch->peak_, watch->bytes_);
    }
  }
};

namespace {

/// The C library maps a block of 32 MiB or more anew each time, so its pages are always fresh.
c10::DataPtr with_huge_pages(c10::DataPtr block, std::size_t bytes) {
  if (bytes >= std::size_t{32} << 20U) ask_for_huge_pages(block.get(), bytes);
  return block;
}

/// Wraps the CPU allocator. LibTorch's own memory reporting hook will not do: it covers only one
/// thread, and LibTorch's profiler needs it.
class WatchedAllocator final : public c10::Allocator {
 public:
  static void install_once() {
    static std::once_flag once;
    std::call_once(once, install);
  }

  static void install() {
    inner_ = c10::GetCPUAllocator();
    require<std::runtime_error>(inner_->raw_deleter() != nullptr,
                                "ampengine: this program's CPU allocator has no raw_deleter, so "
                                "its memory cannot be watched");
    auto* ours = new WatchedAllocator;  // never destroyed: storages point to it
    for (int priority = 0; c10::GetCPUAllocator() != ours; ++priority)
      c10::SetCPUAllocator(ours, static_cast<std::uint8_t>(priority));
  }

  c10::DataPtr allocate(std::size_t size) override {
    if (size == 0 || !Ledger::get().watched) return with_huge_pages(inner_->allocate(size), size);
    void* data = inner_->raw_allocate(size);
    c10::DataPtr owned(data, data, release, c10::Device(c10::kCPU));
    Ledger::note(c10::kCPU, reinterpret_cast<std::uintptr_t>(data),
                 static_cast<std::int64_t>(size));
    return with_huge_pages(std::move(owned), size);
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, std::size_t size) const override {
    inner_->copy_data(to, from, size);
  }

 private:
  static void release(void* data) {
    Ledger::note(c10::kCPU, reinterpret_cast<std::uintptr_t>(data), 0);
    inner_->raw_deallocate(data);
  }

  static inline c10::Allocator* inner_ = nullptr;
};

}  // namespace

void use_huge_pages() {
  if (c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) WatchedAllocator::install_once();
}

AllocationWatch::AllocationWatch(c10::Device device) : device_(device) {
  static std::once_flag gpus;
  WatchedAllocator::install_once();
  if (device.is_cuda()) {
    at::globalContext().lazyInitDevice(c10::kCUDA);
    std::call_once(gpus, listen_to_gpu_allocator, Ledger::note);
  }
  Ledger& ledger = Ledger::get();
  const std::scoped_lock lock(ledger.mutex);
  first_serial_ = ledger.next_serial;
  ledger.watches.push_back(this);
  ledger.watched = true;
}

AllocationWatch::~AllocationWatch() {
  Ledger& ledger = Ledger::get();
  const std::scoped_lock lock(ledger.mutex);
  std::erase(ledger.watches, this);
  ledger.watched = !ledger.watches.empty();
  if (!ledger.watched) ledger.blocks.clear();
}

std::int64_t AllocationWatch::peak() const {
  const std::scoped_lock lock(Ledger::get().mutex);
  return peak_;
}

std::vector<Allocation> AllocationWatch::live() const {
  const std::scoped_lock lock(Ledger::get().mutex);
  std::vector<Allocation> blocks;
  for (const auto& [address, block] : Ledger::get().blocks) {
    if (block.serial >= first_serial_) blocks.push_back(block);
  }
  return blocks;
}

}  // namespace ampengine::detail
