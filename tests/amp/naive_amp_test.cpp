#include <map>

#include "support/fixtures.h"

namespace ampengine::test {
namespace {

namespace nn = torch::nn;
using torch::Tensor;

constexpr std::array kNarrowTypes = {torch::kFloat16, torch::kBFloat16};

struct Holder : nn::Module {
  explicit Holder(const std::vector<Tensor>& values) {
    for (const Tensor& value : values) {
      register_parameter("p" + std::to_string(parameters().size()), value.detach().clone());
    }
  }
};

Tensor master(const AMPOptimizer& optimizer, std::size_t index) {
  return optimizer.state_dict().tensors.at("master." + std::to_string(index));
}

/// Backward of a loss whose gradient is 1 in every element of every trainable parameter.
void backward_ones(AMPOptimizer& optimizer, const nn::Module& net) {
  optimizer.zero_grad();
  std::vector<Tensor> sums;
  for (const Tensor& parameter : net.parameters()) sums.push_back(parameter.sum(torch::kFloat32));
  optimizer.backward(torch::stack(sums).sum());
}

class MasterKernels : public OnKernels {};
AMPENGINE_TEST_ON_ALL_KERNELS(MasterKernels);

// The fp32 kernels are tested against fp64 elsewhere; a master must follow them to the last bits.
TEST_P(MasterKernels, MastersFollowFp32TrainingOnTheSameGradients) {
  std::vector<Tensor> start;
  for (const std::int64_t size : {0, 1, 7, 8, 17, 70, 2051, 8193, 40001}) {
    start.push_back(torch::randn({size}, device()));
  }
  start.push_back(torch::randn({5, 9}, device()).t());
  for (const auto dtype : kNarrowTypes) {
    for (const char* name : {"adamw", "lamb"}) {
      const auto net = std::make_shared<Holder>(start);
      const Holder plain(start);
      const GradScalerOptions scaler{.init_scale = 8, .enabled = true};
      auto [model, optimizer] =
          convert_to_naive_amp(net, get_optimizer(name, net->parameters(), 1e-3),
                               {.dtype = dtype, .clip_grad_norm = 0.5, .scaler = scaler});
      AMPOptimizer reference(get_optimizer(name, plain.parameters(), 1e-3), dtype,
                             {.max_norm = 0.5, .scaler = scaler});
      for (int step = 0; step < 4; ++step) {
        for (std::size_t i = 0; i < start.size(); ++i) {
          // Odd steps have the fp32 gradients that accumulation leaves.
          const Tensor grad =
              torch::randn_like(start[i]).to(step % 2 == 0 ? dtype : torch::kFloat32);
          net->parameters()[i].mutable_grad() = grad;
          plain.parameters()[i].mutable_grad() = grad.to(torch::kFloat32);
        }
        ASSERT_NEAR(optimizer.step().grad_norm(), reference.step().grad_norm(), 1e-9);
      }
      for (std::size_t i = 0; i < start.size(); ++i) {
        EXPECT_TRUE(close(master(optimizer, i), plain.parameters()[i], 0x1p-22, 1e-9)) << name << i;
        EXPECT_TRUE(identical(net->parameters()[i], master(optimizer, i).to(dtype)));
      }
    }
  }
}

TEST_P(MasterKernels, AWeightThatTheUserWroteWinsElementByElement) {
  for (const auto dtype : kNarrowTypes) {
    const auto net =
        std::make_shared<Holder>(std::vector{torch::full({37}, 1 + 0x1p-20, device())});
    auto [model, optimizer] =
        convert_to_naive_amp(net, get_optimizer("adam", net->parameters(), 0x1p-16, {.eps = 0}),
                             {.dtype = dtype, .scaler = {.init_scale = 2}});
    const Tensor weight = net->parameters()[0];
    weight.data().slice(0, 0, 37, 3).fill_(3);  // autograd is not told
    backward_ones(optimizer, *net);
    optimizer.step();
    Tensor expected = torch::full({37}, 1 + 0x1p-20 - 0x1p-16, device());
    expected.slice(0, 0, 37, 3).fill_(3 - 0x1p-16);
    EXPECT_TRUE(identical(master(optimizer, 0), expected));
    EXPECT_EQ(weight.grad().dtype(), dtype == torch::kFloat16 ? torch::kFloat32 : dtype);

    weight.data()[1] = expected[1] = 5;
    EXPECT_TRUE(identical(master(optimizer, 0), expected));
  }
}

TEST_P(MasterKernels, AnUnscaledGradientMayExceedFp16) {
  const auto net = std::make_shared<Holder>(std::vector{tensor({1})});
  auto [model, optimizer] = convert_to_naive_amp(net, get_optimizer("adam", net->parameters(), 0.1),
                                                 {.scaler = {.init_scale = 0.25}});
  optimizer.backward(net->parameters()[0].sum(torch::kFloat32) * 160000);
  EXPECT_TRUE(optimizer.step().stepped());
  EXPECT_TRUE(close(moment(optimizer.inner(), 0), {16000}));
}

class NaiveAmp : public OnKernels {};
AMPENGINE_TEST_ON_DEVICES(NaiveAmp);

struct RMSNorm : nn::Module {
  Tensor gain = register_parameter("gain", torch::ones(4));
};

struct Mixed : nn::Module {
  Mixed() {
    register_module("rms", std::make_shared<RMSNorm>());
    register_parameter("index", torch::tensor({257}), /*requires_grad=*/false);
  }
  Tensor forward(const Tensor& x) { return head(norm(batch(body(x)))); }
  nn::Linear body = register_module("body", nn::Linear(8, 4));
  nn::BatchNorm1d batch = register_module("batch", nn::BatchNorm1d(4));
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({4})));
  nn::Linear head = register_module("head", nn::Linear(4, 2));
  Tensor count = register_buffer("count", torch::tensor({257}));
  Tensor frequencies = register_buffer("frequencies", torch::tensor({1.0001F}));
};

