#include <random>

#include "ops/layer_case.h"

namespace ampengine::test {
namespace {

using Sizes = std::vector<std::int64_t>;
using torch::Tensor;

struct ConvolutionCase {
  Sizes input;
  Sizes weight;
  Sizes stride = {1};
  Sizes padding = {0};
  Sizes dilation = {1};
  std::int64_t groups = 1;
  bool transposed = false;
  Sizes output_padding = {0};

  Tensors operator()(const Tensors& in) const {
    const Tensor bias = in.size() > 2 ? in[2] : Tensor();
    if (transposed) {
      const auto apply = input.size() == 3   ? at::conv_transpose1d
                         : input.size() == 4 ? at::conv_transpose2d
                                             : at::conv_transpose3d;
      return {apply(in[0], in[1], bias, stride, padding, output_padding, groups, dilation)};
    }
    if (input.size() == 3)
      return {at::conv1d(in[0], in[1], bias, stride, padding, dilation, groups)};
    if (input.size() == 4)
      return {at::conv2d(in[0], in[1], bias, stride, padding, dilation, groups)};
    return {at::conv3d(in[0], in[1], bias, stride, padding, dilation, groups)};
  }
  [[nodiscard]] std::int64_t outputs() const { return transposed ? weight[1] * groups : weight[0]; }
  [[nodiscard]] std::string name() const {
    using List = at::IntArrayRef;
    return c10::str(List(input), " by ", List(weight), ", stride ", List(stride), ", padding ",
                    List(padding), ", dilation ", List(dilation), ", groups ", groups,
                    ", transposed ", transposed, ", output padding ", List(output_padding));
  }
};

ConvolutionCase draw_convolution(std::mt19937& engine) {
  const auto between = [&](int low, int high) {
    return std::uniform_int_distribution<std::int64_t>(low, high)(engine);
  };
  ConvolutionCase drawn{{}, {}, {}, {}, {}, 1, between(0, 2) == 0, {}};
  std::int64_t inputs = between(1, 37);
  std::int64_t outputs = between(1, 70);
  if (const std::int64_t kind = between(0, 3); kind == 0) {  // depthwise
    drawn.groups = between(2, 37);
    inputs = outputs = 1;
  } else if (kind == 1) {
    drawn.groups = between(2, 3);
    inputs = between(16, 19);
    outputs = between(16, 35);
  }
  drawn.input = {between(1, 3), inputs * drawn.groups};
  drawn.weight = drawn.transposed ? Sizes{inputs * drawn.groups, outputs}
                                  : Sizes{outputs * drawn.groups, inputs};
  const std::int64_t dimensions = between(1, 3);
  for (std::int64_t i = 0; i < dimensions; ++i) {
    drawn.weight.push_back(between(1, dimensions == 3 ? 2 : 4));
    drawn.stride.push_back(between(1, dimensions == 3 ? 2 : 3));
    drawn.dilation.push_back(between(1, dimensions == 3 ? 2 : 3));
    drawn.padding.push_back(between(0, 2));
    drawn.output_padding.push_back(between(0, 2) % drawn.stride.back());
    const std::int64_t reach = (drawn.weight.back() - 1) * drawn.dilation.back() + 1;
    const std::int64_t least = drawn.transposed ? 2 * drawn.padding.back() + 1 : reach;
    drawn.input.push_back(least + between(0, dimensions == 1 ? 40 : 4));
  }
  return drawn;
}

class Convolution : public LayerCase {
 protected:
  /// Eighths, so that every sum is exact in fp32.
  static Tensor eighths(const Sizes& sizes, torch::Dtype dtype = torch::kFloat32) {
    return (torch::randint(-8, 9, sizes) / 8.0).to(dtype);
  }
  static Tensor channels_last(const Tensor& x) {
    return x.movedim(1, -1).contiguous().movedim(-1, 1);
  }
  static Tensors operands(const ConvolutionCase& call) {
    return {eighths(call.input), eighths(call.weight), eighths({call.outputs()})};
  }

