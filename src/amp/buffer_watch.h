#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <set>
#include <string>

namespace torch::nn {
class Module;
}

namespace ampengine::detail {

/// Skipping a step protects the weights, but a forward that overflowed has already written to
/// buffers such as BatchNorm's running statistics. This reports those by name, each once.
class BufferWatch {
 public:
  /// Buffers that are not finite from the start, such as masks of -inf, are never reported.
  explicit BufferWatch(std::shared_ptr<torch::nn::Module> model);

  /// Waits for the GPU.
  void check();
  void note_forward();

 private:
  /// Adds the buffers that are not finite to `known_`, and lists those that were not in it.
  std::string find_new();

  std::shared_ptr<torch::nn::Module> model_;
  std::mutex mutex_;
  std::set<std::string> known_;
  std::atomic<bool> trained_ = false;
};

}  // namespace ampengine::detail
