#include "ops/layer_case.h"

namespace ampengine::test {
namespace {

class Swiglu : public LayerCase {
 protected:
  static Tensors ours(const Tensors& in) { return {swiglu(in[0], in[1])}; }
  static Tensors formula(const Tensors& in) { return {in[0] * in[0].sigmoid() * in[1]}; }
};
AMPENGINE_TEST_ON_CPU_SETS(Swiglu, "cuda");

TEST_P(Swiglu, MatchesFp64RoundedOnceWithAnyStrides) {
  for (const auto dtype : kKernelTypes) {
    for (const auto& [rows, width] : {std::pair{0, 3}, {1, 1}, {3, 17}, {40, 264}, {8192, 5}}) {
      const torch::Tensor both = random({rows, std::int64_t{2} * width}, dtype) * 2;
      const Tensors halves = both.tensor_split(2, 1);
      for (const Tensors& in :
           {halves, Tensors{halves[0].contiguous(), halves[1].contiguous()},
            Tensors{halves[0].t(), random({rows}, dtype).expand({width, rows})}})
        expect_like_fp64(ours, formula, in, {1e-5, 4e-6});
    }
    expect_like_fp64(ours, formula, {random({}, dtype), random({}, dtype)}, {1e-6});
  }
}

TEST_P(Swiglu, IsTheSameOnAnyThreadCount) {
  expect_same_on_any_thread_count(ours, {random({8192, 9}), random({8192, 9})});
}

TEST_P(Swiglu, HasASecondDerivativeAndAnFp64Form) {
  const Tensors in = {random({3, 5}), random({3, 5})};
  expect_like_fp64(gradient_of(ours), gradient_of(formula), in, {2e-5});
  expect_like_fp64(ours, formula, c10::fmap(in, in_fp64), {1e-14});
}

TEST_P(Swiglu, IsFiniteFarOutAndPassesOverflowOn) {
  const torch::Tensor gate = parameter({-1e10, -100, 0, 100, 1e10, kInf, -kInf, kNaN});
  const torch::Tensor y = swiglu(gate, torch::ones_like(gate));
  y.sum().backward();
  EXPECT_TRUE(close(y.slice(0, 0, 5), tensor({0, 0, 0, 100, 1e10}), 1e-6, 1e-30));
  EXPECT_TRUE(close(gate.grad().slice(0, 0, 5), tensor({0, 0, 0.5, 1, 1}), 1e-6, 1e-30));
  EXPECT_FALSE(y.slice(0, 5).isfinite().any().item<bool>());
  EXPECT_FALSE(gate.grad().slice(0, 5).isfinite().any().item<bool>());
}

TEST_P(Swiglu, RefusesBadArguments) {
  const torch::Tensor x = random({2, 8});
  EXPECT_TRUE(throws([&] { swiglu(x, x[0]); }, "gate is [2, 8] and up [8]"));
  EXPECT_TRUE(throws([&] { swiglu(x, x.to(torch::kFloat16)); }, "gate is Float and up Half"));
  EXPECT_TRUE(throws([&] { swiglu(x, x.to(torch::kMeta)); }, "up is on meta"));
}

}  // namespace
}  // namespace ampengine::test
