// Steps in CUDA graphs: a replay does what the calls would, or the capture is refused.
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>

#include "cuda/support.h"

namespace ampengine::test {
namespace {

class Graphs : public OnGpu {
 protected:
  /// A weight and its optimizer, after one update and with a zero gradient.
  struct Run {
    explicit Run(const std::string& name = "adam", std::int64_t batches = 1)
        : optimizer(named(name, weight), torch::kFloat16,
                    {.max_norm = 1,
                     .accumulation_steps = batches,
                     .scaler = {.init_scale = 8, .growth_interval = 2}}) {
      for (std::int64_t i = 0; i < batches; ++i) batch();
      optimizer.zero_grad(false);
    }
    StepResult batch() {
      optimizer.backward(loss());
      return optimizer.step();
    }
    [[nodiscard]] torch::Tensor loss() const { return (weight * input).sum(); }

    torch::Tensor weight = row();
    torch::Tensor input = tensor({0.25, -0.5});
    AMPOptimizer optimizer;
  };

  void SetUp() override {
    OnGpu::SetUp();
    if (!IsSkipped()) stream_.reset_stream(c10::cuda::getStreamFromPool());
  }

  /// An error in `calls` ends the capture, and is thrown on.
  static std::unique_ptr<at::cuda::CUDAGraph> capture(const std::function<void()>& calls) {
    const torch::Tensor filler = tensor({0});
    torch::cuda::synchronize();
    auto graph = std::make_unique<at::cuda::CUDAGraph>();
    graph->capture_begin();
    try {
      calls();
    } catch (...) {
      filler.zero_();  // LibTorch warns of an empty graph
      graph->capture_end();
      throw;
    }
    graph->capture_end();
    return graph;
  }
  static testing::AssertionResult refused(const std::function<void()>& calls, const char* why) {
    return throws<std::logic_error>([&] { capture(calls); }, why);
  }
  static void expect_same(const Run& replayed, const Run& eager) {
    EXPECT_TRUE(identical(replayed.weight, eager.weight));
    EXPECT_TRUE(identical(replayed.optimizer.state_dict(), eager.optimizer.state_dict()));
  }