TEST_P(NaiveAmp, NormsNamedModulesAndBuffersKeepTheirTypes) {
  for (const auto dtype : kNarrowTypes) {
    const auto net = std::make_shared<Mixed>();
    net->to(device());
    const Tensor before = net->body->weight.detach().clone();
    const std::vector<Tensor> trainable = {net->body->weight, net->norm->weight, net->head->weight};
    auto [model, optimizer] =
        convert_to_naive_amp(net, get_optimizer("adam", trainable, 0.1),
                             {.dtype = dtype, .keep_fp32 = {"head"}, .scaler = {.init_scale = 2}});
    for (const auto& item : model->named_parameters()) {
      const auto others = item.key() == "index" ? torch::kInt64 : torch::kFloat32;
      EXPECT_EQ(item.value().dtype(), item.key().starts_with("body.") ? dtype : others)
          << item.key();
    }
    EXPECT_TRUE(identical(net->count, torch::tensor({257})));
    EXPECT_TRUE(identical(net->frequencies, torch::tensor({1.0001F})));
    EXPECT_TRUE(identical(master(optimizer, 0), before));

    const Tensor output = model(torch::randn({6, 8}, device()));
    EXPECT_EQ(output.dtype(), torch::kFloat32);
    optimizer.backward(output.square().mean());
    EXPECT_TRUE(optimizer.step().stepped());
    EXPECT_FALSE(optimizer.state_dict().tensors.contains("master.1"));
  }
}

struct Nested : nn::Module {
  using Map = std::map<std::string, std::vector<Tensor>>;
  std::tuple<Tensor, Map, int> forward(const std::pair<Tensor, Tensor>& pair, const Map& map,
                                       const std::optional<Tensor>& again, int number) {
    seen = {pair.first, pair.second, map.at("a")[0], again.value_or(Tensor())};
    return {pair.first, map, number};
  }
  std::vector<Tensor> seen;
};

struct Caching : nn::Module {
  static void forward(const Tensor& x, std::vector<Tensor>& cache) { cache.push_back(x); }
};

