// SparseAdam, Adagrad and RMSprop, and every rule that takes sparse gradients. peers/python_test.py
// compares them with PyTorch's own.
#include "optim/one_state.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

/// The published formulas for one table, in fp64.
struct ReferenceTable {
  /// `rows` is a mask of those that a sparse gradient has, and undefined for a dense one.
  void step(Tensor g, const Tensor& rows, double lr) {
    ++t;
    g = g + config.weight_decay.value_or(0) * w;
    const double momentum = config.momentum.value_or(0);
    if (name == "sgd") {
      w = w - lr * (m = momentum * m + g);
    } else if (name == "adagrad") {
      v = v + g * g;
      w = w - lr / (1 + (t - 1) * config.lr_decay.value_or(0)) * g /
                  ((v + config.initial_accumulator_value.value_or(0)).sqrt() + eps);
    } else if (name == "rmsprop") {
      const double alpha = config.alpha.value_or(0.99);
      v = alpha * v + (1 - alpha) * g * g;
      if (config.centered == true) mean = alpha * mean + (1 - alpha) * g;
      w = w - lr * (m = momentum * m + g / ((v - mean * mean).sqrt() + eps));
    } else {
      const Tensor moves = rows.defined() ? rows : torch::ones({1}, torch::kBool);
      m = (0.9 * m + 0.1 * g).where(moves, m);
      v = (0.999 * v + 0.001 * g * g).where(moves, v);
      const double root = std::sqrt(1 - std::pow(0.999, t));
      const Tensor spread = rows.defined() ? (v.sqrt() + eps) / root : v.sqrt() / root + eps;
      w = (w - lr / (1 - std::pow(0.9, t)) * m / spread).where(moves, w);
    }
  }

  std::string name;
  OptimizerConfig config;
  Tensor w;
  double eps = config.eps.value_or(0);
  Tensor m = w * 0, v = w * 0, mean = w * 0;
  int t = 0;
};

std::vector<std::pair<std::string, OptimizerConfig>> sparse_rules() {
  constexpr double kEps = 1e-3;  // large enough to show where it is added
  return {{"sparse_adam", {.eps = kEps}},
          {"adagrad", {.eps = kEps, .lr_decay = 0.2, .initial_accumulator_value = 0.1}},
          {"adagrad", {.eps = kEps, .weight_decay = 0.1}},
          {"rmsprop", {.eps = kEps}},
          {"rmsprop",
           {.eps = kEps, .weight_decay = 0.1, .momentum = 0.5, .alpha = 0.9, .centered = true}},
          {"sgd", {}},
          {"sgd", {.weight_decay = 0.1, .momentum = 0.9}}};
}

class Sparse : public OneState {
 protected:
  /// A gradient of sixteenths for these rows, which may repeat.
  static Tensor gradient_for(const Tensor& table, const Tensor& rows) {
    const Tensor values = torch::randint(-16, 17, {rows.size(0), table.size(1)}) / 16.0;
    return torch::sparse_coo_tensor(rows.unsqueeze(0), values.to(table.dtype()), table.sizes())
        .to(device());
  }

  static void follow_reference(const std::string& name, const OptimizerConfig& config,
                               torch::Dtype dtype) {
    const std::vector tables = {torch::randn({900, 37}).to(device(), dtype).requires_grad_(),
                                torch::randn({5, 40}).to(device(), dtype).t().requires_grad_(),
                                torch::randn({300, 33}).to(device(), dtype).requires_grad_()};
    constexpr double kMaxNorm = 80;
    AMPOptimizer optimizer(get_optimizer(name, tables, 0.01, config), torch::kFloat16,
                           {.max_norm = kMaxNorm});
    auto expected = c10::fmap(
        tables, [&](const Tensor& w) { return ReferenceTable{name, config, in_fp64(w)}; });
    for (const std::int64_t lookups : {700, 3, 0, 50}) {  // only the first step is clipped
      std::vector<Tensor> grads;
      std::vector<Tensor> masks(tables.size());
      for (std::size_t i = 0; i < tables.size(); ++i) {
        const Tensor rows = torch::randint(tables[i].size(0), {lookups}, torch::kInt64);
        Tensor& grad = tables[i].mutable_grad() = gradient_for(tables[i], rows);
        if (i == 2) grad = grad.to_dense();
        if (i < 2) masks[i] = torch::bincount(rows, {}, tables[i].size(0)).gt(0).unsqueeze(1);
        grads.push_back(grad.cpu().to(torch::kFloat64).to_dense());
      }
      const auto norm = torch::nn::utils::parameters_to_vector(
                            c10::fmap(grads, [](const Tensor& g) { return g.contiguous(); }))
                            .norm()
                            .item<double>();
      ASSERT_NEAR(optimizer.step().grad_norm(), norm, 1e-6 * norm);
      const StateDict saved = optimizer.state_dict();
      for (std::size_t i = 0; i < tables.size(); ++i) {
        expected[i].step(grads[i] * std::min(1.0, kMaxNorm / (norm + 1e-6)), masks[i], 0.01);
        const Tensor exact = c10::isReducedFloatingType(dtype)
                                 ? saved.tensors.at(c10::str("master.", i))
                                 : tables[i];
        ASSERT_TRUE(identical(tables[i], exact.to(dtype)));
        ASSERT_TRUE(close(exact, expected[i].w, 4e-7, 1e-6)) << lookups << " lookups, table " << i;
      }
    }
  }
};
AMPENGINE_TEST_ON_ALL_KERNELS(Sparse);

