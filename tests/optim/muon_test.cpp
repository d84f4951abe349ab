// peers/python_test.py compares Muon with torch.optim.Muon itself.
#include "io/support.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

/// Muon as documented, for one matrix, in fp64.
struct ReferenceMuon {
  void step(const Tensor& grad, const OptimizerConfig& config) {
    const double mu = config.momentum.value_or(0.95);
    const double lr = config.lr.value_or(1e-3);
    buffer = mu * buffer + grad;
    Tensor x = config.nesterov.value_or(true) ? grad + mu * buffer : buffer;
    // By singular values, on which the iteration is a polynomial.
    auto [u, s, vh] = torch::linalg_svd(x / x.norm(), /*full_matrices=*/false);
    const auto [a, b, c] = config.ns_coefficients.value_or(std::array{3.4445, -4.775, 2.0315});
    for (int i = 0; i < config.ns_steps.value_or(5); ++i) s = a * s + b * s.pow(3) + c * s.pow(5);
    const auto rows = static_cast<double>(w.size(0));
    const auto columns = static_cast<double>(w.size(1));
    const double shape = config.adjust_lr_fn == AdjustLr::kMatchRmsAdamW
                             ? 0.2 * std::sqrt(std::max(rows, columns))
                             : std::sqrt(std::max(1.0, rows / columns));
    move = lr * shape * (u * s).mm(vh);
    w = w * (1 - lr * config.weight_decay.value_or(0.1)) - move;
  }

  Tensor w;
  Tensor buffer = torch::zeros_like(w);
  Tensor move = {};
};

class Muon : public WithFiles {
 protected:
  static Tensor matrix(at::IntArrayRef shape, torch::Dtype dtype = torch::kFloat32) {
    return torch::randn(shape).to(device(), dtype).requires_grad_();
  }
  static std::shared_ptr<torch::optim::Optimizer> muon_for(const TiedNet& net,
                                                           const OptimizerConfig& config = {}) {
    return get_optimizer(
        "Muon",
        {{.params = {net.embedding->weight, net.linear->bias, net.norm->weight, net.norm->bias}},
         {.params = {net.linear->weight}, .config = {.use_muon = true}}},
        0.01, config);
  }

  /// `roundings`: the error allowed in a step, in bf16 roundings of its largest element.
  static void follow_reference(OptimizerConfig config, double roundings) {
    config.use_muon = true;
    const std::vector weights = {
        matrix({1, 1}),
        matrix({1, 37}),
        matrix({33, 5}),
        matrix({33, 5}),
        matrix({5, 33}),
        matrix({40, 12}, torch::kFloat64),
        matrix({300, 60}),
        torch::randn({9, 70}).to(device()).t().requires_grad_(),
        torch::randn({7, 60}).to(device()).slice(1, 0, 60, 2).requires_grad_()};
    FusedMuon muon(weights, config);
    auto references = c10::fmap(weights, [](const Tensor& w) { return ReferenceMuon{in_fp64(w)}; });
    for (int t = 0; t < 4; ++t) {
      for (std::size_t i = 0; i < weights.size(); ++i) {
        weights[i].mutable_grad() = torch::randn(weights[i].sizes(), weights[i].options());
        references[i].w = in_fp64(weights[i]);
        references[i].step(in_fp64(weights[i].grad()), config);
      }
      muon.step();
      for (std::size_t i = 0; i < weights.size(); ++i) {
        const ReferenceMuon& expected = references[i];
        ASSERT_TRUE(close(weights[i], expected.w, 0x1p-22,
                          roundings * 0x1p-8 * expected.move.abs().max().item<double>()))
            << t << ' ' << i;
        ASSERT_TRUE(close(moment(muon, static_cast<int>(i), "momentum_buffer"),
                          expected.buffer * (1 - config.momentum.value_or(0.95)), 0, 1e-6));
      }
    }
  }
};
AMPENGINE_TEST_ON_ALL_KERNELS(Muon);

