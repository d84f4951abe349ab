// Saving and loading with `shard_state`. sharded_test.cpp instantiates the suite.
#include "distributed/sharded_run.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

TEST_P(ShardedRanks, TheFileIsThatOfTheUnshardedRunAndResumingIsExact) {
  for (const Recipe& recipe : std::vector<Recipe>{{.optimizer = "muon", .accumulation = 2},
                                                  {.compact = true},
                                                  {.optimizer = "sgd", .narrow = false}}) {
    std::vector<std::string> files;
    StateDict expected;
    StateDict in_memory;
    for (const bool sharded : {true, false}) {
      ShardedRun run = start(recipe, sharded);
      run.optimizer.track_average(0.5);
      run.train(0, 5);
      files.push_back(saved(run));
      in_memory = run.optimizer.state_dict();
      run.train(5, 8);
      expected = run.all();
    }
    EXPECT_TRUE(files[0] == files[1]) << recipe.optimizer;
    ShardedRun run = start(recipe, true, 7);
    for (int load_number = 0; load_number < 3; ++load_number) {  // fresh, and then over old state
      load(files[0], run);
      if (load_number == 2) run.optimizer.load_state_dict(in_memory);
      run.train(5, 8);
      EXPECT_TRUE(identical(run.all(), expected)) << recipe.optimizer << load_number;
    }
  }
}

// ranks_test.py runs this on 2 ranks first. Each later number of ranks reads what the last wrote.
TEST_P(ShardedRanks, AnyNumberOfRanksResumesShardedOrNot) {
  const Recipe recipe{.optimizer = "muon", .compact = true, .accumulation = 2};
  const std::string file = "sharded on " + GetParam();
  const auto resume = [&](DataParallelOptions parallel) {
    ShardedRun run(recipe, parallel, device(), 9);
    load_checkpoint(file, run.net, run.optimizer, {.this_rank_alone = !parallel.enabled});
    return run;
  };
  if (size_ == 2) {
    ShardedRun run = start(recipe, true);
    run.train(0, 3);
    save_checkpoint(file, 3, run.net, run.optimizer);
  }
  ShardedRun sharded = resume({.shard_state = true});
  ShardedRun whole = resume({});
  const auto without_window = [](StateDict state) {
    std::erase_if(state.tensors, [](const auto& item) { return item.first.starts_with("window"); });
    return state;
  };
  EXPECT_TRUE(
      identical(without_window(sharded.all()), without_window(resume({.enabled = false}).all())));
  sharded.train(3, 7);
  whole.train(3, 7);
  EXPECT_TRUE(identical(sharded.all(), whole.all()));
  save_checkpoint(file, 7, sharded.net, sharded.optimizer);
}

TEST_P(ShardedRanks, ALoadFollowsAnotherLayoutSizeOrFormOfState) {
  ShardedRun first = start({.compact = true}, true);
  first.optimizer.track_average(0.5);
  first.optimizer.keep_rows(first.net->many, torch::arange(500));
  first.train(0, 2);
  const std::string file = saved(first);
  for (const bool compact : {true, false}) {
    const auto resume = [&](bool sharded) {
      ShardedRun run = start({.compact = compact}, sharded, 5);
      run.net->filter.set_data(run.net->filter.detach().contiguous());
      run.train(0, 1);
      load(file, run, {.resize = true});
      run.train(2, 4);
      return run.all();
    };
    EXPECT_TRUE(identical(resume(true), resume(false))) << compact;
  }
}

TEST_P(ShardedRanks, ARankHoldsItsShareAndOneWholeTensorInStepsSavesAndLoads) {
  if (device().is_cuda()) GTEST_SKIP() << "it counts the memory of the host";
  constexpr std::int64_t kTensors = 32;
  constexpr std::int64_t kSize = 1 << 17;
  const auto net = std::make_shared<Parameters>(torch::ones({kTensors, kSize}).unbind());
  for (const Tensor& each : net->p) each.set_data(each.detach().clone());
  const auto wrap = [&] {
    return std::get<1>(convert_to_naive_amp(
        net, get_optimizer("adamw", net->p, 0.1),
        {.dtype = torch::kBFloat16, .data_parallel = {.bucket_bytes = 1, .shard_state = true}}));
  };
  const auto bytes_a_parameter = [](const std::function<void()>& work) {
    MemoryMonitor monitor(torch::kCPU);
    monitor.start();
    work();
    return static_cast<double>(monitor.finish()) / (kTensors * kSize);
  };
  constexpr double kOneTensor = 4.0 / kTensors;
  constexpr double kPieceOfFile = 0.5;
  AMPOptimizer optimizer = wrap();
  const auto step = [&] {
    Tensor loss = tensor({0});
    for (const Tensor& each : net->p) loss = loss + each.sum();
    optimizer.backward(loss);
    optimizer.step();
    optimizer.zero_grad();
  };
  // Gradients, the sums of their shards, and the moments; then the buckets on their way.
  EXPECT_LT(bytes_a_parameter(step), 2 + 12.0 / size_);
  EXPECT_LT(bytes_a_parameter(step), 2 + 4.0 / size_ + 1);
  EXPECT_LT(bytes_a_parameter([&] { save_checkpoint("large", 1, net, optimizer); }),
            1.5 * kOneTensor);
  EXPECT_LT(bytes_a_parameter([&] { load_checkpoint("large", net, optimizer); }),
            12.0 / size_ + kOneTensor + kPieceOfFile);
}

TEST_P(ShardedRanks, AFailedSaveOrLoadReachesEveryRankAndChangesNothing) {
  ShardedRun run = start({}, true);
  run.train(0, 1);
  std::string file = saved(run);
  run.train(1, 2);
  const StateDict before = run.all();
  class Full : public std::streambuf {
   protected:
    std::streamsize xsputn(const char* /*bytes*/, std::streamsize count) override {
      return (room_ -= count) > 0 ? count : 0;
    }

   private:
    std::streamsize room_ = 400'000;
  } full;
  std::ostream small_disk(&full);
  EXPECT_TRUE(throws<std::runtime_error>(
      [&] { save_checkpoint(small_disk, 1, run.net, run.optimizer); }, "the stream"));
  if (rank_ == 0) file[file.size() / 2] ^= 1;
  EXPECT_TRUE(throws<std::runtime_error>([&] { load(file, run); }, "checksum"));
  EXPECT_TRUE(identical(run.all(), before));
}

}  // namespace
}  // namespace ampengine::test