  static void expect_exact(const ConvolutionCase& call, const Tensors& in, torch::Dtype dtype) {
    SCOPED_TRACE(call.name());
    const Tensors got = outcome(under_autocast(dtype, call), in);
    const Tensors want = outcome(call, c10::fmap(in, in_fp64));
    EXPECT_EQ(got[0].scalar_type(), dtype);
    for (std::size_t i = 0; i < got.size(); ++i) {
      // int16 rounds each operand to a scale, which costs a small share of the largest result.
      const double error = GetParam().ends_with("vnni") ? 0x1p-12 : 0;
      EXPECT_TRUE(close(got[i], want[i], epsilon(i < 2 ? dtype : got[i].scalar_type()) / 2,
                        error * (1 + want[i].abs().max().item<double>())))
          << "result " << i;
    }
    const torch::NoGradGuard no_grad;
    EXPECT_TRUE(identical(under_autocast(dtype, call)(in)[0], got[0]));
    const Tensor stock = call(c10::fmap(in, [](const Tensor& x) { return x.to(at::kFloat); }))[0];
    for (std::int64_t dim = 0; dim < stock.dim(); ++dim)
      EXPECT_TRUE(stock.size(dim) == 1 || got[0].stride(dim) == stock.stride(dim)) << dim;
  }
};
AMPENGINE_TEST_ON(Convolution, "avx512_bf16", "wide_bf16", "avx512_vnni", "avx512", "wide", "avx2");

TEST_P(Convolution, MatchesFp64OverStridesPaddingDilationGroupsAndLayouts) {
  std::mt19937 engine(28);  // NOLINT(bugprone-random-generator-seed,cert-msc*): to be repeatable
  for (int trial = 0; trial < 120; ++trial) {
    const ConvolutionCase call = draw_convolution(engine);
    const torch::Dtype dtype = trial % 3 == 0 ? torch::kFloat16 : torch::kBFloat16;
    Tensors in = operands(call);
    if (engine() % 2 == 0) in[0] = in[0].to(dtype);
    if (engine() % 3 == 0 && in[0].dim() < 5) in[0] = channels_last(in[0]);
    if (engine() % 5 == 0 && in[1].dim() == 4) in[1] = channels_last(in[1]);
    if (engine() % 5 == 0) in[1] = in[1].to(dtype);
    if (engine() % 5 == 0) in[0] = torch::stack({in[0], in[0]}, -1).select(-1, 1);
    if (engine() % 3 == 0) in.pop_back();
    expect_exact(call, in, dtype);
  }
}

TEST_P(Convolution, MatchesFp64AcrossBlocksAndOnAnyThreadCount) {
  for (const ConvolutionCase& call :
       {ConvolutionCase{{2, 67, 25, 23}, {70, 67, 3, 3}, {1}, {1}},
        ConvolutionCase{{9, 130, 5, 5}, {65, 130, 3, 3}, {2}, {1}},
        ConvolutionCase{{1, 130, 2, 2}, {150, 130, 3, 3}, {1}, {1}},
        ConvolutionCase{{3, 40, 17, 9}, {90, 40, 1, 1}},
        ConvolutionCase{{2, 3, 61, 50}, {20, 3, 7, 7}, {2}, {3}},
        ConvolutionCase{{2, 3, 48, 32}, {20, 3, 16, 16}, {16}},
        ConvolutionCase{{3, 70, 30, 21}, {70, 1, 3, 3}, {1}, {1}, {1}, 70},
        ConvolutionCase{{2, 20, 700}, {33, 20, 3}, {1}, {4}, {4}}}) {
    Tensors in = operands(call);
    expect_exact(call, in, torch::kBFloat16);
    in[0] = channels_last(in[0]).to(torch::kBFloat16);
    expect_exact(call, in, torch::kBFloat16);
    expect_same_on_any_thread_count(under_autocast(torch::kBFloat16, call),
                                    {random(call.input), random(call.weight), in[2]});
  }
}

TEST_P(Convolution, TakesNamedPaddingAndASingleImage) {
  for (const char* padding : {"same", "valid"}) {
    const Layer layer = [=](const Tensors& in) {
      return Tensors{at::conv2d(in[0], in[1], {}, 1, padding, 2)};
    };
    expect_like_fp64(under_autocast(torch::kFloat16, layer), layer,
                     {eighths({3, 9, 8}, torch::kFloat16), eighths({5, 3, 3, 2})}, {0.002});
  }
}

TEST_P(Convolution, TheGeneralOperatorHasOneTypeInAnyModeAndOnAnyPath) {
  const Autocast scope(device(), torch::kBFloat16);
  for (const bool infers : {false, true}) {
    const c10::InferenceMode mode(infers);
    for (const std::int64_t groups : {1, 2}) {
      const Tensor y = at::convolution(eighths({1, 4, 5}, torch::kFloat16),
                                       eighths({6, 4 / groups, 3}), {}, 1, 0, 1, false, 0, groups);
      EXPECT_EQ(y.scalar_type(), torch::kBFloat16);
    }
  }
}

TEST_P(Convolution, CanBeDifferentiatedTwice) {
  for (const bool transposed : {false, true}) {
    const ConvolutionCase call{{2, 4, 5, 6}, {4, 4, 3, 3}, {2}, {1}, {1}, 1, transposed};
    const Layer widened = [&](const Tensors& in) {
      return Tensors{under_autocast(torch::kFloat16, call)(in)[0].to(in[0].scalar_type())};
    };
    const Tensors in = {eighths(call.input) / 2, eighths(call.weight) / 4, eighths({4})};
    const Tensors got = outcome(gradient_of(widened), in);
    const Tensors want = outcome(gradient_of(call), c10::fmap(in, in_fp64));
    for (std::size_t i = 0; i < got.size(); ++i)
      EXPECT_TRUE(close(got[i], want[i], 0, 0.005 * want[i].abs().max().item<double>())) << i;
  }
}

TEST_P(Convolution, AnOverflowReachesTheResultsThatReadItAndNoOthers) {
  for (const std::int64_t groups : {1, 20}) {
    const ConvolutionCase call{{2, 20, 6, 7}, {20, 20 / groups, 3, 3}, {1}, {1}, {1}, groups};
    const Tensors in = {eighths(call.input), eighths(call.weight) + 2};
    in[0][1][3][0][6] = kInf;
    const Tensors got = outcome(under_autocast(torch::kBFloat16, call), in);
    const Tensors want = outcome(call, c10::fmap(in, in_fp64));
    for (std::size_t i = 0; i < got.size(); ++i)
      EXPECT_TRUE(identical(got[i].isfinite(), want[i].isfinite())) << i;
  }
}

TEST_P(Convolution, BadArgumentsGetLibTorchsMessages) {
  const auto refused = [](const ConvolutionCase& call, const char* part) {
    return throws<c10::Error>([&] { under_autocast(torch::kBFloat16, call)(operands(call)); },
                              part);
  };
  EXPECT_TRUE(refused({{1, 3, 5, 5}, {4, 2, 3, 3}}, "to have 2 channels"));
  EXPECT_TRUE(refused({{1, 3, 2, 5}, {4, 3, 3, 3}}, "Kernel size can't be greater"));
  EXPECT_TRUE(refused({{1, 3, 5, 5}, {4, 3, 3, 3}, {0}}, "stride"));
  EXPECT_TRUE(refused({{1, 3, 5, 5}, {4, 3, 3, 3}, {1}, {-1}}, "negative padding"));
}

}  // namespace
}  // namespace ampengine::test
