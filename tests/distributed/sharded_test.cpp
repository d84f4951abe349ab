// `shard_state`. The reference is the same run without it, which data_parallel_test.cpp compares
// with one process.
#include "distributed/sharded_run.h"
#include "runtime/devices.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

AMPENGINE_TEST_ON(ShardedRanks, "ranks", "cuda_ranks");

// Without a norm to add up in another order, nothing is rounded differently.
TEST_P(ShardedRanks, WithoutANormEveryBitIsThatOfTheUnshardedRun) {
  for (const Recipe& recipe : std::vector<Recipe>{{.optimizer = "adam", .narrow = false},
                                                  {.optimizer = "adamw", .dtype = torch::kFloat16},
                                                  {.optimizer = "adamw", .compact = true},
                                                  {.optimizer = "sgd", .accumulation = 2},
                                                  {.optimizer = "lion"},
                                                  {.optimizer = "muon", .compact = true}}) {
    const auto train = [&](bool sharded) {
      ShardedRun run = start_long(recipe, sharded, 1 + rank_);
      run.optimizer.track_average(0.9);
      run.train(0, steps() * static_cast<int>(recipe.accumulation));
      check_equal_weights(run.net);
      return run.all();
    };
    EXPECT_TRUE(identical(train(true), train(false))) << recipe.optimizer;
  }
}

TEST_P(ShardedRanks, ClippingAndLambsRatiosUseTheNormsOverAllShards) {
  for (const std::string name : {"lamb", "adamw", "sgd"}) {
    const auto train = [&](bool sharded, std::vector<double>& norms) {
      ShardedRun run = start_long({.optimizer = name, .narrow = false, .clip = 0.5}, sharded);
      for (int batch = 0; batch < steps(); ++batch) {
        run.optimizer.zero_grad();
        run.optimizer.backward(run.loss(batch));
        norms.push_back(run.optimizer.step().grad_norm());
      }
      check_equal_weights(run.net);
      return run.all();
    };
    std::vector<double> norms;
    std::vector<double> expected_norms;
    const StateDict state = train(true, norms);
    expect_close(state, train(false, expected_norms), 2e-5);
    EXPECT_GT(norms[0], 0.5);
    EXPECT_TRUE(close(tensor(norms, torch::kFloat64), expected_norms, 2e-5)) << name;
  }
}

TEST_P(ShardedRanks, ASparseGradientBecomesItsDenseMean) {
  for (const bool sharded : {false, true}) {
    const auto net = std::make_shared<Parameters>(std::vector{tensor({0, 0, 0}).view({3, 1})});
    AMPOptimizer optimizer(get_optimizer("sgd", net->p, 1), std::nullopt,
                           {.data_parallel = {.shard_state = sharded}}, net);
    const Tensor rows = torch::tensor({0, rank_ == 0 ? 0 : 2}).to(device());
    optimizer.backward(torch::embedding(net->p[0], rows, -1, false, /*sparse=*/true).sum());
    const StepMayWait to_coalesce;
    optimizer.step();
    EXPECT_TRUE(close(net->p[0].flatten(), {-1 - 1.0 / size_, 0, 1.0 / size_ - 1}));
  }
}

TEST_P(ShardedRanks, SparseGradientsGiveOneRanksResult) {
  const StepMayWait to_coalesce;
  // (steps, ranks, lookups). No rank has all rows, and each step leaves out some of the last one's.
  const Tensor lookups = torch::randint(40, {4, size_, 3}, torch::kInt64).to(device());
  for (const char* name : {"sparse_adam", "adagrad", "rmsprop"}) {
    const auto train = [&](const DataParallelOptions& parallel) {
      const auto net = std::make_shared<Parameters>(
          std::vector{torch::linspace(-1, 1, 280).view({40, 7}).to(device())});
      AMPOptimizer optimizer(get_optimizer(name, net->p, 0.1), torch::kFloat16,
                             {.max_norm = 0.1, .data_parallel = parallel}, net);
      for (const Tensor& step : lookups.unbind()) {
        optimizer.zero_grad();
        const Tensor rows = parallel.enabled ? step[rank_] : step;
        optimizer.backward(
            torch::embedding(net->p[0], rows, -1, false, /*sparse=*/true).sin().mean());
        EXPECT_TRUE(optimizer.step().stepped());
      }
      return net->p[0];
    };
    const Tensor expected = train({.enabled = false});
    for (const bool sharded : {false, true})
      EXPECT_TRUE(close(train({.shard_state = sharded}), expected, 0, 1e-5)) << name << sharded;
  }
}

TEST_P(ShardedRanks, SumsMayTravelInBf16) {
  const auto train = [&](bool sharded) {
    ShardedRun run({.narrow = false}, {.bf16_gradients = true, .shard_state = sharded}, device());
    run.train(0, 3);
    return run.all();
  };
  EXPECT_TRUE(identical(train(true), train(false)));
}