TEST_P(Muon, FollowsItsDefinition) {
  follow_reference({.lr = 0.1, .ns_steps = 0}, 3);
  // This iteration converges, and so damps the roundings.
  follow_reference({.lr = 0.1,
                    .weight_decay = 0.5,
                    .momentum = 0.5,
                    .nesterov = false,
                    .ns_steps = 8,
                    .ns_coefficients = {{1.875, -1.25, 0.375}},
                    .adjust_lr_fn = AdjustLr::kMatchRmsAdamW},
                   6);
  // The default one has slopes of up to 4, which multiply them, so here it takes one step.
  follow_reference({.lr = 0.1, .ns_steps = 1}, 6);
}

TEST_P(Muon, TakesAConvolutionsWeightAsAMatrixInEitherLayout) {
  for (const auto format : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}) {
    for (const std::int64_t outputs : {10, 50}) {
      const Tensor flat = matrix({outputs, 18});
      const Tensor filters = flat.detach().view({outputs, 3, 3, 2}).clone(format).requires_grad_();
      flat.mutable_grad() = torch::randn_like(flat);
      filters.mutable_grad() = flat.grad().view_as(filters).clone();
      FusedMuon({flat, filters}, {.lr = 0.1, .use_muon = true}).step();
      EXPECT_TRUE(identical(filters.flatten(1), flat));
    }
  }
}

// Products of this size are computed by half, and two steps share those with the long side.
TEST(LargeMuon, FollowsItsDefinition) {
  torch::manual_seed(0);
  const OptimizerConfig config{.lr = 0.1, .use_muon = true};
  for (const auto& [rows, columns] : {std::pair{261, 530}, {800, 300}, {390, 390}}) {
    const Tensor weight = torch::zeros({rows, columns}).requires_grad_();
    ReferenceMuon expected{in_fp64(weight)};
    weight.mutable_grad() = torch::randn_like(weight);
    expected.step(in_fp64(weight.grad()), config);
    FusedMuon({weight}, config).step();
    // The slopes of five steps multiply the roundings.
    EXPECT_TRUE(close(weight, expected.w, 0, 8 * 0x1p-8 * expected.w.abs().max().item<double>()));
  }
}

// On a diagonal matrix every sum has one term. So the default iteration can be followed through all
// its steps with the roundings that the docs give it, and must come out the same.
TEST_P(Muon, TheDefaultIterationRoundsAsDocumented) {
  const auto rounded = [](const Tensor& x) { return x.to(torch::kBFloat16).to(torch::kFloat64); };
  const Tensor diagonal = rounded(torch::linspace(-1, 2, 40));
  const Tensor weight = torch::zeros({40, 40}).to(device()).requires_grad_();
  weight.mutable_grad() = diagonal.diag().to(device(), torch::kFloat32);
  FusedMuon({weight}, {.lr = 1, .use_muon = true, .momentum = 0}).step();

  Tensor x = rounded(diagonal / rounded(diagonal.norm()));
  for (int step = 0; step < 5; ++step) {
    const Tensor gram = rounded(x * x);
    x = rounded(3.4445 * x + rounded(-4.775 * gram + 2.0315 * gram * gram) * x);
  }
  EXPECT_TRUE(close(weight, -x.diag(), 0));
}

