// `matmul_dtype = torch::kInt8`, in scopes and wrappers.
#include "ops/layer_case.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

constexpr AutocastOptions kInInt8 = {.matmul_dtype = torch::kInt8};

class MatmulDtype : public LayerCase {
 protected:
  static Layer in_int8(const Layer& layer, torch::Dtype dtype = torch::kBFloat16) {
    return [=](const Tensors& in) {
      const Autocast scope(device(), dtype, kInInt8);
      return layer(in);
    };
  }
  static Tensors plain(const Tensors& in) { return {torch::linear(in[0], in[1])}; }
  static Tensors operands() { return {random({2, 100, 250}), random({230, 250}) / 16}; }
  static double distance(const Tensor& got, const Tensor& want) {
    return ((in_fp64(got) - want).norm() / want.norm()).item<double>();
  }
};
AMPENGINE_TEST_ON(MatmulDtype, "avx512_bf16", "avx512_vnni", "avx_vnni");

TEST_P(MatmulDtype, AllThreeProductsOfEachLayerAreInInt8AndNearFp64) {
  const Tensor bias = random({230});
  const Tensor low = random({4, 250}) / 16;
  const Tensor high = random({230, 4}) / 2;
  const Tensor targets = torch::randint(230, {2, 100}, torch::kInt64);
  const std::vector<Layer> layers = {
      plain,
      [&](const Tensors& in) {
        return Tensors{
            torch::nn::functional::linear(in[0].flatten(0, 1), in[1], bias.to(in[1].dtype()))};
      },
      [&](const Tensors& in) { return Tensors{torch::nn::functional::linear(in[0], in[1])}; },
      [&](const Tensors& in) { return Tensors{linear_gelu(in[0], in[1], {})}; },
      [&](const Tensors& in) {
        return Tensors{
            lora_linear(in[0], in[1], {}, low.to(in[1].dtype()), high.to(in[1].dtype()), 1)};
      },
      [&](const Tensors& in) {
        return Tensors{
            linear_cross_entropy(in[0], in[1], targets, {.reduction = Reduction::kNone})};
      }};
  for (std::size_t n = 0; n < layers.size(); ++n) {
    const Tensors in = operands();
    const Tensors want = outcome(layers[n], c10::fmap(in, in_fp64));
    for (const auto dtype : {torch::kBFloat16, torch::kFloat16}) {
      const Tensors got = outcome(in_int8(layers[n], dtype), in);
      const Tensors in_16_bits = outcome(under_autocast(dtype, layers[n]), in);
      for (std::size_t i = 0; i < got.size(); ++i) {
        EXPECT_LT(distance(got[i], want[i]), 0.016) << n << ", " << i;
        EXPECT_GT(distance(got[i], want[i]), 2 * distance(in_16_bits[i], want[i]))
            << n << ", " << i;
      }
    }
  }
}

TEST_P(MatmulDtype, SmallLayersInnerScopesAndProductsOverTokensStayIn16Bits) {
  const auto expect_16_bits = [](const Layer& layer, const Tensors& in) {
    EXPECT_TRUE(identical(outcome(in_int8(layer), in),
                          outcome(under_autocast(torch::kBFloat16, layer), in)));
  };
  expect_16_bits(plain, {random({300, 40}), random({300, 40})});
  expect_16_bits(under_autocast(torch::kBFloat16, plain), operands());
  expect_16_bits([](const Tensors& in) { return Tensors{in[0].mm(in[1] * 2)}; },
                 {random({200, 200}), random({200, 200})});

  {
    const Autocast with_default_options(device(), torch::kBFloat16, {});
    EXPECT_EQ(plain(operands())[0].scalar_type(), torch::kBFloat16);
  }

  const Layer after_an_inner_scope = [](const Tensors& in) {
    {
      const Autocast inner(device(), std::nullopt);
    }
    return plain(in);
  };
  const Tensors in = operands();
  EXPECT_TRUE(identical(in_int8(after_an_inner_scope)(in), in_int8(plain)(in)));
}