TEST_P(ShardedRanks, ADeviceWithoutKernelsAddsLambsNormsUpToo) {
  const auto train = [&](bool sharded) {
    ShardedRun run = start({.optimizer = "lamb", .narrow = false}, sharded);
    run.train(0, 3);
    return run.all();
  };
  const StateDict expected = train(false);
  if (device().is_cpu()) detail::override_cpu_backend(nullptr);
  expect_close(train(true), expected, 2e-5);
}

TEST_P(ShardedRanks, LambWithMastersFollowsTheUnshardedRun) {
  const auto train = [&](bool sharded) {
    ShardedRun run = start_long({.optimizer = "lamb"}, sharded);
    torch::manual_seed(rank_);
    for (int step = 0; step < steps(); ++step) {
      // These gradients do not depend on the weights, whose rounding to 16 bits could differ.
      Tensor loss = tensor({0});
      for (const Tensor& each : run.net->parameters())
        loss = loss + (each * torch::randn(each.sizes()).to(each.options())).sum();
      run.optimizer.zero_grad();
      run.optimizer.backward(loss);
      run.optimizer.step();
    }
    check_equal_weights(run.net);
    return run.all();
  };
  const StateDict state = train(true);
  expect_close(state, train(false), 2e-6);
}

TEST_P(ShardedRanks, AnOverflowOnOneRankSkipsOnAll) {
  ShardedRun run = start({.optimizer = "lamb", .dtype = torch::kFloat16}, true);
  run.train(0, 2);
  const std::vector<Tensor> before = copies(run.net->parameters());
  const StateDict state = run.optimizer.state_dict();
  for (const std::int64_t element : {0, 70000}) {  // in the first rank's shard, and in the last's
    run.optimizer.zero_grad();
    run.optimizer.backward(run.loss(2) + run.net->many[element] * (rank_ == 1 ? kInf : 1));
    EXPECT_TRUE(run.optimizer.step().skipped());
    EXPECT_TRUE(identical(run.net->parameters(), before));
  }
  const StateDict after = run.optimizer.state_dict();
  EXPECT_TRUE(identical({.tensors = after.tensors}, StateDict{.tensors = state.tensors}));
  EXPECT_EQ(run.optimizer.scaler().get_scale(), 32);
  run.train(2, 3);
  check_equal_weights(run.net);
}

TEST_P(ShardedRanks, ThereMayBeMoreRanksThanTensorsOrElements) {
  for (const std::string name : {"adamw", "lamb", "muon"}) {
    const auto train = [&](bool sharded) {
      const auto net = std::make_shared<Parameters>(std::vector{tensor({1, 2}).view({1, 2})});
      OptimizerConfig config;
      if (name == "muon") config.use_muon = true;
      AMPOptimizer optimizer(get_optimizer(name, net->p, 0.1, config), std::nullopt,
                             {.data_parallel = {.shard_state = sharded}}, net);
      for (int step = 0; step < 3; ++step) {
        optimizer.zero_grad();
        optimizer.backward(net->p[0].square().sum() * (rank_ + 1));
        EXPECT_TRUE(optimizer.step().stepped());
      }
      return net->p[0];
    };
    const Tensor weight = train(true);
    EXPECT_TRUE(identical(weight, train(false))) << name;
    EXPECT_LT(weight[0][0].item<double>(), 1);
  }
}

TEST_P(ShardedRanks, TheLoopMayReadGradientsAndChangeTheModel) {
  const auto train = [&](bool sharded) {
    ShardedRun run = start({.optimizer = "muon", .compact = true}, sharded);
    run.optimizer.track_average(0.5);
    if (rank_ == 0) run.optimizer.watch_precision(3);  // on one rank only
    run.net->few.requires_grad_(false);
    run.train(0, 2);
    run.optimizer.zero_grad();
    run.optimizer.backward(run.loss(2));
    run.optimizer.unscale_();
    torch::nn::utils::clip_grad_norm_(run.net->many, 1e-4);
    run.optimizer.step();

    run.net->few.requires_grad_(true);
    const Tensor added = tensor(std::vector(100, 1.0)).requires_grad_();
    add_param_group(run.optimizer, {.params = {added}});
    run.optimizer.keep_rows(run.net->many, torch::arange(5, 900, 3));
    run.optimizer.append_rows(run.net->embedding->weight, torch::ones({2, 24}));
    run.net->many.detach().slice(0, 0, 300, 7).fill_(0.25);
    for (int batch = 3; batch < 6; ++batch) {
      run.optimizer.zero_grad();
      run.optimizer.backward(run.loss(batch) + added.square().sum() * rank_);
      run.optimizer.step();
    }
    StateDict all = run.all();
    all.tensors["added"] = added;
    return all;
  };
  EXPECT_TRUE(identical(train(true), train(false)));
}

