// What only a GPU can show: streams, devices, waiting and graphs.
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/cuda/Sleep.h>
#include <c10/cuda/CUDAGuard.h>

#include "support/fixtures.h"

namespace ampengine::test {
namespace {

/// About half a second of GPU time.
constexpr std::int64_t kLongSleep = 1'000'000'000;

class Gpu : public OnKernels {
 protected:
  static constexpr std::array kNames = {"adam", "lamb", "muon", "compact"};

  static torch::Tensor row(const std::vector<double>& grad = {}) {
    torch::Tensor weight = tensor({1, 2}).view({1, 2}).clone().requires_grad_();
    if (!grad.empty()) weight.mutable_grad() = tensor(grad).view({1, 2});
    return weight;
  }
  static std::shared_ptr<torch::optim::Optimizer> named(const std::string& name,
                                                        const torch::Tensor& weight) {
    return get_optimizer(name == "compact" ? "adam" : name, {weight}, 0.1,
                         {.compact_state = name == "compact", .use_muon = name == "muon"});
  }
};
AMPENGINE_TEST_ON(Gpu, "cuda");

TEST_P(Gpu, KernelsRunOnTheCurrentStream) {
  const torch::Tensor weight = parameter({0}, {0});
  FusedAdam adam({weight}, {.lr = 0});
  AMPOptimizer optimizer(adam, std::nullopt);
  optimizer.step();
  weight.grad().fill_(0);
  torch::cuda::synchronize();

  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  at::cuda::sleep(kLongSleep);
  weight.grad().fill_(2);  // a kernel on any other stream would still see 0
  EXPECT_EQ(optimizer.step().grad_norm(), 2);
  EXPECT_TRUE(close(moment(adam, 0), {0.2}));
}

TEST_P(Gpu, KernelsRunOnTheTensorsDevice) {
  if (torch::cuda::device_count() < 2) GTEST_SKIP() << "needs two GPUs";
  const torch::Tensor far = torch::zeros(1, torch::Device(torch::kCUDA, 1));
  far.mutable_grad() = torch::full_like(far, 4);
  FusedAdam adam({far, parameter({0}, {3})});
  EXPECT_EQ(AMPOptimizer(adam, std::nullopt, {.max_norm = 1}).step().grad_norm(), 5);
  EXPECT_TRUE(close(moment(adam, 0), {0.08}));
  EXPECT_TRUE(close(moment(adam, 1), {0.06}));
}

TEST_P(Gpu, OneStepCoversCpuAndGpuTensors) {
  const torch::Tensor host = torch::zeros(1);
  host.mutable_grad() = torch::full_like(host, 4);
  FusedAdam adam({host, parameter({0}, {3})});
  AMPOptimizer optimizer(adam, std::nullopt, {.max_norm = 1});
  EXPECT_EQ(optimizer.step().grad_norm(), 5);
  host.grad().fill_(kNaN);
  EXPECT_TRUE(optimizer.step().skipped());
  EXPECT_TRUE(close(moment(adam, 0), {0.08}));
  EXPECT_TRUE(close(moment(adam, 1), {0.06}));
}

TEST_P(Gpu, AFusedStepNeverWaits) {
  for (const char* name : kNames) {
    const torch::Tensor weight = row();
    AMPOptimizer optimizer(named(name, weight), torch::kFloat16, {.max_norm = 1});
    optimizer.set_schedule(cosine_schedule(2, 10));
    const auto run_behind_a_sleep = [&] {
      at::cuda::sleep(kLongSleep);
      c10::Event slept(torch::kCUDA);
      slept.record(c10::cuda::getCurrentCUDAStream());
      for (const double factor : {1.0, kInf, 1.0}) {
        optimizer.zero_grad();
        optimizer.backward(weight.sum() * factor);
        optimizer.step();
      }
      const bool waited = slept.query();
      torch::cuda::synchronize();
      return waited;
    };
    run_behind_a_sleep();  // CUDA may wait while it loads kernels and allocates
    run_behind_a_sleep();
    EXPECT_FALSE(run_behind_a_sleep()) << name;
  }
}

TEST_P(Gpu, AStepReplaysFromAGraphWithItsScheduleAndASkip) {
  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  for (const char* name : kNames) {
    const auto make = [&](const torch::Tensor& weight) {
      AMPOptimizer optimizer(named(name, weight), torch::kFloat16,
                             {.max_norm = 1, .scaler = {.init_scale = 8, .growth_interval = 2}});
      optimizer.set_schedule(cosine_schedule(2, 10));
      optimizer.step();
      optimizer.zero_grad(false);
      return optimizer;
    };
    const torch::Tensor replayed = row({3, 4});
    const torch::Tensor eager = row({3, 4});
    AMPOptimizer in_graph = make(replayed);
    AMPOptimizer plain = make(eager);
    torch::cuda::synchronize();

    StepResult result = in_graph.step();  // dropped during the capture
    plain.step();
    const StateDict start = plain.state_dict();
    at::cuda::CUDAGraph graph;
    graph.capture_begin();
    result = in_graph.step();
    in_graph.zero_grad(false);
    graph.capture_end();
    in_graph.load_state_dict(start);  // must keep the addresses that the graph holds

    for (const double value : {5.0, kInf, -2.0, 0.5, 7.0}) {
      replayed.grad().add_(value);
      graph.replay();
      eager.grad().fill_(value);
      EXPECT_EQ(plain.step().skipped(), value == kInf);
      EXPECT_EQ(result.skipped(), value == kInf);
    }
    EXPECT_TRUE(identical(replayed, eager));
    EXPECT_TRUE(identical(in_graph.state_dict(), plain.state_dict()));
  }
}

}  // namespace
}  // namespace ampengine::test
