#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/frontend/tracer.h>

#include "ops/layer_case.h"
#include "runtime/quantized_data.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

class Quantized : public LayerCase {
 protected:
  /// What docs/low-precision.md says that the bytes mean.
  static Tensor by_the_docs(const QuantizedWeight& weight) {
    const Tensor data = weight.data().cpu();
    const auto bytes = data.accessor<std::uint8_t, 3>();
    std::vector<double> values;
    for (std::int64_t row = 0; row < weight.rows(); ++row) {
      for (std::int64_t column = 0; column < weight.columns(); ++column) {
        const auto group = bytes[row][column / 32];
        const double scale = at::BFloat16(static_cast<std::uint16_t>(group[0] + 256 * group[1]),
                                          at::BFloat16::from_bits());
        const int both = group[2 + column % 16];
        const int c = (column % 32 < 16 ? both % 16 : both / 16) - 8;
        values.push_back(scale * (weight.bits() == 8
                                      ? static_cast<std::int8_t>(group[2 + column % 32])
                                      : c * (c * c + 160)));
      }
    }
    return torch::tensor(values, torch::kFloat64).view({weight.rows(), -1});
  }

  /// `layer` takes the inputs and either kind of weight.
  static void expect_like_dequantized(const QuantizedWeight& weight, const Tensors& in,
                                      const auto& layer) {
    for (const auto dtype : kKernelTypes) {
      const Layer ours =
          under_autocast(dtype, [&](const Tensors& x) { return Tensors{layer(x, weight)}; });
      const Layer plain = under_autocast(
          dtype, [&](const Tensors& x) { return Tensors{layer(x, weight.dequantize())}; });
      const Tensors want = outcome(plain, in);
      const Tensors got = outcome(ours, in);
      for (std::size_t i = 0; i < want.size(); ++i) {
        const double error =
            std::max(epsilon(dtype), 2e-6) * want[i].abs().max().template item<double>();
        EXPECT_TRUE(close(got[i], want[i], 0, error)) << c10::str(i, ", ", dtype, in[0].sizes());
      }
    }
  }
  static Tensor either_linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
    return torch::linear(x, weight, bias);
  }
  static Tensor either_linear(const Tensor& x, const QuantizedWeight& weight, const Tensor& bias) {
    return linear(x, weight, bias);
  }
};
AMPENGINE_TEST_ON_CPU_SETS(Quantized, "cuda");

TEST_P(Quantized, IsStoredAsDocumentedAndIsNearTheWeight) {
  for (const std::int64_t columns : {1, 31, 32, 77, 3000}) {
    const Tensor weight = random({100, columns}) * torch::pow(10, random({100, 1}) * 4);
    weight[3].zero_();
    for (const int bits : {8, 4}) {
      const QuantizedWeight quantized = quantize(weight.t().contiguous().t(), bits);
      EXPECT_EQ(quantized.nbytes(), 100 * ((columns + 31) / 32) * (2 + 4 * bits));
      const Tensor values = by_the_docs(quantized);
      EXPECT_TRUE(close(quantized.dequantize(), values, 0));
      EXPECT_TRUE(close(detail::dequantized_by_aten(quantized.data(), columns, torch::kFloat32),
                        values, 0));
      // Half of the widest step, or at 4 bits what a scale that is too small cuts off.
      const Tensor errors =
          (values - in_fp64(weight)) / (in_fp64(weight).abs().amax(1, true) + 1e-300);
      EXPECT_LT(errors.abs().max().item<double>(), bits == 8 ? 1.0 / 250 : 0.27);
    }
  }
  // With one scale for all, the best 16 levels for normal values would leave 9.7%.
  const Tensor normal = random({64, 1024});
  EXPECT_LT(((quantize(normal, 4).dequantize() - normal).norm() / normal.norm()).item<double>(),
            0.08);
}

TEST_P(Quantized, LayersGiveWhatTheDequantizedWeightGives) {
  for (const auto& [tokens, ins, outs] :
       {std::array<std::int64_t, 3>{1, 2100, 70}, {3, 45, 1100}, {40, 7, 5}, {210, 600, 333}}) {
    for (const int bits : {8, 4}) {
      const QuantizedWeight weight = quantize(random({outs, ins}) / std::sqrt(ins), bits);
      const Tensor x = random({1, tokens, ins});
      const Tensor bias = random({outs});
      expect_like_dequantized(weight, {x, bias}, [](const Tensors& in, const auto& w) {
        return either_linear(in[0], w, in[1]);
      });
      expect_like_dequantized(weight, {x, random({3, ins}) / 8, random({outs, 3}) / 8},
                              [](const Tensors& in, const auto& w) {
                                return lora_linear(in[0], w, {}, in[1], in[2], 2);
                              });
      const Tensor ids = torch::randint(outs, {1, tokens}, torch::kInt64).to(device());
      expect_like_dequantized(weight, {x, bias}, [&](const Tensors& in, const auto& w) {
        return linear_cross_entropy(in[0], w, ids, {.bias = in[1]});
      });
      EXPECT_TRUE(identical(embedding(weight, ids), torch::embedding(weight.dequantize(), ids)));
    }
  }
}

