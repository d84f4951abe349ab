// Saving and resuming with several ranks.
#include <filesystem>

#include "distributed/data_ranks.h"
#include "io/release_runs.h"
#include "io/support.h"

namespace ampengine::test {
namespace {

using std::runtime_error;

std::filesystem::path file_for_rank_0(const char* name) {
  return get_rank() == 0 ? std::filesystem::path(name) : "/nonexistent/file";
}

TEST_P(DataRanks, ResumingIsExactWithEachRanksRandomStateAndWindow) {
  const auto run = [&](int seed, const auto& before, int batches) {
    const auto net = std::make_shared<TiedNet>(device(), seed + rank_);
    AMPOptimizer optimizer(get_optimizer("adam", net->parameters(), 1e-2), std::nullopt,
                           {.accumulation_steps = 2}, net);
    const auto train = [&](int count) {
      for (int i = 0; i < count; ++i) {
        optimizer.zero_grad();
        optimizer.backward(TiedNet::loss(AMPModel(net, std::nullopt)), rank_ + 1);
        optimizer.step();
      }
    };
    train(batches);
    before(net, optimizer);
    train(3);
    return net->values();
  };
  const auto file = file_for_rank_0("exact.safetensors");
  const auto whole = run(
      10, [&](const auto& net, const auto& optimizer) { save_checkpoint(file, 3, net, optimizer); },
      3);
  const auto resumed = run(
      20,
      [&](const auto& net, const auto& optimizer) {
        EXPECT_EQ(load_checkpoint(file, net, optimizer), 3);
      },
      0);
  EXPECT_TRUE(identical(resumed, whole));
  EXPECT_TRUE(identical(all_gather(whole.at(whole.size() - 2))[0],
                        whole.at(whole.size() - 2)));  // a buffer
}

TEST_P(DataRanks, EveryRankLearnsOfAFailedSaveOrLoad) {
  const Parameters net({tensor({1})});
  EXPECT_TRUE(
      throws<runtime_error>([&] { save_checkpoint("/nonexistent/file", 1, net); }, "No such file"));
  EXPECT_TRUE(
      throws<runtime_error>([&] { load_checkpoint("/nonexistent/file", net); }, "No such file"));
  save_checkpoint(file_for_rank_0("small.safetensors"), 1, net);
  const Parameters other({torch::zeros({rank_ == 1 ? 2 : 1})});
  EXPECT_TRUE(throws<runtime_error>(
      [&] { load_checkpoint(file_for_rank_0("small.safetensors"), other); }, "misshapen"));
  EXPECT_EQ(other.p[0].sum().item<double>(), 0);
}

TEST_P(DataRanks, EachReleasesOpenWindowGivesTheSameNextUpdate) {
  if (size_ != 2 || device().is_cuda()) return;  // those ran on two CPUs
  for (const char* release : {"44b01be", "4b15e8b", "94ae4f2"}) {
    ReleaseRun run("ranks");
    ExtraState extra;
    load_checkpoint(data_file(c10::str("release_", release, "_ranks.safetensors")), run.net,
                    run.optimizer, {.extra = &extra});
    run.train(ReleaseRun::kSavedAfter, ReleaseRun::kSavedAfter + 1);
    EXPECT_TRUE(close(run.values(), extra.tensors.at("next"), 1e-6)) << release;
  }
}

// Two ranks write the file, in an open window; then one, and four, go on from it.
TEST_P(DataRanks, AnotherNumberOfRanksCanResume) {
  AMPOptimizer optimizer = two_weights({.accumulation_steps = 2});
  if (size_ == 2) {
    optimizer.backward(loss(0, rank_ == 0 ? 8 : 0), rank_ == 0 ? 1 : 3);
    optimizer.step();
    save_checkpoint(file_for_rank_0("two ranks.safetensors"), 1, net_, optimizer);
    optimizer = two_weights({.accumulation_steps = 2, .data_parallel = {.enabled = false}});
  }
  load_checkpoint("two ranks.safetensors", net_, optimizer, {.this_rank_alone = size_ == 2});
  EXPECT_EQ(optimizer.flush().grad_norm(), 2);
}

}  // namespace
}  // namespace ampengine::test
