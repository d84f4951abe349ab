#include "step_graph.h"

#ifdef GPT_WITH_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <optional>
#include <utility>

namespace gpt {
namespace {

class CudaStepGraph : public StepGraph {
 public:
  explicit CudaStepGraph(c10::Device device)
      : stream_(c10::cuda::getStreamFromPool(/*isHighPriority=*/false, device.index())) {
    stream_.original_stream().synchronize();  // the weights were written there
  }
  ~CudaStepGraph() override {
    try {
      stream_.current_stream().synchronize();  // for the work that follows on the original stream
    } catch (const std::exception&) {
      return;  // a failed kernel, whose own error is on its way to the user
    }
  }

  void run(const std::function<void()>& step) override {
    // The first steps make the gradients and the optimizer's state, and load the kernels.
    constexpr std::int64_t kWarmUpSteps = 2;
    if (calls_++ == kWarmUpSteps && has_room()) capture(step);
    graph_ ? graph_->replay() : step();
  }
  [[nodiscard]] bool replays() const override { return graph_.has_value(); }

 private:
  void capture(const std::function<void()>& step) {
    graph_.emplace().capture_begin();
    try {
      step();
    } catch (...) {
      abandon_capture();
      throw;
    }
    graph_->capture_end();
  }

  /// While the stream is being captured, destructors that use it would fail.
  void abandon_capture() {
    try {
      if (graph_) graph_->capture_end();
    } catch (const std::exception&) {
      return;  // the step's error, which spoilt the capture, says more
    }
  }

  /// The graph gets its own copy of a step's memory, beside that of the steps outside it.
  [[nodiscard]] bool has_room() const {
    const c10::DeviceIndex index = stream_.current_device().index();
    auto* allocator = c10::cuda::CUDACachingAllocator::get();
    const auto all_pools = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return std::cmp_greater(allocator->getMemoryInfo(index).first,
                            allocator->getDeviceStats(index).reserved_bytes[all_pools].peak);
  }

  c10::cuda::CUDAStreamGuard stream_;
  std::optional<at::cuda::CUDAGraph> graph_;
  std::int64_t calls_ = 0;
};

}  // namespace

std::unique_ptr<StepGraph> StepGraph::on(c10::Device device) {
  return device.is_cuda() ? std::make_unique<CudaStepGraph>(device) : nullptr;
}

}  // namespace gpt
#else
std::unique_ptr<gpt::StepGraph> gpt::StepGraph::on(c10::Device /*device*/) { return nullptr; }
#endif
