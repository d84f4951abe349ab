// A model of two GPUs, for running the library's CUDA host code where there is none.
//
// Work is done at once, on the CPU, but the host is told that it has finished only after it has
// waited for it, as if the GPU were always behind. So a wait cannot go unnoticed, and neither can a
// read of a result without one. Only while the process exits does the GPU catch up by itself. The
// host faults if it follows a pointer to device memory.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace stand_in {

using Clock = std::chrono::steady_clock;
using Work = std::function<void()>;

inline constexpr int kDevices = 2;

/// A range of addresses with two mappings. `host_view` gives the second, which is always open.
class Arena {
 public:
  explicit Arena(bool open);
  /// Fresh memory is filled with NaNs.
  void* allocate(std::size_t size);
  void free(void* address);
  [[nodiscard]] bool contains(const void* address) const;
  /// Any other address is returned as it is.
  [[nodiscard]] std::byte* host_view(const void* address) const;
  /// Runs a kernel, which follows the device's own addresses.
  void while_open(const Work& kernel) const;

 private:
  std::byte* start_;
  std::byte* view_;
  std::size_t used_ = 0;
  std::map<void*, std::size_t> sizes_;
};

struct Graph {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id owner = std::this_thread::get_id();
  std::vector<Work> nodes = {};
  /// LibTorch's operators also run while they are captured, to learn their results' shapes. This
  /// takes their writes back.
  std::vector<Work> undo = {};
  bool invalid = false;
};

/// A point in the one queue that all streams share.
struct Position {
  std::int64_t count = 0;
  Clock::time_point not_before = {};  ///< The end of the last `at::cuda::sleep` before it.
};

struct Device {
  static Device& get();

  /// The graph that `stream` is being captured into, or null.
  [[nodiscard]] std::shared_ptr<Graph> capture_of(cudaStream_t stream) const;
  /// Runs the work, or adds it to the stream's capture.
  void enqueue(cudaStream_t stream, const Work& work);
  /// The host waits. During a capture that is an error, which also spoils the graph.
  cudaError_t wait_for(Position position);
  [[nodiscard]] bool has_reached(Position position) const;
  cudaError_t copy(void* to, const void* from, std::size_t size, cudaStream_t stream);

  std::recursive_mutex mutex;
  Arena memory{/*open=*/false};
  Arena pinned{/*open=*/true};
  Position queued;
  bool nccl_aborted = false;  ///< Its kernels then no longer wait for other ranks.
  std::map<cudaStream_t, std::shared_ptr<Graph>> captures;
  /// How often this thread has waited.
  static inline thread_local std::int64_t waits = 0;
  /// Its calls of `bincount`. They mark a sample for the precision report, for which a step may
  /// wait.
  static inline thread_local std::int64_t histograms = 0;

 private:
  /// A copy to pinned memory, which arrives when the host has waited for it.
  struct Delivery {
    std::int64_t count;
    std::byte* to;
    std::vector<std::byte> bytes;
  };
  void deliver(std::int64_t count);

  std::int64_t finished_ = 0;
  std::vector<Delivery> deliveries_;
};

/// The device, locked for as long as this lives.
class Locked {
 public:
  Device* operator->() const { return &Device::get(); }

 private:
  std::scoped_lock<std::recursive_mutex> lock_{Device::get().mutex};
};

}  // namespace stand_in