TEST_P(Muon, TheOtherGroupsGetAdamWAndAllAreUnscaledAndClippedTogether) {
  const Tensor hidden = matrix({2, 2});
  const Tensor bias = parameter({1, 2});
  const Tensor twin = parameter({1, 2}, {0.6, 0});
  AMPOptimizer optimizer(get_optimizer("muon", {{.params = {hidden}, .config = {.ns_steps = 0}}},
                                       0.1, {.use_muon = true}),
                         torch::kFloat16, {.max_norm = 1, .scaler = {.init_scale = 1024}});
  add_param_group(optimizer, {.params = {bias}, .config = {.use_muon = false}});
  optimizer.set_schedule(linear_schedule(1, 10));
  const Tensor start = hidden.detach().clone();
  optimizer.backward(4 * hidden[0][1] + 3 * bias[0]);
  EXPECT_NEAR(optimizer.step().grad_norm(), 5, 1e-6);
  get_optimizer("adamw", {twin}, 0.05)->step();
  EXPECT_TRUE(close(bias, twin, 1e-6));
  EXPECT_TRUE(close(moment(optimizer.inner(), 1), {0.06, 0}));
  EXPECT_TRUE(close(moment(optimizer.inner(), 0, "momentum_buffer"), {0, 0.04, 0, 0}));
  EXPECT_TRUE(close(hidden, start * (1 - 0.005) - tensor({0, 0.05, 0, 0}).view({2, 2}), 0, 1e-6));

  const Tensor before = hidden.detach().clone();
  optimizer.backward(kInf * bias[0]);
  EXPECT_TRUE(optimizer.step().skipped());
  EXPECT_TRUE(identical(hidden, before));
  EXPECT_TRUE(close(moment(optimizer.inner(), 0, "momentum_buffer"), {0, 0.04, 0, 0}));
}

TEST_P(Muon, MastersAndAUsersAutocastChangeNothing) {
  for (const auto dtype : {torch::kBFloat16, torch::kFloat16}) {
    const Tensor narrow = matrix({20, 50});
    const Tensor wide = narrow.detach().clone().requires_grad_();
    const torch::nn::ParameterList net;
    net.ptr()->append(narrow);
    auto optimizer = std::get<1>(
        convert_to_naive_amp(net, get_optimizer("muon", {narrow}, 0.01, {.use_muon = true}),
                             {.dtype = dtype, .scaler = {.enabled = false}}));
    FusedMuon alone({wide}, {.lr = 0.01, .use_muon = true});
    for (int t = 0; t < 3; ++t) {
      narrow.mutable_grad() = torch::randn_like(narrow);
      wide.mutable_grad() = narrow.grad().to(torch::kFloat32);
      optimizer.step();
      const Autocast scope(device().type(), torch::kFloat16);
      alone.step();
    }
    EXPECT_TRUE(close(optimizer.state_dict().tensors.at("master.0"), wide, 0x1p-22, 1e-8));
    EXPECT_TRUE(close(narrow, wide, epsilon(dtype), 1e-7));
  }
}

TEST_P(Muon, ZeroAndMissingGradientsAndEmptyMatricesAreHarmless) {
  const std::vector weights = {matrix({3, 4}), matrix({3, 4}), matrix({0, 4}), matrix({4, 0})};
  const std::vector<Tensor> before = copies(weights);
  for (const std::size_t i : {0, 2, 3}) weights[i].mutable_grad() = torch::zeros_like(weights[i]);
  get_optimizer("muon", weights, 1, {.eps = 0, .weight_decay = 0, .use_muon = true})->step();
  EXPECT_TRUE(identical(weights, before));
}

TEST_P(Muon, ResumesExactlyWithTheSavedOptions) {
  const auto run = [&](bool resume, const OptimizerConfig& config) {
    const auto net = std::make_shared<TiedNet>(device(), resume ? 2 : 1);
    auto [model, optimizer] = convert_to_naive_amp(
        net, muon_for(*net, config), {.dtype = torch::kBFloat16, .clip_grad_norm = 1});
    if (resume) load_checkpoint(file_, model, optimizer);
    for (int t = resume ? 3 : 0; t < 6; ++t) {
      if (t == 3 && !resume) save_checkpoint(file_, 0, model, optimizer);
      optimizer.zero_grad();
      optimizer.backward(TiedNet::loss(model));
      optimizer.step();
    }
    return optimizer.state_dict();
  };
  const StateDict whole = run(false, {.compact_state = true,
                                      .momentum = 0.8,
                                      .ns_coefficients = {{2, -1.5, 0.5}},
                                      .adjust_lr_fn = AdjustLr::kMatchRmsAdamW});
  EXPECT_TRUE(identical(run(true, {.compact_state = true}), whole));
  EXPECT_TRUE(whole.tensors.contains("remainder.0") && whole.tensors.contains("master.4"));

  const auto net = std::make_shared<TiedNet>(device());
  const auto swapped = get_optimizer(
      "muon",
      {{.params = {net->linear->weight, net->linear->bias, net->norm->weight, net->norm->bias}},
       {.params = {net->embedding->weight}, .config = {.use_muon = true}}},
      0.01);
  EXPECT_TRUE(throws<std::runtime_error>([&] { load_checkpoint(file_, net, swapped); },
                                         "make the groups as they were"));
}