TEST_P(NaiveAmp, CastsInsideContainersAndLeavesTheCallersAlone) {
  const NaiveAMPModel model(std::make_shared<Nested>(),
                            {.dtype = torch::kBFloat16, .cast_inputs = true});
  const Tensor x = tensor({1.5});
  const Nested::Map map = {{"a", {tensor({2})}}};
  const auto [first, second, number] =
      model->forward(std::pair(x, torch::tensor({257})), map, std::optional(x), 7);
  const std::vector<Tensor>& seen = (*model).seen;
  EXPECT_EQ(seen[0].dtype(), torch::kBFloat16);
  EXPECT_EQ(seen[1].dtype(), torch::kInt64);
  EXPECT_EQ(seen[2].dtype(), torch::kBFloat16);
  EXPECT_TRUE(seen[3].is_same(seen[0]));
  EXPECT_TRUE(identical(first, x));
  EXPECT_TRUE(identical(second.at("a")[0], map.at("a")[0]));
  EXPECT_EQ(number, 7);

  std::vector<Tensor> cache;
  NaiveAMPModel(std::make_shared<Caching>())(x, cache);
  EXPECT_EQ(cache.size(), 1);
}

/// Gives its parameters new memory in each step.
struct OwnOptimizer : torch::optim::SGD {
  using SGD::SGD;
  Tensor step(LossClosure /*closure*/) override {
    for (const Tensor& p : param_groups()[0].params()) p.set_data(p.detach() - 0x1p-16 * p.grad());
    return {};
  }
};

TEST_P(NaiveAmp, AnyOptimizerKeepsItsStateAndAddsUpTinySteps) {
  using Make = std::function<std::shared_ptr<torch::optim::Optimizer>(const std::vector<Tensor>&)>;
  const std::vector<Make> makers = {
      [](const auto& p) {
        return std::make_shared<torch::optim::SGD>(p, torch::optim::SGDOptions(1e-5).momentum(0.9));
      },
      [](const auto& p) { return std::make_shared<torch::optim::AdamW>(p, 1e-5); },
      [](const auto& p) { return std::make_shared<torch::optim::Adagrad>(p, 1e-5); },
      [](const auto& p) { return std::make_shared<OwnOptimizer>(p, 1); },
      [](const auto& p) { return get_optimizer("adam", p, 1e-5); }};
  for (const Make& make : makers) {
    const std::vector start = {torch::randn({3, 5}, device())};
    const auto net = std::make_shared<Holder>(start);
    const Holder plain(start);
    AMPOptimizer reference(make(plain.parameters()), std::nullopt);
    const auto inner = make(net->parameters());
    AMPOptimizer optimizer(inner, std::nullopt);
    for (int step = 0; step < 6; ++step) {
      if (step == 2)
        optimizer = std::get<1>(convert_to_naive_amp(net, inner, {.scaler = {.init_scale = 1024}}));
      if (step == 4) optimizer.load_state_dict(optimizer.state_dict());
      backward_ones(optimizer, *net);
      backward_ones(reference, plain);
      ASSERT_TRUE(optimizer.step().stepped() && reference.step().stepped());
    }
    EXPECT_TRUE(identical(master(optimizer, 0), plain.parameters()[0]));
    EXPECT_TRUE(identical(net->parameters()[0], plain.parameters()[0].to(torch::kFloat16)));
  }
}

TEST_P(NaiveAmp, LbfgsEvaluatesTheRoundedWeights) {
  const auto net = std::make_shared<Holder>(std::vector{tensor({0, 0})});
  torch::optim::LBFGS lbfgs(net->parameters());
  AMPOptimizer optimizer =
      std::get<1>(convert_to_naive_amp(net, lbfgs, {.dtype = torch::kBFloat16}));
  const Tensor weight = net->parameters()[0];
  optimizer.step([&] {
    EXPECT_EQ(weight.dtype(), torch::kBFloat16);
    optimizer.zero_grad();
    Tensor loss = (weight - tensor({2, -3})).square().sum();
    optimizer.backward(loss);
    return loss;
  });
  EXPECT_TRUE(identical(weight, tensor({2, -3}, torch::kBFloat16)));
}

TEST_P(NaiveAmp, LayersCanBeUnfrozenAndGroupsAdded) {
  for (const bool fused : {true, false}) {
    const auto net = std::make_shared<Holder>(std::vector(3, tensor({1})));
    const std::vector<Tensor> p = net->parameters();
    p[1].requires_grad_(false);
    const std::vector first = {p[0], p[1]};
    const std::shared_ptr<torch::optim::Optimizer> inner =
        fused ? get_optimizer("adam", first, 0x1p-16)
              : std::make_shared<torch::optim::Adagrad>(first, 0x1p-16);
    FP16Optimizer optimizer =
        std::get<1>(convert_to_naive_amp(net, inner, {.scaler = {.init_scale = 2}}));
    EXPECT_FALSE(optimizer.state_dict().tensors.contains("master.1"));
    p[1].requires_grad_();
    add_param_group(optimizer, {.params = {p[2]}});
    backward_ones(optimizer, *net);
    optimizer.step();
    for (std::size_t i = 0; i < 3; ++i)
      EXPECT_TRUE(close(master(optimizer, i), {1 - 0x1p-16}, 1e-7));
  }
}