TEST_P(ShardedRanks, OneRankAloneMayUnscaleOrTryAFailedStepAgain) {
  const auto train = [&](bool sharded) {
    ShardedRun run = start({.optimizer = "sgd", .clip = 0.5, .dtype = torch::kFloat16}, sharded);
    std::vector<double> norms;
    for (int batch = 0; batch < 2; ++batch) {
      run.optimizer.zero_grad();
      run.optimizer.backward(run.loss(batch));
      if (rank_ == 0 && batch == 0) run.optimizer.unscale_();
      if (rank_ == 1) {
        torch::optim::OptimizerOptions& options = run.optimizer.inner().param_groups()[1].options();
        options.set_lr(-1);
        EXPECT_TRUE(throws([&] { run.optimizer.step(); }, "lr"));
        options.set_lr(1e-2);
      }
      norms.push_back(run.optimizer.step().grad_norm());
    }
    return norms;
  };
  const std::vector<double> norms = train(true);
  EXPECT_TRUE(close(tensor(norms, torch::kFloat64), train(false), 1e-3));
}

TEST_P(ShardedRanks, MuonTakesTheMastersOverFromAnEarlierAdam) {
  const auto train = [&](bool sharded) {
    ShardedRun run = start({}, sharded);
    run.train(0, 2);
    AMPOptimizer earlier = run.optimizer;
    run.optimizer = run.wrap({.optimizer = "muon"}, {.shard_state = sharded});
    run.train(2, 4);
    if (sharded) {
      EXPECT_TRUE(throws<std::logic_error>([&] { earlier.step(); }, "in another way"));
    }
    return run.all();
  };
  EXPECT_TRUE(identical(train(true), train(false)));
}

TEST_P(ShardedRanks, ALaterWrapperGoesOnFromTheShardsOrFromTheWhole) {
  const auto train = [&](bool first, bool second) {
    ShardedRun run = start({.compact = true}, first);
    run.train(0, 2);
    const AMPOptimizer earlier = run.optimizer;  // it owns the fused optimizer
    run.optimizer = NaiveAMPOptimizer(
        earlier.inner(), {.dtype = torch::kBFloat16, .data_parallel = {.shard_state = second}},
        run.net);
    run.train(2, 4);
    StateDict all = run.all();
    run.optimizer = earlier;
    return all;
  };
  const StateDict expected = train(false, false);
  EXPECT_TRUE(identical(train(true, false), expected));
  EXPECT_TRUE(identical(train(false, true), expected));
  EXPECT_TRUE(identical(train(true, true), expected));
}

TEST_P(ShardedRanks, WhatItCannotServeIsRefusedByName) {
  const auto wrap = [](const detail::OptimizerRef& optimizer, bool enabled = true) {
    AMPOptimizer(optimizer, std::nullopt,
                 {.data_parallel = {.enabled = enabled, .shard_state = true}});
  };
  EXPECT_TRUE(throws([&] { wrap(descent({parameter({1})})); }, "torch::optim::SGD"));
  const Tensor gaps = tensor({1, 2, 3, 4}).slice(0, 0, 4, 2).requires_grad_();
  EXPECT_TRUE(throws([&] { wrap(get_optimizer("adam", {gaps}, 1)); }, "view with gaps"));
  const Tensor expert = parameter({1});
  mark_expert(expert, size_);
  EXPECT_TRUE(throws([&] { wrap(get_optimizer("adam", {expert}, 1)); }, "mark_expert"));

  const auto joined = [&](double clip, bool sharded) {
    return AMPOptimizer(
        join_optimizers(get_optimizer("adam", {parameter({1})}, 1),
                        get_optimizer("lamb", {parameter({1})}, 1, {.max_grad_norm = clip})),
        std::nullopt, {.data_parallel = {.shard_state = sharded}});
  };
  EXPECT_TRUE(throws([&] { joined(1, true); }, "joined LAMB"));
  AMPOptimizer without_clip = joined(kInf, true);
  const StateDict untouched = without_clip.state_dict();
  EXPECT_TRUE(
      throws([&] { without_clip.load_state_dict(joined(1, false).state_dict()); }, "joined LAMB"));
  EXPECT_TRUE(identical(without_clip.state_dict(), untouched));
  EXPECT_TRUE(throws(
      [&] {
        NaiveAMPOptimizer(get_optimizer("adam", {parameter({1})}, 1),
                          {.dtype = torch::kBFloat16, .update_in_backward = true});
      },
      "several ranks"));

  ShardedRun run = start({}, true);
  run.train(0, 1);
  const StateDict before = run.all();
  torch::optim::Optimizer& inner = run.optimizer.inner();
  std::ostringstream file;
  EXPECT_TRUE(throws([&] { wrap(inner, /*enabled=*/false); }, "only a shard"));
  EXPECT_TRUE(throws<std::logic_error>([&] { inner.step(); }, "only a shard"));
  EXPECT_TRUE(throws<std::logic_error>([&] { torch::save(inner, file); }, "save_checkpoint"));
  EXPECT_TRUE(throws([&] { GradScaler().step(inner); }, "only a shard"));
  EXPECT_TRUE(
      throws([&] { save_checkpoint(file, 1, run.net, run.optimizer, {.this_rank_alone = true}); },
             "this_rank_alone"));
  EXPECT_TRUE(identical(run.all(), before));
}

}  // namespace
}  // namespace ampengine::test