TEST(MuonOptions, DefaultsGoByTheKindOfGroup) {
  const auto group = [](bool use_muon) {
    return ParamGroup{.params = {torch::ones({2, 2})}, .config = {.use_muon = use_muon}};
  };
  FusedMuon muon({group(true), group(false)});
  EXPECT_EQ(std::tuple(muon.config(0).eps, muon.config(0).weight_decay, muon.config(0).momentum),
            std::tuple(1e-7, 0.1, 0.95));
  EXPECT_EQ(std::tuple(muon.config(1).eps, muon.config(1).weight_decay), std::tuple(1e-8, 0.01));
  EXPECT_EQ(FusedMuon({group(true)}, {.weight_decay = 0.01}).config().weight_decay, 0.01);
  for (const std::size_t i : {0, 1}) EXPECT_NO_THROW(muon.configure(i, muon.config(i)));
  EXPECT_TRUE(throws([&] { muon.configure(1, {.use_muon = true}); }, "cannot change"));
}

TEST(MuonOptions, MomentumAlsoServesAGroupOfSgd) {
  torch::optim::SGD sgd({torch::ones(1)}, 1);
  add_param_group(sgd, {.params = {torch::ones(1)}, .config = {.momentum = 0.5, .nesterov = true}});
  const auto& options = dynamic_cast<torch::optim::SGDOptions&>(sgd.param_groups()[1].options());
  EXPECT_EQ(std::pair(options.momentum(), options.nesterov()), std::pair(0.5, true));
  EXPECT_TRUE(throws([&] { add_param_group(sgd, {.config = {.ns_steps = 1}}); },
                     "ns_steps, which this optimizer lacks"));
}

TEST(MuonOptions, MistakesAreNamed) {
  const auto refused = [](const char* name, at::IntArrayRef shape, const OptimizerConfig& config,
                          const char* part) {
    return throws(
        [&] { get_optimizer(name, {{.params = {torch::ones(shape)}, .config = config}}, 1); },
        part);
  };
  EXPECT_TRUE(refused("muon", {2, 2}, {}, "no group has use_muon"));
  EXPECT_TRUE(refused("muon", {2}, {.use_muon = true}, "matrices only"));
  EXPECT_TRUE(refused("adamw", {2, 2}, {.use_muon = true}, "choose the optimizer \"muon\""));
  EXPECT_TRUE(refused("muon", {2, 2}, {.momentum = 0.9}, "but not use_muon"));
  EXPECT_TRUE(
      refused("muon", {2, 2}, {.betas = {0.9, 0.9}, .use_muon = true}, "for AdamW's groups"));
  EXPECT_TRUE(refused("muon", {2, 2}, {.use_muon = true, .momentum = 1}, "momentum is 1"));
  EXPECT_TRUE(refused("muon", {2, 2}, {.use_muon = true, .ns_steps = 100}, "ns_steps is 100"));
  EXPECT_TRUE(
      refused("muon", {2, 2}, {.use_muon = true, .ns_coefficients = {{1, kNaN, 1}}}, "finite"));
}

}  // namespace
}  // namespace ampengine::test
