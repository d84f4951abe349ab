// Four ranks: a TENSOR group of two, times two DATA ranks or two pipeline stages.
#include "distributed/support.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

class ModelRanks : public OnRanks {
 protected:
  const int part_ = get_rank(ParallelMode::TENSOR);
  const int stages_ = get_world_size(ParallelMode::PIPELINE);
};
AMPENGINE_TEST_ON(ModelRanks, "ranks");

TEST_P(ModelRanks, GroupsFollowTheRankFormula) {
  const auto members = [&](ParallelMode mode) {
    return all_gather(torch::tensor(1.0 * rank_), mode);
  };
  const double own = rank_;
  const std::vector<double> across = {1.0 * part_, 2.0 + part_};
  const std::vector<double> beside = {own - part_, own - part_ + 1};
  EXPECT_TRUE(close(members(ParallelMode::TENSOR), beside));
  EXPECT_TRUE(close(members(stages_ == 2 ? ParallelMode::PIPELINE : ParallelMode::DATA), across));
  EXPECT_TRUE(close(members(stages_ == 2 ? ParallelMode::DATA : ParallelMode::PIPELINE), {own}));
  EXPECT_TRUE(
      close(members(ParallelMode::MODEL), stages_ == 2 ? std::vector<double>{0, 1, 2, 3} : beside));
}

TEST_P(ModelRanks, ASplitLayerClipsAsTheWholeOneDoes) {
  const Tensor weight = torch::randn({7, 5});
  const Tensor gain = torch::randn({5});
  const Tensor weight_grad = torch::randn({7, 5});
  const Tensor gain_grad = torch::randn({5});
  const auto piece = [&](const Tensor& whole) { return whole.tensor_split(2)[part_].clone(); };
  // A second stage has as much again, which the whole model gets as two more parameters.
  const auto make = [&](bool split) {
    std::vector<Tensor> values;
    for (int stage = 0; stage < (split ? 1 : stages_); ++stage) {
      values.push_back(split ? piece(weight) : weight.clone());
      values.back().mutable_grad() = split ? piece(weight_grad) : weight_grad.clone();
      values.push_back(gain.clone());
      values.back().mutable_grad() = gain_grad.clone();
    }
    if (split) mark_split(values[0]);
    return std::make_shared<Parameters>(values);
  };
  for (const std::string kind : {"fused", "sharded", "stock"}) {
    const auto step = [&](bool split) {
      const auto net = make(split);
      const std::shared_ptr<torch::optim::Optimizer> inner =
          kind != "stock" ? get_optimizer("adam", net->p, 1, {.eps = 1}) : descent(net->p);
      AMPOptimizer optimizer(
          inner, std::nullopt,
          {.max_norm = 0.5, .data_parallel = {.enabled = split, .shard_state = kind == "sharded"}},
          net);
      return std::pair(optimizer.step().grad_norm(), net);
    };
    const auto [whole_norm, whole] = step(false);
    const auto [norm, split] = step(true);
    EXPECT_NEAR(norm, whole_norm, 1e-12);
    EXPECT_TRUE(close(split->p[0], piece(whole->p[0]), 2e-7, 2e-8));
    EXPECT_TRUE(close(split->p[1], whole->p[1], 2e-7, 2e-8));
  }
  for (const double p : {1.0, 2.0, kInf}) {
    const auto whole = make(false);
    const auto split = make(true);
    const double expected = torch::nn::utils::clip_grad_norm_(whole->p, 0.5, p);
    EXPECT_NEAR(clip_grad_norm_fp32(split->p, 0.5, p) / expected, 1, 1e-6);
    EXPECT_TRUE(close(split->p[0].grad(), piece(whole->p[0].grad()), 1e-6));
  }
}

TEST_P(ModelRanks, OneShardsOverflowSkipsAllEvenARankWithoutGradients) {
  const auto net = std::make_shared<Parameters>(std::vector{tensor({1})});
  mark_split(net->p[0]);
  AMPOptimizer optimizer(get_optimizer("adam", net->p, 1), torch::kFloat16,
                         {.scaler = {.init_scale = 8}}, net);
  if (part_ == 1) optimizer.backward(net->p[0].sum() * (rank_ == 3 ? kInf : 1));
  EXPECT_TRUE(optimizer.step().skipped());
  EXPECT_EQ(optimizer.scaler().get_scale(), 4);
}

TEST_P(ModelRanks, SyncingLeavesShardsApartAndEachHasItsOwnFile) {
  const Parameters net(
      {torch::full({part_ + 1}, 1.0F * static_cast<float>(part_)), tensor({1.0 * part_})});
  mark_split(net.p[0]);
  sync_model_param(net, ParallelMode::TENSOR);
  EXPECT_TRUE(close(torch::stack({net.p[0][0], net.p[1][0]}), {1.0 * part_, 0}));

  EXPECT_TRUE(throws([&] { save_checkpoint("shards.safetensors", 1, net); }, "would all write"));
  const std::string file = c10::str("shard-", get_rank(ParallelMode::MODEL), ".safetensors");
  save_checkpoint(file, 1, net);
  net.p[0].data().fill_(9);
  load_checkpoint(file, net);
  EXPECT_EQ(net.p[0][0].item<int>(), part_);
}

}  // namespace
}  // namespace ampengine::test
