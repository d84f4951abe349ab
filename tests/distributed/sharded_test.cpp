// `shard_state`. The reference is the same run without it, which data_parallel_test.cpp compares
// with one process.
#include "distributed/support.h"
#include "io/support.h"
#include "runtime/devices.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

/// A tied embedding, a recomputed block, a channels-last weight, a scalar, a vector that is shorter
/// than one shard and one that is longer than a kernel's chunk, and two layers that seldom run.
struct Motley : torch::nn::Module {
  explicit Motley(torch::Device device) {
    register_parameter("head", embedding->weight);
    to(device);
    filter.set_data(filter.detach().contiguous(torch::MemoryFormat::ChannelsLast));
  }
  Tensor forward(const Tensor& tokens, bool with_rare) {
    Tensor x = checkpoint(block, false, embedding(tokens)) * gain + few.sum();
    if (with_rare) x = x + rare(x);
    const Tensor logits = torch::linear(x, embedding->weight).to(torch::kFloat32);
    return torch::cross_entropy_loss(logits, tokens) +
           (filter.sin().sum() + many.cos().mean()) * logits.detach().mean();
  }
  torch::nn::Embedding embedding = register_module("embedding", torch::nn::Embedding(37, 24));
  torch::nn::Sequential block =
      register_module("block", torch::nn::Sequential(torch::nn::Linear(24, 40), torch::nn::Tanh(),
                                                     torch::nn::Linear(40, 24)));
  torch::nn::Linear rare = register_module("rare", torch::nn::Linear(24, 24));
  torch::nn::Linear unused = register_module("unused", torch::nn::Linear(2, 2));
  Tensor filter = register_parameter("filter", torch::randn({5, 3, 3, 3}));
  Tensor gain = register_parameter("gain", torch::ones({}));
  Tensor few = register_parameter("few", torch::zeros({3}));
  Tensor many = register_parameter("many", torch::randn({70001}));
};

struct Recipe {
  std::string optimizer = "adamw";
  bool narrow = true;
  bool compact = false;
  double clip = 0;
  std::int64_t accumulation = 1;
  torch::Dtype dtype = torch::kBFloat16;
  std::int64_t bucket_bytes = 4000;
};

struct ShardedRun {
  ShardedRun(const Recipe& recipe, DataParallelOptions parallel, torch::Device device, int seed = 1)
      : net((torch::manual_seed(seed), std::make_shared<Motley>(device))),
        optimizer(wrap(recipe, parallel)),
        dtype(recipe.narrow ? recipe.dtype : torch::kFloat32) {}

  [[nodiscard]] AMPOptimizer wrap(const Recipe& recipe, DataParallelOptions parallel) const {
    std::vector<ParamGroup> groups(2);
    for (const auto& item : net->named_parameters()) {
      if (item.key() != "head")
        groups[item.value().dim() == 2 ? 0 : 1].params.push_back(item.value());
    }
    OptimizerConfig config{.weight_decay = 0.1};
    if (recipe.compact) config.compact_state = true;
    if (recipe.optimizer == "sgd") config.momentum = 0.9;
    if (recipe.optimizer == "muon") groups[0].config.use_muon = true;
    const auto fused = get_optimizer(recipe.optimizer, groups, 1e-2, config);
    parallel.bucket_bytes = recipe.bucket_bytes;
    if (!recipe.narrow) {
      return AMPOptimizer(fused, std::nullopt,
                          {.max_norm = recipe.clip > 0 ? std::optional(recipe.clip) : std::nullopt,
                           .accumulation_steps = recipe.accumulation,
                           .data_parallel = parallel},
                          net);
    }
    return std::get<1>(convert_to_naive_amp(net, fused,
                                            {.dtype = recipe.dtype,
                                             .clip_grad_norm = recipe.clip,
                                             .accumulation_steps = recipe.accumulation,
                                             .scaler = {.init_scale = 64},
                                             .data_parallel = parallel}));
  }

  /// Each rank has its own batches, which depend on `batch` alone.
  Tensor loss(int batch) {
    torch::manual_seed(100 * batch + get_rank());
    return AMPModel(net, dtype)(torch::randint(37, {9}).to(net->gain.device()),
                                batch % 3 == 1 && get_rank() == 1);
  }
  void train(int from, int to) {
    for (int batch = from; batch < to; ++batch) {
      optimizer.zero_grad();
      optimizer.backward(loss(batch));
      EXPECT_FALSE(optimizer.step().skipped());
    }
  }
  /// Weights, their averages as the model gets them, and the optimizer's whole state.
  [[nodiscard]] StateDict all() const {
    StateDict state = optimizer.state_dict();
    if (state.scalars.contains("average_decay")) {
      const AverageScope averaged(optimizer);
      for (const auto& item : net->named_parameters())
        state.tensors["shown." + item.key()] = item.value().detach().clone();
    }
    for (const auto& item : net->named_parameters())
      state.tensors["weight." + item.key()] = item.value().detach().clone();
    return state;
  }

  std::shared_ptr<Motley> net;
  AMPOptimizer optimizer;
  torch::Dtype dtype;
};

class ShardedRanks : public OnRanks {
 protected:
  static ShardedRun start(const Recipe& recipe, bool sharded, int seed = 1) {
    return {recipe, {.shard_state = sharded}, device(), seed};
  }
  /// With few buckets, since ranks that share cores spend most of a long run waking each other.
  static ShardedRun start_long(Recipe recipe, bool sharded, int seed = 1) {
    recipe.bucket_bytes = 1 << 20;
    return start(recipe, sharded, seed);
  }
  /// The stand-in for a GPU is slow.
  static int steps() { return on_stand_in() ? 3 : 50; }

  static void expect_close(const StateDict& actual, const StateDict& expected, double share) {
    EXPECT_EQ(actual.scalars, expected.scalars);
    EXPECT_EQ(actual.tensors.size(), expected.tensors.size());
    for (const auto& [name, want] : expected.tensors) {
      const double rounding =
          c10::isReducedFloatingType(want.scalar_type()) ? epsilon(want.scalar_type()) : 0;
      EXPECT_TRUE(
          close(actual.tensors.at(name), want, rounding, share * want.abs().max().item<double>()))
          << name;
    }
  }
  static std::string saved(const ShardedRun& run) {
    torch::manual_seed(0);
    std::ostringstream file;
    save_checkpoint(file, 1, run.net, run.optimizer);
    return std::move(file).str();
  }
  /// Only the first rank's `bytes` count.
  static void load(const std::string& bytes, const ShardedRun& run,
                   const CheckpointOptions& options = {}) {
    std::istringstream file(bytes);
    load_checkpoint(file, run.net, run.optimizer, options);
  }
};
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
  EXPECT_TRUE(throws<std::logic_error>([&] { run.optimizer.scaler().step(inner); }, "shard_state"));
  EXPECT_TRUE(
      throws([&] { save_checkpoint(file, 1, run.net, run.optimizer, {.this_rank_alone = true}); },
             "this_rank_alone"));
  EXPECT_TRUE(identical(run.all(), before));
}

}  // namespace
}  // namespace ampengine::test