TEST_P(MatmulDtype, ARecomputedBlockRepeatsBitForBit) {
  const auto block = [](const Tensor& x, const Tensor& weight) {
    return torch::linear(x, weight).sin();
  };
  const Tensors in = operands();
  const auto gradients = [&](bool recomputes) {
    const Tensors leaves =
        c10::fmap(in, [](const Tensor& x) { return x.detach().requires_grad_(); });
    in_int8([&](const Tensors& x) {
      return Tensors{recomputes ? checkpoint(block, false, x[0], x[1]) : block(x[0], x[1])};
    })(leaves)[0]
        .sum()
        .backward();
    return Tensors{leaves[0].grad(), leaves[1].grad()};
  };
  EXPECT_TRUE(identical(gradients(true), gradients(false)));
}

TEST_P(MatmulDtype, BothWrappersUseItAndAnOverflowSkipsTheStep) {
  const Tensor x = random({200, 250});
  const auto check = [&](const auto& model, AMPOptimizer optimizer, const torch::nn::Linear& net) {
    EXPECT_TRUE(close(model(x), in_int8(plain)({x, net->weight})[0], 0));
    for (const double slope : {1.0, kInf}) {
      const Tensor slopes = torch::ones({200, 230});
      slopes[199][3] = slope;
      optimizer.zero_grad();
      optimizer.backward((model(x) * slopes).mean());
      EXPECT_EQ(optimizer.step().skipped(), slope != 1);
    }
  };
  const torch::nn::Linear net(torch::nn::LinearOptions(250, 230).bias(false));
  const auto adam = [&] { return get_optimizer("adam", net->parameters(), 1e-3); };
  {
    const auto [model, optimizer, criterion] = initialize(
        net, adam(), torch::nn::MSELoss(), torch::kBFloat16, {.matmul_dtype = torch::kInt8});
    check(model, optimizer, net);
  }
  const auto [model, optimizer] =
      convert_to_naive_amp(net, adam(), {.dtype = torch::kBFloat16, .matmul_dtype = torch::kInt8});
  check(model, optimizer, net);
}

TEST_P(MatmulDtype, IsNamedAndIsRefusedWhereItHasNoMeaning) {
  EXPECT_NE(describe_kernels(device(), torch::kBFloat16, torch::kInt8).find("int8 arithmetic"),
            std::string::npos);
  const auto scope = [](c10::Device on, torch::Dtype dtype, torch::Dtype matmul_dtype) {
    return [=] { const Autocast unused(on, dtype, {.matmul_dtype = matmul_dtype}); };
  };
  EXPECT_TRUE(throws(scope(torch::kCPU, torch::kBFloat16, torch::kInt16), "matmul_dtype is Short"));
  EXPECT_TRUE(throws(scope(torch::kCPU, torch::kFloat32, torch::kInt8), "matmul_dtype needs"));
  EXPECT_TRUE(throws(scope(torch::kCUDA, torch::kBFloat16, torch::kInt8), "the device is cuda"));
  const torch::nn::Linear net(2, 2);
  const auto adam = get_optimizer("adam", net->parameters(), 1e-3);
  EXPECT_TRUE(throws(
      [&] {
        initialize(net, adam, torch::nn::MSELoss(), torch::kFloat32,
                   {.matmul_dtype = torch::kInt8});
      },
      "initialize: matmul_dtype"));
  EXPECT_TRUE(throws([&] { convert_to_naive_amp(net, adam, {.matmul_dtype = torch::kUInt8}); },
                     "matmul_dtype is Byte"));
  EXPECT_EQ(net->weight.scalar_type(), torch::kFloat32);
}

class WithoutInt8 : public MatmulDtype {};
AMPENGINE_TEST_ON(WithoutInt8, "avx2");

TEST_P(WithoutInt8, TheOptionLeavesInt16AndSaysSo) {
  const Tensors in = operands();
  EXPECT_TRUE(
      identical(outcome(in_int8(plain), in), outcome(under_autocast(torch::kBFloat16, plain), in)));
  EXPECT_NE(describe_kernels(device(), torch::kBFloat16, torch::kInt8)
                .find("int16 arithmetic), as int8 gains nothing"),
            std::string::npos);
}

}  // namespace
}  // namespace ampengine::test
