#include "cuda/stand_in/device.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <thread>

namespace stand_in {
namespace {

/// Addresses are never reused, and only pages that are written take memory.
constexpr std::size_t kArenaBytes = std::size_t{1} << 39U;
constexpr std::size_t kPageBytes = 4096;

std::byte* map_arena(int file, bool open) {
  void* start = mmap(nullptr, kArenaBytes, open ? PROT_READ | PROT_WRITE : PROT_NONE,
                     MAP_SHARED | MAP_NORESERVE, file, 0);
  TORCH_CHECK(start != MAP_FAILED, "stand-in: cannot map the device's memory");
  return static_cast<std::byte*>(start);
}

}  // namespace

Arena::Arena(bool open) {
  const int file = memfd_create("stand-in", MFD_CLOEXEC);
  TORCH_CHECK(ftruncate(file, kArenaBytes) == 0, "stand-in: cannot make the device's memory");
  start_ = map_arena(file, open);
  view_ = map_arena(file, /*open=*/true);
  close(file);
}

void* Arena::allocate(std::size_t size) {
  size = (size / kPageBytes + 1) * kPageBytes;
  std::memset(view_ + used_, 0xff, size);
  void* address = start_ + used_;
  used_ += size;
  sizes_[address] = size;
  return address;
}

void Arena::free(void* address) {
  if (const auto block = sizes_.extract(address))
    madvise(host_view(address), block.mapped(), MADV_REMOVE);
}

bool Arena::contains(const void* address) const {
  return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(start_) <
         kArenaBytes;
}

std::byte* Arena::host_view(const void* address) const {
  auto* byte = static_cast<std::byte*>(const_cast<void*>(address));
  return contains(address) ? view_ + (byte - start_) : byte;
}

void Arena::while_open(const Work& kernel) const {
  mprotect(start_, used_, PROT_READ | PROT_WRITE);
  kernel();
  mprotect(start_, used_, PROT_NONE);
}

namespace {

std::atomic<bool> exiting = false;

// The main thread's thread-local objects are destroyed before any exit handler runs.
[[gnu::constructor]] void notice_the_exit() {
  thread_local const auto notice = c10::make_scope_exit([] { exiting = true; });
}

}  // namespace

Device& Device::get() {
  static auto* device = new Device;  // never destroyed: tensors outlive main
  return *device;
}

std::shared_ptr<Graph> Device::capture_of(cudaStream_t stream) const {
  const auto found = captures.find(stream);
  return found != captures.end() ? found->second : nullptr;
}

void Device::enqueue(cudaStream_t stream, const Work& work) {
  if (const auto graph = capture_of(stream)) return graph->nodes.push_back(work);
  ++queued.count;
  work();
}

cudaError_t Device::wait_for(Position position) {
  for (const auto& [stream, graph] : captures) graph->invalid = true;
  if (!captures.empty()) return cudaErrorStreamCaptureUnsupported;
  ++waits;
  mutex.unlock();  // NCCL's watchdog goes on meanwhile
  std::this_thread::sleep_until(position.not_before);
  mutex.lock();
  finished_ = std::max(finished_, position.count);
  deliver(finished_);
  return cudaSuccess;
}

bool Device::has_reached(Position position) const {
  return position.count <= finished_ ||
         (exiting && (nccl_aborted || Clock::now() >= position.not_before));
}

void Device::deliver(std::int64_t count) {
  std::erase_if(deliveries_, [&](const Delivery& delivery) {
    if (delivery.count <= count) std::ranges::copy(delivery.bytes, delivery.to);
    return delivery.count <= count;
  });
}

cudaError_t Device::copy(void* to, const void* from, std::size_t size, cudaStream_t stream) {
  std::byte* target = memory.host_view(to);
  const std::byte* source = memory.host_view(from);
  const bool reads_back = memory.contains(from) && !memory.contains(to);
  if (reads_back && !pinned.contains(to)) {  // pageable memory makes the host wait
    if (const cudaError_t status = wait_for(queued); status != cudaSuccess) return status;
  }
  enqueue(stream, [=, this] {
    if (pinned.contains(to)) {
      deliveries_.push_back(
          {.count = queued.count, .to = target, .bytes = {source, source + size}});
      return;
    }
    const auto brings_source = [&](const Delivery& delivery) {
      return delivery.to < source + size && source < delivery.to + delivery.bytes.size();
    };
    if (std::ranges::any_of(deliveries_, brings_source)) deliver(queued.count);
    std::memmove(target, source, size);
  });
  return cudaSuccess;
}

}  // namespace stand_in
