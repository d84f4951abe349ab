#include "io/support.h"

namespace ampengine::test {
namespace {

/// The tied embedding is frozen and, like all the rest, in the optimizer.
struct FrozenRun {
  FrozenRun(std::uint64_t seed, bool compact, int steps_before_freezing)
      : net(std::make_shared<TiedNet>(torch::kCPU, seed)),
        wrapped(convert_to_naive_amp(
            net, get_optimizer("adamw", net->parameters(), 0.01, {.compact_state = compact}),
            {.dtype = torch::kBFloat16})) {
    train(steps_before_freezing);
    net->embedding->weight.set_requires_grad(false);
  }

  void train(int steps) {
    auto& [model, optimizer] = wrapped;
    for (int step = 0; step < steps; ++step) {
      optimizer.zero_grad();
      optimizer.backward(TiedNet::loss(model));
      optimizer.step();
    }
  }

  std::shared_ptr<TiedNet> net;
  std::tuple<NaiveAMPModel<TiedNet>, NaiveAMPOptimizer> wrapped;
};

TEST(TrainableOnly, LeavesOutWhatNeverTrainedAndResumesExactly) {
  for (const bool compact : {false, true}) {
    for (const int steps_before_freezing : {0, 2}) {
      FrozenRun whole(1, compact, steps_before_freezing);
      whole.train(3);
      std::stringstream file;
      save_checkpoint(file, 3, whole.net, std::get<1>(whole.wrapped), {.trainable_only = true});
      whole.train(3);

      const auto stored = load_weights(std::stringstream(file.str()));
      for (const char* name : {"head", "embedding.weight"})
        EXPECT_EQ(stored.contains(name), steps_before_freezing > 0);
      EXPECT_TRUE(stored.contains("linear.weight") && stored.contains("norm.running_mean"));

      FrozenRun resumed(2, compact, 0);
      if (steps_before_freezing == 0)
        resumed.net->embedding->weight.copy_(whole.net->embedding->weight);
      EXPECT_EQ(load_checkpoint(file, resumed.net, std::get<1>(resumed.wrapped)), 3);
      resumed.train(3);
      EXPECT_TRUE(identical(resumed.net->values(), whole.net->values()));
    }
  }
}

TEST(TrainableOnly, WhatTrainsHereMustBeInTheFile) {
  const FrozenRun run(1, /*compact=*/false, 0);
  std::stringstream file;
  save_checkpoint(file, 0, run.net, nullptr, {.trainable_only = true});
  EXPECT_TRUE(load_weights(std::stringstream(file.str()), run.net).missing.empty());
  const auto unfrozen = std::make_shared<TiedNet>(torch::kCPU);
  EXPECT_TRUE(
      throws<std::runtime_error>([&] { load_checkpoint(file, unfrozen); }, "missing \"head\""));

  // Any other file must have the frozen parameters too.
  std::stringstream weights;
  auto tensors = load_weights(std::stringstream(file.str()));
  save_weights(weights, tensors);
  EXPECT_TRUE(
      throws<std::runtime_error>([&] { load_weights(weights, run.net); }, "missing \"head\""));
}

}  // namespace
}  // namespace ampengine::test
