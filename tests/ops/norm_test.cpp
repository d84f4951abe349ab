#include "ops/layer_case.h"

namespace ampengine::test {
namespace {

/// The inputs are the stream, the branch if it `adds`, the weight, and the bias if `centred`.
struct NormForm {
  [[nodiscard]] Layer ours() const {
    return [*this](const Tensors& in) -> Tensors {
      if (!adds)
        return {centred ? ampengine::layer_norm(in[0], in[1], in[2], kEps)
                        : ampengine::rms_norm(in[0], in[1], kEps)};
      const auto [sum, normed] = centred ? add_layer_norm(in[0], in[1], in[2], in[3], kEps)
                                         : add_rms_norm(in[0], in[1], in[2], kEps);
      return {sum, normed};
    };
  }

  /// What is normalised is the sum as the stream's type holds it.
  [[nodiscard]] Layer formula(torch::Dtype stream) const {
    return [*this, stream](const Tensors& in) -> Tensors {
      torch::Tensor x = adds ? in[0] + in[1] : in[0];
      x = x + (x.to(stream) - x).detach();
      const torch::Tensor& weight = in[adds ? 2 : 1];
      const torch::Tensor y = centred
                                  ? torch::layer_norm(x, weight.sizes(), weight, in.back(), kEps)
                                  : x * (x.square().mean(-1, true) + kEps).rsqrt() * weight;
      return adds ? Tensors{x, y} : Tensors{y};
    };
  }

  static constexpr double kEps = 0.01;
  bool centred;
  bool adds;
};
constexpr std::array<NormForm, 4> kNormForms = {
    {{false, false}, {false, true}, {true, false}, {true, true}}};

class Norms : public LayerCase {
 protected:
  /// The stream is transposed, and the branch starts at an odd address.
  static Tensors inputs(const NormForm& form, std::int64_t rows, std::int64_t width,
                        torch::Dtype stream, torch::Dtype dtype) {
    Tensors all = {(random({1, width, rows}, stream) + 1).mT()};
    if (form.adds)
      all.push_back(random({rows * width + 1}, dtype).slice(0, 1).view({1, rows, width}));
    all.push_back(random({width}));
    if (form.centred) all.push_back(random({width}));
    return all;
  }

