// The model and the fixture of the tests of `shard_state`.
#pragma once

#include "distributed/support.h"
#include "io/support.h"

namespace ampengine::test {

/// A tied embedding, a recomputed block, a channels-last weight, a scalar, a vector that is shorter
/// than one shard and one that is longer than a kernel's chunk, and two layers that seldom run.
struct Motley : torch::nn::Module {
  explicit Motley(torch::Device device) {
    register_parameter("head", embedding->weight);
    to(device);
    filter.set_data(filter.detach().contiguous(torch::MemoryFormat::ChannelsLast));
  }
  torch::Tensor forward(const torch::Tensor& tokens, bool with_rare) {
    torch::Tensor x = checkpoint(block, false, embedding(tokens)) * gain + few.sum();
    if (with_rare) x = x + rare(x);
    const torch::Tensor logits = torch::linear(x, embedding->weight).to(torch::kFloat32);
    return torch::cross_entropy_loss(logits, tokens) +
           (filter.sin().sum() + many.cos().mean()) * logits.detach().mean();
  }
  torch::nn::Embedding embedding = register_module("embedding", torch::nn::Embedding(37, 24));
  torch::nn::Sequential block =
      register_module("block", torch::nn::Sequential(torch::nn::Linear(24, 40), torch::nn::Tanh(),
                                                     torch::nn::Linear(40, 24)));
  torch::nn::Linear rare = register_module("rare", torch::nn::Linear(24, 24));
  torch::nn::Linear unused = register_module("unused", torch::nn::Linear(2, 2));
  torch::Tensor filter = register_parameter("filter", torch::randn({5, 3, 3, 3}));
  torch::Tensor gain = register_parameter("gain", torch::ones({}));
  torch::Tensor few = register_parameter("few", torch::zeros({3}));
  torch::Tensor many = register_parameter("many", torch::randn({70001}));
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
  torch::Tensor loss(int batch) {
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

}  // namespace ampengine::test