TEST_P(Quantized, TakesFp64NoTokensAndSecondDerivatives) {
  const QuantizedWeight weight = quantize(random({9, 40}), 4);
  const Layer ours = [&](const Tensors& in) { return Tensors{linear(in[0], weight)}; };
  const Layer formula = [&](const Tensors& in) {
    return Tensors{torch::linear(in[0], weight.dequantize().to(in[0].options()))};
  };
  expect_like_fp64(ours, formula, {random({5, 40}, torch::kFloat64)}, {1e-12});
  expect_like_fp64(gradient_of(ours), gradient_of(formula), {random({5, 40}) / 8}, {0.01});
  EXPECT_EQ(linear(random({0, 40}), weight).sizes(), at::IntArrayRef({0, 9}));
}

TEST_P(Quantized, ATraceGivesTheSameForOtherInputs) {
  const QuantizedWeight weight = quantize(random({9, 40}), 4);
  const auto layers = [&](const Tensor& ids) { return linear(embedding(weight, ids), weight); };
  const auto traced = torch::jit::tracer::trace(
      {torch::tensor({1, 2}).to(device())},
      [&](torch::jit::Stack in) { return torch::jit::Stack{layers(in[0].toTensor())}; },
      [](const Tensor& /*tensor*/) { return std::string(); });
  const Tensor ids = torch::tensor({8, 3}).to(device());
  torch::jit::Stack stack = {ids};
  torch::jit::GraphFunction("traced", traced.first->graph, nullptr).run(stack);
  EXPECT_TRUE(close(stack[0].toTensor(), layers(ids), 1e-5, 1e-5));
}

TEST_P(Quantized, FollowsItsModuleThroughAFileAndRefusesACast) {
  const auto holder = [](const QuantizedWeight& weight) {
    auto module = std::make_shared<torch::nn::Module>();
    module->register_parameter("weight", weight.data(), /*requires_grad=*/false);
    return module;
  };
  const QuantizedWeight saved = quantize(random({9, 40}), 4);
  const QuantizedWeight loaded = quantize(random({9, 40}), 4).to(torch::kCPU);
  std::stringstream file;
  save_weights(file, holder(saved));
  load_weights(file, holder(loaded));
  EXPECT_TRUE(close(loaded.dequantize(), saved.dequantize(), 0));
  holder(loaded)->to(torch::kBFloat16);
  EXPECT_TRUE(throws([&] { linear(torch::ones({40}), loaded); }, "must stay Byte"));
}

TEST_P(Quantized, IsMadeWhileAFileIsRead) {
  const Tensor weight = torch::randn({9, 40});
  std::stringstream file;
  save_weights(file, {{"weight", weight}});
  const auto loaded = load_converted_weights(
      file,
      [](const std::string& /*name*/, const Tensor& values) { return quantize(values, 8).data(); });
  EXPECT_TRUE(identical(QuantizedWeight(loaded.at("weight"), 40).dequantize(),
                        quantize(weight, 8).dequantize()));
}

TEST_P(Quantized, RefusesWhatItCannotHold) {
  const Tensor weight = random({9, 40});
  EXPECT_TRUE(throws([&] { quantize(weight, 3); }, "bits is 3; it must be 8 or 4"));
  EXPECT_TRUE(throws([&] { quantize(weight.clone().requires_grad_(), 8); }, "needs a gradient"));
  EXPECT_TRUE(throws([&] { quantize(weight[0], 8); }, "must be a dense matrix"));
  const QuantizedWeight quantized = quantize(weight, 8);
  EXPECT_TRUE(throws([&] { linear(random({2, 41}), quantized); }, "weight [9, 40]"));
  EXPECT_TRUE(
      throws([&] { static_cast<void>(QuantizedWeight(quantized.data(), 70)); }, "with 70 columns"));
  for (const double bad : {kInf, static_cast<double>(NAN)}) {
    weight[8][39] = bad;
    EXPECT_TRUE(throws([&] { quantize(weight, 4); }, "must be finite"));
  }
}

}  // namespace
}  // namespace ampengine::test