TEST_P(Sparse, EachRuleMatchesFp64OnSparseAndDenseGradients) {
  const StepMayWait may_wait;
  for (const auto& [name, config] : sparse_rules()) {
    for (const auto dtype : {torch::kFloat32, torch::kFloat64, torch::kBFloat16}) {
      SCOPED_TRACE(c10::str(name, " ", dtype));
      follow_reference(name, config, dtype);
    }
  }
}

TEST_P(Sparse, AnOverflowInOneRowSkipsTheStepAndALossScaleChangesNothing) {
  const StepMayWait may_wait;
  for (const auto& [name, config] : sparse_rules()) {
    const auto train = [&](std::optional<torch::Dtype> dtype, const std::vector<double>& slopes) {
      const Tensor table = torch::ones({6, 3}).to(device()).requires_grad_();
      AMPOptimizer optimizer(get_optimizer(name, {table}, 0.1, config), dtype);
      for (const double slope : slopes) {
        optimizer.zero_grad();
        const Tensor rows = torch::embedding(table, torch::tensor({4, 1, 4}).to(device()), -1,
                                             false, /*sparse=*/true);
        optimizer.backward(rows.sum() + rows[1][2] * slope);
        EXPECT_EQ(optimizer.step().skipped(), !std::isfinite(slope));
      }
      return table;
    };
    EXPECT_TRUE(identical(train(torch::kFloat16, {2, kInf, 3}), train(std::nullopt, {2, 3})))
        << name;
  }
}

TEST_P(Sparse, ARunResumesBitForBitAndItsAverageMovesInAllRows) {
  const StepMayWait may_wait;
  for (const auto& [name, config] : sparse_rules()) {
    SCOPED_TRACE(name);
    expect_exact_resume(name.c_str(), config);
    const auto run = [&](bool resumes) {
      torch::nn::Embedding table(torch::nn::EmbeddingOptions(9, 4).sparse(true));
      table->to(device());
      auto [model, optimizer, criterion] =
          initialize(table, get_optimizer(name, table->parameters(), 0.1, config),
                     torch::nn::MSELoss(), torch::kBFloat16);
      optimizer.track_average(0.5);
      Tensor average = in_fp64(table->weight);
      if (resumes) load_checkpoint(file_, model, optimizer);
      for (int step = resumes ? 2 : 0; step < 4; ++step) {
        if (step == 2 && !resumes) save_checkpoint(file_, 2, model, optimizer);
        optimizer.zero_grad(/*set_to_none=*/step % 2 == 0);
        optimizer.backward(model(torch::tensor({step, 7, step}).to(device())).sin().sum());
        optimizer.step();
        average = (average + in_fp64(table->weight)) / 2;
      }
      if (!resumes) {
        const AverageScope scope(optimizer);
        EXPECT_TRUE(close(table->weight, average, 1e-6, 1e-6));
      }
      return optimizer.state_dict();
    };
    const StateDict whole = run(false);
    EXPECT_TRUE(identical(run(true), whole));
  }
}

TEST_P(Sparse, AnOpenWindowKeepsARowWhoseGradientIsZero) {
  const StepMayWait may_wait;
  const auto run = [&](bool resumes) {
    torch::nn::Embedding table(torch::nn::EmbeddingOptions(9, 4).sparse(true));
    table->to(device());
    auto [model, optimizer, criterion] =
        initialize(table, get_optimizer("sparse_adam", table->parameters(), 0.1),
                   torch::nn::MSELoss(), torch::kBFloat16, {.accumulation_steps = 2});
    if (resumes) load_checkpoint(file_, model, optimizer);
    for (int batch = resumes ? 3 : 0; batch < 4; ++batch) {
      if (batch == 3 && !resumes) save_checkpoint(file_, 3, model, optimizer);
      optimizer.zero_grad();
      const Tensor rows = model(torch::tensor({batch % 2}).to(device()));
      optimizer.backward(rows.sum() * (batch == 2 ? 0 : 1));
      optimizer.step();
    }
    return table->weight;
  };
  const Tensor whole = run(false);
  EXPECT_TRUE(identical(run(true), whole));
}

TEST_P(Sparse, ARuleWithoutASparseFormRefusesAndChangesNothing) {
  const std::vector weights = {parameter({1}, {1}), parameter({1, 2})};
  weights[1].mutable_grad() = tensor({0, 1}).to_sparse();
  for (const char* name : {"adam", "lamb", "lion"}) {
    EXPECT_TRUE(throws([&] { get_optimizer(name, weights, 1)->step(); },
                       "parameter 1's gradient is sparse; use the optimizer \"sparse_adam\""));
  }
  EXPECT_TRUE(throws([&] { get_optimizer("sparse_adam", weights, 1, {.weight_decay = 1})->step(); },
                     "weight_decay of 0"));
  EXPECT_TRUE(close(torch::cat(weights), {1, 1, 2}, 0));
}

}  // namespace
}  // namespace ampengine::test