 private:
  c10::cuda::OptionalCUDAStreamGuard stream_;
};
AMPENGINE_TEST_ON(Graphs, "cuda");

TEST_P(Graphs, AStepReplaysWithItsScheduleAndASkip) {
  for (const char* name : kNames) {
    SCOPED_TRACE(name);
    Run replayed(name);
    Run eager(name);
    for (Run* run : {&replayed, &eager}) run->optimizer.set_schedule(cosine_schedule(2, 10));

    StepResult result = replayed.optimizer.step();  // dropped during the capture
    eager.optimizer.step();
    const auto graph = capture([&] {
      result = replayed.optimizer.step();
      replayed.optimizer.zero_grad(false);
    });
    replayed.optimizer.load_state_dict(
        eager.optimizer.state_dict());  // keeps the graph's addresses

    for (const double value : {5.0, kInf, -2.0, 0.5, 7.0}) {
      replayed.weight.grad().add_(value);
      graph->replay();
      eager.weight.grad().fill_(value);
      EXPECT_EQ(eager.optimizer.step().skipped(), value == kInf);
      EXPECT_EQ(result.skipped(), value == kInf);
    }
    expect_same(replayed, eager);
  }
}

TEST_P(Graphs, ReplaysFollowALaterScheduleAndALoadedScaler) {
  Run replayed;
  Run eager;
  const auto graph = capture([&] {
    replayed.batch();
    replayed.optimizer.zero_grad(false);
  });
  const auto train = [&] {
    for (int step = 0; step < 3; ++step) {
      graph->replay();
      eager.batch();
      eager.optimizer.zero_grad(false);
    }
    expect_same(replayed, eager);
  };
  train();
  for (const Schedule& schedule : {cosine_schedule(2, 10), cosine_schedule(0, 7, 0.5)}) {
    for (Run* run : {&replayed, &eager}) run->optimizer.set_schedule(schedule);
    train();
  }
  StateDict state = eager.optimizer.state_dict();
  state.scalars.at("grad_scaler.growth_factor") = 4;
  for (Run* run : {&replayed, &eager}) run->optimizer.load_state_dict(state);
  train();
}

TEST_P(Graphs, AWholeAccumulationWindowReplays) {
  Run replayed("adam", 3);
  Run eager("adam", 3);
  const auto window = [](Run& run) {
    for (int batch = 0; batch < 3; ++batch) run.batch();
    run.optimizer.zero_grad(false);
  };
  const auto graph = capture([&] { window(replayed); });
  for (const double value : {0.125, -0.25}) {
    for (const Run* run : {&replayed, &eager}) run->input.fill_(value);
    graph->replay();
    window(eager);
  }
  expect_same(replayed, eager);
}

TEST_P(Graphs, BackwardAloneReplaysBetweenEagerSteps) {
  Run replayed("adam", 2);
  Run eager("adam", 2);
  const auto graph = capture([&] { replayed.optimizer.backward(replayed.loss()); });
  for (int batch = 0; batch < 4; ++batch) {
    graph->replay();
    replayed.optimizer.step();
    eager.batch();
    for (Run* run : {&replayed, &eager}) run->optimizer.zero_grad(false);
  }
  expect_same(replayed, eager);
}

TEST_P(Graphs, ReplaysOfABackwardLeaveTheMeanOfTheirWindow) {
  Run run("sgd", 4);
  const auto graph = capture([&] { run.optimizer.backward(run.loss()); });
  // A batch of two replays, one of none, and two of one.
  for (const auto& [replays, mean] : {std::pair{2, 2.0}, {0, 1.0}, {1, 1.0}, {1, 1.0}}) {
    for (int replay = 0; replay < replays; ++replay) graph->replay();
    if (replays > 0) {
      EXPECT_TRUE(close(run.weight.grad(), {0.25 * mean, -0.5 * mean}));
    }
    const StepResult result = run.optimizer.step();
    EXPECT_TRUE(!result.stepped() || std::abs(result.grad_norm() - std::hypot(0.25, 0.5)) < 1e-6);
  }
  EXPECT_EQ(steps_taken(run.optimizer.inner(), 0), 2);
}

TEST_P(Graphs, ADivisorThatReplaysWouldFreezeIsRefused) {
  Run weighted;
  weighted.optimizer.backward(weighted.loss(), 3);
  EXPECT_TRUE(refused([&] { weighted.optimizer.step(); }, "only some of the calls"));
  EXPECT_NEAR(weighted.optimizer.step().grad_norm(), std::hypot(0.25, 0.5), 1e-6);

  Run last_batch("adam", 2);
  last_batch.batch();
  EXPECT_TRUE(refused([&] { last_batch.batch(); }, "only some of the calls"));
  EXPECT_TRUE(refused([&] { last_batch.optimizer.flush(); }, "only some of the calls"));
  EXPECT_NEAR(last_batch.batch().grad_norm(), std::hypot(0.25, 0.5), 1e-6);

  Run first_batch("adam", 2);
  EXPECT_TRUE(
      refused([&] { first_batch.optimizer.backward(first_batch.loss(), 3); }, "this weight"));
  const auto graph = capture([&] { first_batch.batch(); });
  EXPECT_TRUE(throws<std::logic_error>([&] { first_batch.batch(); }, "only some of the calls"));
}

TEST_P(Graphs, UnscalingAndStepMustShareTheCapture) {
  Run run;
  run.optimizer.unscale_();
  EXPECT_TRUE(refused([&] { run.optimizer.step(); }, "only one of unscale_() and step()"));
  EXPECT_TRUE(run.optimizer.step().stepped());

  StepResult result;
  const auto graph = capture([&] {
    run.optimizer.backward(run.loss());
    run.optimizer.unscale_();
    result = run.optimizer.step();
  });
  graph->replay();
  EXPECT_TRUE(close(run.weight.grad(), {0.25, -0.5}));
  EXPECT_NEAR(result.grad_norm(), std::hypot(0.25, 0.5), 1e-6);
}

TEST_P(Graphs, StepsThatNeedTheHostAreRefused) {
  torch::optim::SGD sgd({row({3, 4})}, 0.1);
  AMPOptimizer stock(sgd, std::nullopt);
  stock.step();
  EXPECT_TRUE(refused([&] { stock.step(); }, "a stock optimizer"));

  const torch::Tensor on_cpu = torch::zeros(1);
  on_cpu.mutable_grad() = torch::ones(1);
  FusedAdam mixed({on_cpu, row({3, 4})});
  mixed.step();
  EXPECT_TRUE(refused([&] { mixed.step(); }, "put all parameters there"));
  EXPECT_EQ(steps_taken(mixed, 0), 1);
}

}  // namespace
}  // namespace ampengine::test
