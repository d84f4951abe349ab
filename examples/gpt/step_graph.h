#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <memory>

namespace gpt {

/// Replays a training step as one CUDA graph, in the place of its hundreds of launches.
class StepGraph {
 public:
  /// Null unless the device is a GPU. CUDA cannot capture the default stream, so for as long as the
  /// graph lives, this thread works on another.
  static std::unique_ptr<StepGraph> on(c10::Device device);
  virtual ~StepGraph() = default;

  /// Does the work of `step`: by calling it, the first few times, and then by replaying what it
  /// launched. So `step` must use the same tensors each time, and must not wait for the GPU.
  virtual void run(const std::function<void()>& step) = 0;
  /// False in the first steps, and for good if the GPU lacks the memory for a graph.
  [[nodiscard]] virtual bool replays() const = 0;
};

}  // namespace gpt