  static void check(const NormForm& form, std::int64_t rows, std::int64_t width,
                    torch::Dtype stream, torch::Dtype dtype, bool create_graph = false) {
    SCOPED_TRACE(c10::str("centred ", form.centred, ", adds ", form.adds, ", stream ", stream));
    std::vector<double> errors(form.adds ? 4 : 2, 4e-6);
    errors.push_back(2e-6 * std::sqrt(rows));
    expect_like_fp64(stream == dtype ? form.ours() : under_autocast(dtype, form.ours()),
                     form.formula(stream), inputs(form, rows, width, stream, dtype), errors,
                     create_graph);
  }
};
AMPENGINE_TEST_ON_CPU_SETS(Norms, "cuda");

TEST_P(Norms, WhoeverLooksAtTheSumsGradientSeesTheNormsShare) {
  for (const NormForm& form : {kNormForms[1], kNormForms[3]}) {
    for (const std::string way : {"hook", "retain_grad", "grad", "inputs"}) {
      const auto gradients_with = [&](const Layer& layer) {
        torch::manual_seed(0);
        const Tensors in = inputs(form, 5, 24, torch::kFloat32, torch::kFloat32);
        for (const torch::Tensor& each : in) each.requires_grad_();
        const Tensors out = layer(in);
        const torch::Tensor loss = (out[0] * 0.05 + out[1].mul_(2).sin()).sum();
        if (way == "grad") return torch::autograd::grad({loss}, {out[0], in[0], in[2]});
        torch::Tensor seen;
        if (way == "hook") out[0].register_hook([&](const auto& g) { return 2 * (seen = g); });
        if (way == "retain_grad") out[0].retain_grad();
        way == "inputs" ? loss.backward({}, false, false, Tensors{out[0]}) : loss.backward();
        Tensors all = way == "inputs" ? Tensors() : gradients(in);
        all.push_back(way == "hook" ? seen : out[0].grad());
        return all;
      };
      const Tensors ours = gradients_with(form.ours());
      const Tensors expected = gradients_with(form.formula(torch::kFloat32));
      for (std::size_t i = 0; i < expected.size(); ++i)
        EXPECT_TRUE(close(ours.at(i), expected[i], 0, 1e-4)) << way << ", gradient " << i;
    }
  }
}

TEST_P(Norms, MatchFp64RoundedOnce) {
  for (const NormForm& form : kNormForms) {
    for (const auto dtype : kKernelTypes) {
      for (const auto& [rows, width] :
           {std::pair{0, 4}, {1, 5}, {33, 8}, {600, 17}, {70, 264}, {9, 2051}}) {
        check(form, rows, width, dtype, dtype);
        if (dtype != torch::kFloat32) check(form, rows, width, torch::kFloat32, dtype);
      }
    }
  }
}

TEST_P(Norms, Sum8192RowsOnOneThreadAsOnMany) {
  const int threads_before = torch::get_num_threads();
  torch::set_num_threads(1);
  for (const NormForm& form : kNormForms) {
    check(form, 8192, 24, torch::kBFloat16, torch::kBFloat16);
    expect_same_on_any_thread_count(form.ours(),
                                    inputs(form, 8192, 24, torch::kFloat32, torch::kFloat32));
  }
  // In bf16 this sum would stop at 256.
  const torch::Tensor bias = torch::zeros(8, device()).to(torch::kBFloat16).requires_grad_();
  ampengine::layer_norm(random({8192, 8}, torch::kBFloat16), {}, bias).sum().backward();
  EXPECT_TRUE(identical(bias.grad(), torch::full_like(bias, 8192)));
  torch::set_num_threads(threads_before);
}

TEST_P(Norms, HaveASecondDerivativeAndAnFp64Form) {
  for (const NormForm& form : kNormForms) {
    check(form, 3, 9, torch::kFloat32, torch::kFloat32, /*create_graph=*/true);
    const Tensors in = inputs(form, 3, 9, torch::kFloat32, torch::kFloat32);
    expect_like_fp64(gradient_of(form.ours()), gradient_of(form.formula(torch::kFloat32)), in,
                     {2e-4});
    expect_like_fp64(form.ours(), form.formula(torch::kFloat64), c10::fmap(in, in_fp64), {1e-13});
  }
}

TEST_P(Norms, EitherResultAloneHasItsGradient) {
  const NormForm form{.centred = true, .adds = true};
  const Tensors in = inputs(form, 5, 12, torch::kFloat32, torch::kBFloat16);
  const auto norm_alone = [](const Layer& layer) {
    return [=](const Tensors& x) { return Tensors{layer(x)[1]}; };
  };
  expect_like_fp64(norm_alone(under_autocast(torch::kBFloat16, form.ours())),
                   norm_alone(form.formula(torch::kFloat32)), in, {4e-6});

  for (const torch::Tensor& leaf : in) leaf.requires_grad_();
  under_autocast(torch::kBFloat16, form.ours())(in)[0].sum().backward();
  EXPECT_TRUE(
      identical(gradients({in[0], in[1]}), {torch::ones_like(in[0]), torch::ones_like(in[1])}));
  EXPECT_FALSE(in[2].grad().defined());
  EXPECT_FALSE(in[0].grad().is_alias_of(in[1].grad()));
}

TEST_P(Norms, FollowAutocastAndPassOverflowOn) {
  const torch::Tensor x = random({2, 8});
  x[1][3] = kInf;
  const Autocast scope(device(), torch::kFloat16);
  for (const NormForm& form : kNormForms) {
    const Tensors in =
        form.adds ? Tensors{x, x.to(torch::kFloat16), x[0], x[0]} : Tensors{x, x[0], x[0]};
    const Tensors results = form.ours()(in);
    EXPECT_EQ(results[0].scalar_type(), form.adds ? torch::kFloat32 : torch::kFloat16);
    EXPECT_EQ(results.back().scalar_type(), torch::kFloat16);
    EXPECT_TRUE(close(results.back().isfinite().all(1), {1, 0}));
  }
}

TEST_P(Norms, RefuseBadArguments) {
  const torch::Tensor x = random({2, 8});
  EXPECT_TRUE(throws([&] { ampengine::layer_norm(x, x); }, "weight [2, 8]; it must be [8]"));
  EXPECT_TRUE(
      throws([&] { ampengine::layer_norm(x, x[0], x[0].to(torch::kMeta)); }, "bias is on meta"));
  EXPECT_TRUE(throws([&] { ampengine::rms_norm(x.to(torch::kInt64), x[0]); }, "x has type Long"));
  EXPECT_TRUE(throws([&] { ampengine::rms_norm(x, x[0], -1); }, "eps is -1"));
  EXPECT_TRUE(throws([&] { add_rms_norm(x, x[0], x[0]); }, "residual is [2, 8] and branch [8]"));
  EXPECT_TRUE(throws([&] { add_layer_norm(x, {}, x[0]); }, "branch is an undefined"));
}

}  // namespace
}  // namespace ampengine::test
