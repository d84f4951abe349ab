#include "ops/layer_case.h"

namespace ampengine::test {
namespace {

class Rotary : public LayerCase {
 protected:
  static Layer ours(const torch::Tensor& angles) {
    return [=](const Tensors& in) { return Tensors{rotary(in[0], angles.cos(), angles.sin())}; };
  }
  /// Each pair is a complex number, which is turned by its angle.
  static Layer formula(const torch::Tensor& angles) {
    return
        [turn = torch::complex(in_fp64(angles.cos()), in_fp64(angles.sin()))](const Tensors& in) {
          const Tensors halves = in[0].tensor_split(2, 3);
          const torch::Tensor turned = torch::complex(halves[0], halves[1]) * turn;
          return Tensors{torch::cat({torch::real(turned), torch::imag(turned)}, 3)};
        };
  }
};
AMPENGINE_TEST_ON_CPU_SETS(Rotary, "cuda");

TEST_P(Rotary, MatchesFp64RoundedOnceWithAnyStrides) {
  for (const auto dtype : kKernelTypes) {
    for (const auto& [time, width] :
         {std::pair{0, 4}, {1, 2}, {3, 16}, {70, 64}, {9, 70}, {1400, 6}}) {
      const torch::Tensor angles = random({width / 2, time}).t();
      for (const torch::Tensor& x :
           {random({2, 3, time, width}, dtype),
            random({2, time, 3, 3, width}, dtype).select(2, 1).transpose(1, 2),
            random({2, 1, width, time}, dtype).mT().expand({2, 3, time, width})})
        expect_like_fp64(ours(angles), formula(angles), {x}, {5e-7});
    }
  }
}

TEST_P(Rotary, KeepsItsInputsOrderAndIsTheSameOnAnyThreadCount) {
  const torch::Tensor x = random({1, 2048, 4, 10}).transpose(1, 2);
  EXPECT_EQ(expect_same_on_any_thread_count(ours(random({2048, 5})), {x})[0].strides(),
            x.strides());
}

TEST_P(Rotary, HasASecondDerivativeAnFp64FormAndGradientsForItsTables) {
  const torch::Tensor x = random({1, 2, 3, 4});
  const torch::Tensor angles = random({3, 2});
  expect_like_fp64(gradient_of(ours(angles)), gradient_of(formula(angles)), {x}, {4e-6});
  expect_like_fp64(ours(angles), formula(angles), {x.to(torch::kFloat64)}, {1e-14});
  const torch::Tensor cos = angles.cos().requires_grad_();
  rotary(x, cos, angles.sin()).sum().backward();
  EXPECT_TRUE(close(cos.grad(), x.view({2, 3, 2, 2}).sum(2).sum(0), 0, 1e-6));
}

TEST_P(Rotary, RefusesBadArguments) {
  const torch::Tensor x = random({1, 2, 3, 4});
  const torch::Tensor table = random({3, 2});
  EXPECT_TRUE(throws([&] { rotary(x.mT(), table, table); }, "with an even width"));
  EXPECT_TRUE(throws([&] { rotary(x, table, table.t()); }, "sin [2, 3]"));
  EXPECT_TRUE(throws([&] { rotary(x, table.to(torch::kFloat16), table); }, "cos has type Half"));
  EXPECT_TRUE(throws([&] { rotary(x, table.to(torch::kMeta), table); }, "cos is on meta"));
}

}  // namespace
}  // namespace ampengine::test
