#include "diagnostics/host_memory.h"
#include "distributed/data_ranks.h"
#include "io/support.h"
#include "support/scripts.h"

namespace ampengine::test {
namespace {

namespace nn = torch::nn;
using std::runtime_error;
using torch::Tensor;

AMPENGINE_TEST_ON(DataRanks, "ranks", "cuda_ranks");

TEST_P(DataRanks, AScriptedModelStaysIdentical) {
  const torch::jit::Module script = scripted_conv_net(device());
  (*script.parameters().begin()).detach().add_(rank_);
  auto [model, optimizer, criterion] = initialize(
      script, get_optimizer("adam", script.parameters(), 0.01), nn::MSELoss(), torch::kBFloat16);
  torch::manual_seed(rank_);
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    optimizer.backward(model(torch::randn({4, 2, 6, 6}).to(device())).toTensor().sin().sum());
    EXPECT_TRUE(optimizer.step().stepped());
  }
  EXPECT_NO_THROW(check_equal_weights(script));
}

TEST_P(DataRanks, NewRowsAreTheFirstRanksAndGetTheMeanGradient) {
  AMPOptimizer optimizer = two_weights();
  optimizer.append_rows(net_->p[0], tensor({10.0 + rank_}));
  optimizer.backward(loss(0, 2 * rank_));
  optimizer.step();
  EXPECT_TRUE(close(weights(), {1.0 - size_, 11.0 - size_, 0}));
  EXPECT_ANY_THROW(optimizer.append_rows(net_->p[0], torch::ones({rank_ + 1})));
}

/// A tied weight, a checkpointed block that is used twice, and a layer that is never used.
struct Awkward : nn::Module {
  Awkward() { register_parameter("head", embedding->weight); }
  Tensor forward(const Tensor& tokens) {
    return torch::linear(checkpoint(block, false, checkpoint(block, false, embedding(tokens))),
                         embedding->weight);
  }
  nn::Embedding embedding = register_module("embedding", nn::Embedding(11, 24));
  nn::Sequential block = register_module("block", nn::Sequential(nn::Linear(24, 24), nn::Tanh()));
  nn::Linear unused = register_module("unused", nn::Linear(2, 2));
};

TEST_P(DataRanks, StayIdenticalAndFollowOneProcessOnTheJoinedBatch) {
  const Tensor tokens = torch::randint(11, {3, 29});
  for (const auto dtype : {torch::kFloat32, torch::kBFloat16, torch::kFloat16}) {
    for (int mode = 0; mode < (dtype == torch::kFloat32 ? 2 : 4); ++mode) {
      const auto train = [&](bool together) {
        torch::manual_seed(together ? rank_ : 0);  // rank 0's weights must win
        const auto net = std::make_shared<Awkward>();
        const auto adam = get_optimizer("adamw", net->parameters(), 1e-3, {.eps = 0.1});
        const std::int64_t pieces = together && mode % 2 == 1 ? 2 : 1;
        const DataParallelOptions parallel{.enabled = together,
                                           .bf16_gradients = mode == 3 && dtype == torch::kBFloat16,
                                           .bucket_bytes = 64};
        const GradScalerOptions scaler{.init_scale = 64};
        AMPOptimizer optimizer =
            mode >= 2 ? std::get<1>(convert_to_naive_amp(net, adam,
                                                         {.dtype = dtype,
                                                          .clip_grad_norm = 0.5,
                                                          .accumulation_steps = pieces,
                                                          .scaler = scaler,
                                                          .data_parallel = parallel}))
                      : std::get<1>(initialize(net, adam, nn::MSELoss(), dtype,
                                               {.max_norm = 0.5,
                                                .accumulation_steps = pieces,
                                                .scaler = scaler,
                                                .data_parallel = parallel}));
        for (const Tensor& batch : tokens.unbind()) {
          for (const Tensor& piece :
               (together ? batch.tensor_split(size_)[rank_] : batch).tensor_split(pieces)) {
            optimizer.zero_grad(mode != 1);
            const Tensor logits = AMPModel(net, dtype)(piece).to(torch::kFloat32);
            optimizer.backward(torch::cross_entropy_loss(logits, piece),
                               static_cast<double>(piece.numel()));
            EXPECT_FALSE(optimizer.step().skipped());
          }
        }
        check_equal_weights(net);
        EXPECT_FALSE(net->unused->weight.grad().defined());
        return optimizer.state_dict().tensors;
      };
      const auto expected = train(false);
      for (const auto& [name, value] : train(true)) {
        const auto size = expected.at(name).abs().max().item<double>();
        const double rounding = name.starts_with("master.") ? 3e-3 * epsilon(dtype) + 2e-7 * size
                                                            : 8 * epsilon(dtype) * size;
        EXPECT_TRUE(close(value, expected.at(name), 0, rounding))
            << name << ' ' << dtype << " mode " << mode;
      }
    }
  }
}

TEST_P(DataRanks, CompactStateAndMuonStayIdenticalWhateverEachRanksSeed) {
  torch::manual_seed(rank_);
  const auto net = std::make_shared<Awkward>();
  const std::vector<Tensor> block = net->block->parameters();
  auto [model, optimizer] = convert_to_naive_amp(
      net,
      get_optimizer("muon",
                    {{.params = {net->embedding->weight, block[1]}},
                     {.params = {block[0]}, .config = {.use_muon = true}}},
                    0.01, {.compact_state = true}),
      {.dtype = torch::kBFloat16, .clip_grad_norm = 1, .accumulation_steps = 2});
  for (int batch = 0; batch < 12; ++batch) {
    const Tensor tokens = torch::randint(11, {9});
    optimizer.zero_grad();
    optimizer.backward(torch::cross_entropy_loss(model(tokens), tokens) *
                       (batch == 4 && rank_ == 1 ? kInf : 1));
    EXPECT_EQ(optimizer.step().skipped(), batch == 5);
  }
  check_equal_weights(net);
  const StateDict state = optimizer.state_dict();
  EXPECT_EQ(state.scalars.at("state.0.step"), 5);
  EXPECT_TRUE(state.tensors.contains("remainder.0"));
  for (const auto& [name, own] : state.tensors) {
    const Tensor largest = own.to(torch::kFloat64);
    all_reduce(largest, ParallelMode::GLOBAL, ReduceOp::kMax);
    EXPECT_TRUE(close(own, largest, 0)) << name;
  }
}

TEST_P(DataRanks, SyncingAfterConversionLeavesNoDigitsOfARanksOwn) {
  for (const bool compact : {false, true}) {
    torch::manual_seed(rank_);
    nn::Linear net(300, 20);
    auto [model, optimizer] = convert_to_naive_amp(
        net, get_optimizer("adam", net->parameters(), 1e-4, {.compact_state = compact}),
        {.dtype = torch::kBFloat16, .data_parallel = {.enabled = false}});
    sync_model_param(net, ParallelMode::DATA);
    for (int step = 0; step < 5; ++step) {
      optimizer.backward(net->weight.sum());
      optimizer.step();
    }
    EXPECT_NO_THROW(check_equal_weights(net));
    const StateDict before = optimizer.state_dict();
    sync_model_param(net, ParallelMode::DATA);  // where the ranks agree, nothing is lost
    EXPECT_TRUE(identical(optimizer.state_dict(), before));
  }
}

TEST_P(DataRanks, WeightsMakeItAMeanOverAllRanksTokens) {
  AMPOptimizer optimizer = two_weights();
  optimizer.backward(loss(0, rank_ == 0   ? 4
                             : rank_ == 1 ? 0
                                          : kNaN),
                     rank_ == 0   ? 1
                     : rank_ == 1 ? 3
                                  : 0);
  EXPECT_EQ(optimizer.step().grad_norm(), 1);
}

TEST_P(DataRanks, LayersUsedInOneBatchOrOnOneRankAreAveraged) {
  AMPOptimizer optimizer = two_weights({.accumulation_steps = 2});
  for (std::size_t which = 0; which < 2; ++which) {
    optimizer.zero_grad();
    optimizer.backward(loss(which, 2 * (rank_ + 1)));
    optimizer.step();
  }
  EXPECT_TRUE(close(weights(), {-(size_ + 1) / 2.0, -(size_ + 1) / 2.0}));

  // Rank 0 alone fills the first bucket in backward, and the user's own collective comes between.
  optimizer = two_weights();
  optimizer.backward(loss(rank_ == 0 ? 1 : 0, size_));
  all_reduce(tensor({1, 2, 3}));
  optimizer.step();
  EXPECT_TRUE(close(weights(), {1.0 - size_, -1}));
}

TEST_P(DataRanks, BackwardLeavesTheMeanForAClipByHand) {
  for (const auto dtype : {torch::kBFloat16, torch::kFloat16}) {
    for (const std::int64_t window : {1, 2}) {
      AMPOptimizer optimizer = two_weights({.accumulation_steps = window}, dtype);
      for (std::int64_t batch = 0; batch < window; ++batch) {
        optimizer.zero_grad();
        optimizer.backward(loss(0, rank_ % 2 == 0 ? 3 : -1) + loss(1, 0));
        if (batch + 1 == window) nn::utils::clip_grad_norm_(net_->p, 1);
        optimizer.step();
      }
      EXPECT_TRUE(close(weights(), {-1, 0}, 2e-6));
    }
  }
  EXPECT_TRUE(warnings_.empty());
}

TEST_P(DataRanks, LaterPassesOnSomeRanksJoinTheMean) {
  AMPOptimizer optimizer = two_weights();
  for (int update = 1; update <= 3; ++update) {
    optimizer.zero_grad();
    optimizer.backward(loss(0, kNaN));
    optimizer.zero_grad();  // on all ranks
    optimizer.backward(loss(0, 1) + loss(1, 1));
    if (rank_ == 0) update == 1 ? loss(1, size_).backward() : optimizer.backward(loss(1, size_));
    optimizer.step();
    EXPECT_TRUE(close(weights(), {-1.0 * update, -2.0 * update}));
  }
  optimizer.zero_grad();
  optimizer.backward(loss(0, 8), rank_ == 0 ? 0 : 1);
  if (rank_ == 0) optimizer.backward(loss(0, 0), size_ - 1);
  EXPECT_NEAR(optimizer.step().grad_norm(), 4, 1e-6);
}

TEST_P(DataRanks, ARankCannotTakeBackWhatIsInTheMean) {
  if (on_stand_in()) GTEST_SKIP() << "the stand-in's collectives block the host";
  AMPOptimizer optimizer = two_weights();
  optimizer.backward(loss(0, 1));
  if (rank_ == 1) optimizer.zero_grad();
  EXPECT_TRUE(throws<std::logic_error>([&] { optimizer.step(); }, "on all ranks"));
  optimizer.zero_grad();
  optimizer.backward(loss(0, 2));
  optimizer.step();
  EXPECT_TRUE(close(weights(), {-2, 0}));
}

TEST_P(DataRanks, AnEditBeforeTheMeanIsRefused) {
  for (const std::string cause : {"second backward", "short window", "shards"}) {
    for (const bool unscales : {true, false}) {
      net_ = std::make_shared<Parameters>(std::vector{tensor({0}), tensor({0})});
      AMPOptimizer optimizer(get_optimizer("sgd", net_->p, 1), torch::kBFloat16,
                             {.accumulation_steps = cause == "short window" ? 3 : 1,
                              .data_parallel = {.shard_state = cause == "shards"}},
                             net_);
      if (cause == "second backward") optimizer.backward(loss(0, 0));
      optimizer.backward(loss(0, rank_ % 2 == 0 ? 3 : -1));
      if (cause == "short window") optimizer.step();
      // Reading is no edit, even through a mutable pointer and on LibTorch's threads.
      EXPECT_GE(multi_tensor_l2norm({net_->p[0].grad()}), 1);
      at::parallel_for(0, 2, 1, [&](std::int64_t /*first*/, std::int64_t /*end*/) {
        EXPECT_TRUE(device().is_cuda() || net_->p[0].grad().data_ptr() != nullptr);
      });
      if (unscales) optimizer.unscale_();
      nn::utils::clip_grad_norm_(net_->p, 1);  // it writes through data()
      if (unscales) {
        optimizer.flush();
      } else {
        EXPECT_TRUE(throws<std::logic_error>([&] { optimizer.flush(); }, "unscale_() before"));
      }
      EXPECT_TRUE(close(weights(), {unscales ? -1.0 : 0.0, 0}, 2e-6)) << cause;
    }
  }
}

TEST_P(DataRanks, ARankThatFlushesGetsTheOthersClippedMean) {
  for (const std::int64_t window : {1, 2}) {
    AMPOptimizer optimizer = two_weights({.accumulation_steps = window});
    optimizer.watch_precision(1);
    for (std::int64_t batch = 0; batch < window - (rank_ == 1 ? 1 : 0); ++batch) {
      optimizer.backward(loss(0, 100));
      if (batch + 1 == window) nn::utils::clip_grad_value_(net_->p, 1);
      optimizer.step();
    }
    if (rank_ == 1) optimizer.flush();
    EXPECT_TRUE(close(weights(), {-1, 0}));
  }
}

TEST_P(DataRanks, EditsOfTheMeanThatDifferAreAveraged) {
  AMPOptimizer optimizer = two_weights();
  optimizer.backward(loss(0, 1));
  if (rank_ == 1) net_->p[0].grad().add_(size_);
  optimizer.step();
  EXPECT_TRUE(close(weights(), {-2, 0}));
}

TEST_P(DataRanks, AnOverflowThatAHookHidesOnOneRankSkipsOnAll) {
  for (const bool sharded : {false, true}) {
    net_ = std::make_shared<Parameters>(std::vector{tensor({0}), tensor({0})});
    AMPOptimizer optimizer(get_optimizer("sgd", net_->p, 1), torch::kFloat16,
                           {.data_parallel = {.shard_state = sharded}}, net_);
    net_->p[0].register_hook([](const Tensor& grad) { return grad.clamp(-1, 1); });
    optimizer.backward(loss(0, rank_ == 1 ? kInf : 1));
    EXPECT_TRUE(optimizer.step().skipped());
    EXPECT_EQ(optimizer.scaler().get_scale(), 32768);
  }
}

TEST_P(DataRanks, WrappingStartsMastersAndAveragesAgainWhereItChangesWeights) {
  net_ = std::make_shared<Parameters>(
      std::vector{tensor({1 + 0x1p-12 * rank_}), tensor({1.0 * rank_})});
  const auto sgd = get_optimizer("sgd", net_->p, 0);
  AMPOptimizer alone = std::get<1>(convert_to_naive_amp(
      net_, sgd, {.dtype = torch::kBFloat16, .data_parallel = {.enabled = false}}));
  alone.track_average(0.5);
  alone.step();
  const AMPOptimizer together(sgd, torch::kBFloat16, {}, net_);
  EXPECT_TRUE(close(together.state_dict().tensors.at("master.0"), {1}, 0));
  EXPECT_TRUE(close(alone.state_dict().tensors.at("average.1"), {0}));
}

// There are more buckets than may be on their way at once.
TEST_P(DataRanks, BackwardNeverWaitsForARankThatHasNothingToSend) {
  if (on_stand_in()) GTEST_SKIP() << "the stand-in's collectives block the host";
  const auto net = std::make_shared<Parameters>(copies(tensor({0, 0, 0, 0, 0, 0}).split(1)));
  AMPOptimizer optimizer(descent(net->p), std::nullopt, {.data_parallel = {.bucket_bytes = 1}},
                         net);
  for (int step = 0; step < 2; ++step) {
    optimizer.zero_grad();
    const Tensor loss = torch::cat(net->p).sum();
    optimizer.backward(loss, rank_ == 0 ? 1 : 0);
    EXPECT_EQ(loss.item<double>(), -6 * step);
    barrier();
    optimizer.step();
  }
}

TEST_P(DataRanks, FlushTakesWhatEachRankHas) {
  AMPOptimizer optimizer = two_weights({.accumulation_steps = 3});
  for (int batch = 0; batch < 3 + (rank_ == 0 ? 2 : 0); ++batch) {
    optimizer.zero_grad();
    optimizer.backward(loss(0, batch < 3 ? 100 : batch));
    optimizer.step();
  }
  EXPECT_EQ(optimizer.flush().grad_norm(), 3.5);
  EXPECT_FALSE(optimizer.flush().stepped());
}

TEST_P(DataRanks, ARankWhoseBackwardFailsHalfWayStaysInStep) {
  AMPOptimizer optimizer = two_weights({.accumulation_steps = 3});
  for (const double slope : {10.0, 1.0, 1.0}) {
    optimizer.zero_grad();
    if (rank_ == 0 && warnings_.empty() && slope == 1) {
      const Tensor late = loss(0, 1);
      late.register_hook([](const Tensor& /*grad*/) { throw std::bad_alloc(); });
      EXPECT_THROW(optimizer.backward(late + loss(1, 1)), std::bad_alloc);
      optimizer.load_state_dict(optimizer.state_dict());
    }
    optimizer.backward(loss(0, slope) + loss(1, slope));
    optimizer.step();
  }
  const double mean = (12.0 * size_ - 10) / (3 * size_ - 1);
  EXPECT_TRUE(close(weights(), {-mean, -mean}));
  EXPECT_EQ(warnings_.size(), rank_ == 0 ? 1 : 0);
}

struct SixtyFour : torch::data::Dataset<SixtyFour, std::size_t> {
  std::size_t get(std::size_t index) override { return index; }
  [[nodiscard]] std::optional<std::size_t> size() const override { return 64; }
};

TEST_P(DataRanks, ALoaderResumesFromOneRankWithEachSampleOnce) {
  const auto alone =
      get_dataloader(SixtyFour(), {.batch_size = 4, .shuffle = true, .add_sampler = false});
  const Tensor counts = torch::zeros({64});
  for (auto& batch : *alone) {
    for (const std::size_t index : batch) counts[static_cast<std::int64_t>(index)] += 1.0 / size_;
    if (alone->samples_seen() == 24) break;
  }
  const auto together = get_dataloader(SixtyFour(), {.batch_size = 4, .shuffle = true});
  together->set_samples_seen(alone->epoch(), alone->samples_seen());
  for (auto& batch : *together) {
    for (const std::size_t index : batch) counts[static_cast<std::int64_t>(index)] += 1;
  }
  all_reduce(counts);
  EXPECT_TRUE(identical(counts, torch::ones({64})));
}

TEST_P(DataRanks, AllSkipTogetherAndLargeFp16GradientsDoNot) {
  AMPOptimizer optimizer =
      two_weights({.max_norm = 1, .scaler = {.init_scale = 8}}, torch::kFloat16);
  optimizer.backward(loss(0, rank_ == 1 ? kInf : 1));
  EXPECT_TRUE(optimizer.step().skipped());
  EXPECT_EQ(optimizer.scaler().get_scale(), 4);

  optimizer = two_weights({.scaler = {.init_scale = 1}}, torch::kFloat16, torch::kFloat16);
  optimizer.backward(loss(0, 40000));
  optimizer.unscale_();
  EXPECT_TRUE(optimizer.step().stepped());
  EXPECT_TRUE(close(weights(), {-40000, 0}));
}

TEST_P(DataRanks, LayersCanBeUnfrozenAndGroupsAdded) {
  AMPOptimizer optimizer = two_weights();
  const Tensor later = parameter({1.0 * rank_});
  for (int update = 0; update < 3; ++update) {
    net_->p[1].requires_grad_(update != 0);
    if (update == 2) add_param_group(optimizer, {.params = {later}});
    optimizer.zero_grad();
    optimizer.backward(loss(0, 1) + loss(1, 1) +
                       later.sum() * (update == 2 && rank_ == 0 ? size_ : 0));
    optimizer.step();
  }
  EXPECT_TRUE(close(torch::cat({weights(), later}), {-3, -2, -1}));
}

TEST_P(DataRanks, ExpertsAreSyncedAndAveragedAmongTheirOwn) {
  const auto net =
      std::make_shared<Parameters>(std::vector{tensor({1.0 * rank_}), tensor({1.0 * rank_})});
  mark_expert(net->p[1], 2);
  AMPOptimizer optimizer(descent(net->p), std::nullopt, {}, net);
  EXPECT_TRUE(close(torch::cat(net->p), {0, 1.0 * (rank_ % 2)}));
  // The experts' mean gradients are 3 and 4.
  optimizer.backward(net->p[0].sum() * 12 +
                     net->p[1].sum() * (3 + rank_ % 2 + (size_ == 4 ? rank_ / 2 * 2 - 1 : 0)));
  EXPECT_DOUBLE_EQ(optimizer.step().grad_norm(), 13);
  EXPECT_TRUE(close(torch::cat(net->p), {-12, -3}));
  check_equal_weights(net);
}

TEST_P(DataRanks, DifferencesAreNamedOnEveryRank) {
  const Parameters net({tensor({0}), tensor({rank_ == 1 ? -0.0 : 0.0})});
  EXPECT_TRUE(throws<runtime_error>([&] { check_equal_weights(net); },
                                    "\"p1\" differs between ranks 0 and 1"));
  sync_model_param(net);
  check_equal_weights(net);
  const nn::Linear other(2, rank_ == 1 ? 4 : 3);
  EXPECT_TRUE(
      throws<runtime_error>([&] { initialize(other, descent(other->parameters()), nn::MSELoss()); },
                            "where rank 1 has weight (Float [4, 2]"));
  EXPECT_TRUE(throws<runtime_error>([&] { two_weights({.accumulation_steps = rank_ + 1}); },
                                    "accumulation_steps 2"));
  EXPECT_TRUE(throws<runtime_error>([&] { rank_ == 1 ? barrier() : all_reduce(torch::ones(1)); },
                                    "while rank 1 called barrier"));
  EXPECT_TRUE(throws<std::logic_error>([] { init_distributed(); }, "call it once"));
}

TEST_P(DataRanks, Collectives) {
  const Tensor counts = torch::arange(size_);
  EXPECT_TRUE(identical(all_gather(torch::tensor(rank_, torch::kInt64)), counts));
  EXPECT_TRUE(identical(reduce_scatter(counts), torch::tensor(rank_ * size_, torch::kInt64)));
  const Tensor grid = torch::full({2, 2}, rank_ + 1, torch::kFloat32);
  reduce(grid.select(1, 0), 1, ParallelMode::GLOBAL, ReduceOp::kMin);
  EXPECT_TRUE(close(grid[0], {rank_ == 1 ? 1.0 : rank_ + 1.0, rank_ + 1.0}));
  broadcast(grid, 1);
  all_reduce(grid.t());
  EXPECT_TRUE(close(grid[1], {1.0 * size_, 2.0 * size_}));
  int lines = 0;
  print_rank_0("hello", [&](LogLevel /*level*/, const std::string& /*text*/) { ++lines; });
  EXPECT_EQ(lines, rank_ == 0 ? 1 : 0);
  EXPECT_EQ(get_local_rank(), rank_);
  EXPECT_EQ(DataParallelSampler(10).next(1),
            std::vector<std::size_t>{static_cast<std::size_t>(rank_)});
}

TEST_P(DataRanks, TheProfilerHasEachCollectivesVolume) {
  const Tensor values = torch::ones({size_, 1000});
  const auto bytes = static_cast<double>(values.nbytes());
  const double others = (size_ - 1.0) / size_;
  Profiler profiler;
  for (int i = 0; i < 2; ++i) all_reduce(values);
  broadcast(values);
  reduce(values);
  all_gather(reduce_scatter(values));
  const auto found = profiler.finish().collectives;
  EXPECT_EQ(found.at("all_reduce").count, 2);
  EXPECT_EQ(found.at("all_reduce").bytes, 2 * 2 * bytes * others);
  EXPECT_GT(found.at("broadcast").bytes_per_second(), 0);
  for (const char* name : {"all_gather", "reduce_scatter"})
    EXPECT_EQ(found.at(name).bytes, bytes * others);
  for (const char* name : {"broadcast", "reduce"}) EXPECT_EQ(found.at(name).bytes, bytes);
  EXPECT_EQ(cpu_memory_capacity(), detail::host_memory_limit() / size_);
}

/// Only rank 0 is given a file that can be used.
}  // namespace
}  // namespace ampengine::test