TEST_P(NaiveAmp, UnscalingKeepsGradientsThatFp16Cannot) {
  const auto net = std::make_shared<Holder>(std::vector{tensor({1})});
  auto [model, optimizer] =
      convert_to_naive_amp(net, get_optimizer("adam", net->parameters(), 0.1));
  const Tensor weight = net->parameters()[0];
  optimizer.backward(weight.sum(torch::kFloat32) * 0x1p-30);
  EXPECT_TRUE(identical(weight.grad(), tensor({0x1p-30})));
  optimizer.step();
  EXPECT_TRUE(close(moment(optimizer.inner(), 0), {0.1 * 0x1p-30}));
}

TEST_P(NaiveAmp, TheScaleFallsAtTheSecondOverflowOrStaysConstant) {
  for (const bool dynamic : {true, false}) {
    std::vector<std::string> lines;
    set_logger([&](LogLevel /*level*/, const std::string& text) { lines.push_back(text); });
    const auto net = std::make_shared<Holder>(std::vector{tensor({1 + 0x1p-20})});
    auto [model, optimizer] =
        convert_to_naive_amp(net, get_optimizer("adam", net->parameters(), 0.1),
                             {.dynamic_grad_scale = dynamic, .verbose = true});
    for (const double scale : {65536, 32768, 16384}) {
      optimizer.zero_grad();
      optimizer.backward(net->parameters()[0].sum(torch::kFloat32) * kInf);
      EXPECT_TRUE(optimizer.step().skipped());
      EXPECT_EQ(optimizer.scaler().get_scale(), dynamic ? scale : 65536);
    }
    EXPECT_TRUE(identical(master(optimizer, 0), tensor({1 + 0x1p-20})));
    EXPECT_EQ(optimizer.state_dict().scalars.at("grad_scaler.growth_interval"), 1000);
    ASSERT_EQ(lines.empty(), !dynamic);
    EXPECT_TRUE(!dynamic || lines[0].ends_with("falls from 65536 to 32768"));
    set_logger(nullptr);
  }
}

TEST_P(NaiveAmp, ARepeatedTokenGetsItsWholeGradient) {
  nn::Embedding embedding(2, 3);
  embedding->to(device());
  const NaiveAMPModel model(embedding, {.dtype = torch::kBFloat16});
  model(torch::zeros({1024}, device()).to(torch::kInt64)).sum().backward();
  EXPECT_TRUE(close(embedding->weight.grad(), {1024, 1024, 1024, 0, 0, 0}));
}

TEST_P(NaiveAmp, BadInputChangesNothing) {
  const auto net = std::make_shared<Holder>(std::vector{tensor({1}), tensor({1e5})});
  const auto adam = get_optimizer("adam", net->parameters(), 0.1);
  const auto refused = [&](const NaiveAMPOptions& options, const char* part) {
    EXPECT_TRUE(throws([&] { convert_to_naive_amp(net, adam, options); }, part));
    EXPECT_EQ(net->parameters()[0].dtype(), torch::kFloat32);
  };
  refused({}, "\"p1\" has a value too large");
  refused({.dtype = torch::kFloat32}, "dtype is Float");
  refused({.dtype = torch::kBFloat16, .clip_grad_norm = kNaN}, "clip_grad_norm is nan");
  refused({.dtype = torch::kBFloat16, .accumulation_steps = 0}, "accumulation_steps is 0");
  refused({.dtype = torch::kBFloat16, .scaler = {.init_scale = 0}}, "init_scale is 0");
  refused({.keep_fp32 = {"p2"}}, "keep_fp32 names \"p2\"");
  net->parameters()[1].set_data(net->parameters()[0].detach());
  refused({}, "shares memory");
  net->parameters()[1].set_data(tensor({1}, torch::kFloat64));
  refused({}, "of type Double");
}

}  // namespace
}  // namespace ampengine::test
