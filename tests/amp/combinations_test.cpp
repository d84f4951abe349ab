// Every combination of precision, weights, recomputation, accumulation and optimizer.
#include "support/fixtures.h"

namespace ampengine::test {
namespace {

namespace nn = torch::nn;
using torch::Tensor;

struct Mode {
  torch::Dtype dtype = torch::kFloat32;
  bool narrow_weights = false;
  bool recompute = false;
  std::int64_t batches = 1;
};

struct Net : nn::Module {
  Tensor forward(const Tensor& tokens) {
    const Tensor x = embedding(tokens);
    return head(x + (recompute ? checkpoint(block, false, x) : block->forward(x)));
  }
  nn::Embedding embedding = register_module("embedding", nn::Embedding(11, 24));
  nn::Sequential block =
      register_module("block", nn::Sequential(nn::LayerNorm(nn::LayerNormOptions({24})),
                                              nn::Linear(24, 40), nn::Tanh(), nn::Linear(40, 24)));
  nn::Linear head = register_module("head", nn::Linear(24, 5));
  bool recompute = false;
};

// With this eps, Adam's update is smooth in the gradient, and so shows a wrong scale.
std::shared_ptr<torch::optim::Optimizer> make_optimizer(const std::string& name,
                                                        const nn::Module& net) {
  namespace optim = torch::optim;
  if (name == "sgd")
    return std::make_shared<optim::SGD>(net.parameters(), optim::SGDOptions(1e-2).momentum(0.9));
  if (name == "stock adamw")
    return std::make_shared<optim::AdamW>(net.parameters(), optim::AdamWOptions(1e-3).eps(0.1));
  return get_optimizer(name, net.parameters(), 1e-3, {.eps = 0.1});
}

class Combinations : public OnKernels {
 protected:
  static constexpr int kUpdates = 3;
  static constexpr double kMaxNorm = 0.25;

  static std::shared_ptr<Net> make_net() {
    torch::manual_seed(5);
    auto net = std::make_shared<Net>();
    net->to(device());
    return net;
  }
  static Tensor tokens(int update) { return (torch::arange(30, device()) * (update + 2)) % 11; }

  /// A hand-written fp32 loop.
  static std::vector<Tensor> reference(const std::string& name) {
    const auto net = make_net();
    const auto optimizer = make_optimizer(name, *net);
    for (int update = 0; update < kUpdates; ++update) {
      optimizer->zero_grad();
      torch::cross_entropy_loss(net->forward(tokens(update)), tokens(update) % 5).backward();
      EXPECT_GT(nn::utils::clip_grad_norm_(net->parameters(), kMaxNorm), kMaxNorm);
      optimizer->step();
    }
    return net->parameters();
  }

  static std::vector<Tensor> loop(const auto& model, AMPOptimizer optimizer, const Mode& mode) {
    for (int update = 0; update < kUpdates; ++update) {
      for (const Tensor& piece : tokens(update).tensor_split(mode.batches)) {
        optimizer.zero_grad();
        const Tensor loss = torch::cross_entropy_loss(model(piece).to(torch::kFloat32), piece % 5);
        optimizer.backward(loss, static_cast<double>(piece.numel()));
        EXPECT_FALSE(optimizer.step().skipped());
      }
    }
    std::vector<Tensor> weights = model.parameters();
    for (const auto& [name, master] : optimizer.state_dict().tensors) {
      if (name.starts_with("master.")) weights[std::stoul(name.substr(7))] = master;
    }
    return weights;
  }

  static std::vector<Tensor> train(const std::string& name, const Mode& mode) {
    const auto net = make_net();
    net->recompute = mode.recompute;
    const GradScalerOptions scaler{.init_scale = 1024};
    if (mode.narrow_weights) {
      const auto [model, optimizer] = convert_to_naive_amp(net, make_optimizer(name, *net),
                                                           {.dtype = mode.dtype,
                                                            .clip_grad_norm = kMaxNorm,
                                                            .accumulation_steps = mode.batches,
                                                            .scaler = scaler});
      return loop(model, optimizer, mode);
    }
    const auto [model, optimizer, criterion] =
        initialize(net, make_optimizer(name, *net), nn::CrossEntropyLoss(), mode.dtype,
                   {.max_norm = kMaxNorm, .accumulation_steps = mode.batches, .scaler = scaler});
    return loop(model, optimizer, mode);
  }
};
AMPENGINE_TEST_ON_DEVICES(Combinations);

TEST_P(Combinations, AllFollowAnFp32Loop) {
  const std::vector<Tensor> start = make_net()->parameters();
  for (const char* name : {"adamw", "lamb", "sgd", "stock adamw"}) {
    const std::vector<Tensor> expected = reference(name);
    for (const auto dtype : {torch::kFloat32, torch::kBFloat16, torch::kFloat16}) {
      for (int bits = 0; bits < (dtype == torch::kFloat32 ? 4 : 8); ++bits) {
        const Mode mode{.dtype = dtype,
                        .narrow_weights = bits >= 4,
                        .recompute = bits % 2 == 1,
                        .batches = bits % 4 >= 2 ? 4 : 1};
        const std::vector<Tensor> weights = train(name, mode);
        for (std::size_t i = 0; i < start.size(); ++i) {
          // Every element, to a few roundings of the tensor's largest move and of fp32.
          const auto move = (expected[i] - start[i]).abs().max().item<double>();
          EXPECT_TRUE(close(weights[i], expected[i], 3 * epsilon(torch::kFloat32),
                            4 * epsilon(dtype) * move + 1e-9))
              << name << ' ' << dtype << " mode " << bits << " tensor " << i;
        }
      }
    }
  }
}

}  // namespace
}  // namespace ampengine::test
