// Two ranks on NCCL. distributed/ranks_test.py starts them, beside the data-parallel tests.
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/cuda/Sleep.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDAGuard.h>

#include <filesystem>

#include "cuda/support.h"
#include "distributed/support.h"

namespace ampengine::test {
namespace {

class GpuRanks : public OnRanks {
 protected:
  void SetUp() override {
    OnRanks::SetUp();
    if (IsSkipped()) return;
    net_ = std::make_shared<Parameters>(std::vector{tensor({0, 0}), tensor({0})});
    net_->register_buffer("buffer", tensor({1}));
    wrap({.bucket_bytes = 1});
  }
  void wrap(const DataParallelOptions& options) {
    optimizer_.reset();
    optimizer_ = std::make_unique<AMPOptimizer>(get_optimizer("adam", net_->p, 0.5), std::nullopt,
                                                AMPOptions{.data_parallel = options}, net_);
  }
  void backward() {
    optimizer_->zero_grad(false);
    optimizer_->backward(torch::cat(net_->p).sum() * (rank_ + 1));
  }

  std::shared_ptr<Parameters> net_;
  std::unique_ptr<AMPOptimizer> optimizer_;
};
AMPENGINE_TEST_ON(GpuRanks, "cuda_ranks");

TEST_P(GpuRanks, BackwardCanBeCapturedAndTheStepIsRefused) {
  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  torch::cuda::synchronize();
  for (int step = 0; step < 2; ++step) {
    backward();
    optimizer_->step();
  }
  torch::cuda::synchronize();
  at::cuda::CUDAGraph graph;
  graph.capture_begin({}, cudaStreamCaptureModeThreadLocal);  // NCCL's watchdog polls meanwhile
  backward();
  EXPECT_TRUE(throws<std::logic_error>([&] { optimizer_->step(); }, "with several ranks"));
  graph.capture_end();
  for (int step = 0; step < 2; ++step) {
    graph.replay();
    EXPECT_NEAR(optimizer_->step().grad_norm(), 1.5 * std::sqrt(3), 1e-6);
  }
}

/// Its ranks cannot go on afterwards, and have a time-out of 8 s.
class NcclTimeOut : public GpuRanks {};
AMPENGINE_TEST_ON(NcclTimeOut, "cuda_ranks");

TEST_P(NcclTimeOut, TheStepThatIsAlreadyQueuedIsSkipped) {
  for (int step = 0; step < 3; ++step) {  // the host may wait while CUDA loads a kernel
    backward();
    EXPECT_TRUE(optimizer_->step().stepped());
  }
  const std::vector<torch::Tensor> before = copies(net_->p);
  net_->buffers()[0].fill_(rank_);

  if (rank_ == 1) at::cuda::sleep(32 * kLongSleep);
  backward();
  const StepResult result = optimizer_->step();  // the hosts have met, and know of nothing
  EXPECT_TRUE(result.skipped());
  EXPECT_TRUE(identical(net_->p, before));
  EXPECT_TRUE(close(net_->buffers()[0], {1.0 * rank_}));
  EXPECT_TRUE(throws<std::runtime_error>(
      [&] {
        backward();
        optimizer_->step();
      },
      "NCCL call failed or timed out"));
}

/// Each of these tests has the processes to itself.
class NcclAtExit : public GpuRanks {
 protected:
  void SetUp() override {
    if (torch::cuda::is_available()) {
      torch::cuda::synchronize();  // starts CUDA, so that its exit handler runs after ours
      ASSERT_EQ(std::atexit([] { after_the_library(); }), 0);
    }
    GpuRanks::SetUp();
    if (IsSkipped()) return;
    for (int step = 0; step < 3; ++step) {  // the host may wait while CUDA loads a kernel
      backward();
      optimizer_->step();
    }
    all_reduce(net_->buffers()[0]);
  }
  static std::shared_ptr<c10::Event> end_of_queue() {
    auto event = std::make_shared<c10::Event>(c10::kCUDA);
    event->record(c10::cuda::getCurrentCUDAStream());
    return event;
  }

  /// Runs at exit, after the library's own handler.
  static inline std::function<void()> after_the_library = [] {};
};
AMPENGINE_TEST_ON(NcclAtExit, "cuda_ranks");

TEST_P(NcclAtExit, AQueuedCollectiveIsFinished) {
  optimizer_.reset();  // now, as this waits for the GPU
  if (rank_ == 1) at::cuda::sleep(4 * kLongSleep);
  all_reduce(net_->buffers()[0]);
  const auto end = end_of_queue();
  EXPECT_FALSE(end->query());
  after_the_library = [end] {
    if (end->query()) return;
    std::cerr << "the exit did not wait for the GPU\n";
    std::_Exit(1);
  };
}

TEST_P(NcclAtExit, AStepThatWasGivenUpDoesNotWaitForTheOtherRank) {
  wrap({.bucket_bytes = 1, .shard_state = true});  // whose ranks meet only in the step
  backward();
  optimizer_->step();
  if (rank_ == 1) at::cuda::sleep(20 * kLongSleep);
  const auto awake = end_of_queue();
  backward();
  optimizer_.reset();
  if (rank_ == 0) {
    after_the_library = [] { std::filesystem::create_directory("rank 0 left"); };
    return;
  }
  awake->synchronize();
  EXPECT_TRUE(std::filesystem::exists("rank 0 left"));
}

}  // namespace
}  // namespace ampengine::test
