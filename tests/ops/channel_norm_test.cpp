#include "ops/layer_case.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

class ChannelNorm : public LayerCase {
 protected:
  static Tensor or_none(const Tensors& in, std::size_t i) {
    return i < in.size() ? in[i] : Tensor();
  }
  static Tensors batch_norm(const Tensors& in) {
    return {at::batch_norm(in[0], or_none(in, 1), or_none(in, 2), {}, {}, true, 0, 1e-5, false)};
  }
  static Tensors group_norm(const Tensors& in) {
    const std::int64_t groups = in[0].size(1) % 3 == 0 ? 3 : 1;
    return {at::group_norm(in[0], groups, or_none(in, 1), or_none(in, 2))};
  }

  /// Calls `check` with an input, a weight and a bias, for each shape, type and order in memory.
  static void over_inputs(const std::function<void(const Tensors&)>& check) {
    const std::vector<std::vector<std::int64_t>> shapes = {
        {7, 20},         {130, 33},      {5, 6, 17},     {3, 21, 9, 9},
        {2, 3, 90, 101}, {70, 39, 2, 2}, {2, 6, 3, 4, 5}};
    for (const auto& shape : shapes) {
      for (const auto dtype : {torch::kFloat16, torch::kBFloat16}) {
        const Tensor x = random(shape, dtype) * 2 + 3;
        for (const Tensor& input : {x, x.movedim(1, -1).contiguous().movedim(-1, 1)})
          check({input, random({shape[1]}), random({shape[1]})});
      }
    }
  }
  /// The errors of fp32's arithmetic. A weight's gradient is a sum over its channel.
  static std::vector<double> errors(const Tensors& in) {
    return {4e-6, 4e-6, 2e-6 * std::sqrt(in[0].numel() / in[0].size(1)) + 4e-6};
  }
};
AMPENGINE_TEST_ON_CPU_SETS(ChannelNorm);

TEST_P(ChannelNorm, BothMatchFp64AndKeepLibTorchsStrides) {
  over_inputs([](const Tensors& in) {
    for (const Layer& norm : {Layer(batch_norm), Layer(group_norm)}) {
      const Layer ours = under_autocast(in[0].scalar_type(), norm);
      const Layer formula = [&](Tensors wide) {
        wide[0] = wide[0].contiguous();
        return norm(wide);
      };
      expect_like_fp64(ours, formula, in, errors(in));
      EXPECT_EQ(ours(in)[0].strides(),
                norm(c10::fmap(in, [](const Tensor& x) { return x.to(at::kFloat); }))[0].strides());
    }
  });
}

TEST_P(ChannelNorm, RunningStatisticsFollowFp64AndThenNormalise) {
  over_inputs([](const Tensors& in) {
    const Tensors running = {random({in[0].size(1)}), random({in[0].size(1)}).abs() + 1};
    const Tensors exact = c10::fmap(running, in_fp64);
    const auto with = [](const Tensors& statistics, bool training) -> Layer {
      return [=](const Tensors& x) {
        return Tensors{at::batch_norm(x[0].contiguous(x[0].suggest_memory_format()), x[1], x[2],
                                      statistics[0], statistics[1], training, 0.3, 1e-5, false)};
      };
    };
    under_autocast(in[0].scalar_type(), with(running, true))(in);
    with(exact, true)(c10::fmap(in, in_fp64));
    for (const std::size_t i : {0, 1}) EXPECT_TRUE(close(running[i], exact[i], 1e-6, 1e-6));
    expect_like_fp64(under_autocast(in[0].scalar_type(), with(running, false)),
                     with(c10::fmap(running, in_fp64), false), in, errors(in));
  });
}

TEST_P(ChannelNorm, AMeanFarFromZeroOrFromTheFirstValueCostsNoDigits) {
  const Tensor far = (random({4, 3, 2000}) + 1000).to(torch::kFloat16);
  const Tensor outlier = random({4, 3, 20'000}, torch::kFloat16);
  outlier[0].select(1, 0).fill_(300);
  for (const Layer& norm : {Layer(batch_norm), Layer(group_norm)}) {
    // The mean itself is kept in fp32, whose steps near 1000 are 6e-5.
    expect_like_fp64(under_autocast(torch::kFloat16, norm), norm, {far}, {4e-5});
    expect_like_fp64(under_autocast(torch::kFloat16, norm), norm, {outlier}, {4e-6});
  }
}

TEST_P(ChannelNorm, FollowsLibTorchAtItsEdges) {
  const Autocast scope(device(), torch::kFloat16);
  const Tensor ones = torch::ones({3});
  const Tensor overflowed = torch::full({2, 3, 5}, -kInf, torch::kFloat16).requires_grad_();
  at::batch_norm(overflowed, {}, {}, ones, ones, false, 0, 1e-5, false).relu().sum().backward();
  EXPECT_TRUE(identical(overflowed.grad(), torch::zeros_like(overflowed)));

  const Tensor constant = torch::ones({2, 3}, torch::kFloat16);
  EXPECT_TRUE(identical(at::batch_norm(constant, ones, ones, {}, {}, true, 0, 0, false), constant));

  const Tensor stream = random({2, 5, 3}, torch::kFloat16).requires_grad_() * 1;
  stream.add_(at::group_norm(stream.transpose(1, 2), 3).transpose(1, 2));
  EXPECT_NO_THROW(stream.sum().backward());
}

TEST_P(ChannelNorm, IsTheSameOnAnyThreadCountAndCanBeDifferentiatedTwice) {
  for (const Layer& norm : {Layer(batch_norm), Layer(group_norm)}) {
    const Layer ours = under_autocast(torch::kFloat16, norm);
    for (const auto format : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}) {
      expect_same_on_any_thread_count(
          ours, {random({9, 21, 23, 19}, torch::kFloat16).contiguous(format), random({21})});
    }
    const Tensors in = {random({4, 6, 5}, torch::kFloat16), random({6}), random({6})};
    const Tensors got = outcome(gradient_of(ours), in);
    const Tensors want = outcome(gradient_of(norm), c10::fmap(in, in_fp64));
    for (std::size_t i = 0; i < got.size(); ++i)
      EXPECT_TRUE(close(got[i], want[i], 0, 0.005 * want[i].abs().max().item<double>())) << i;
  }
}

}  // namespace
}  // namespace ampengine::test
