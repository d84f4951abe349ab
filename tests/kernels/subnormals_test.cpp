// Our kernels take subnormal numbers for 0, which keeps them fast. Nobody else's arithmetic does.
#include <ATen/Parallel.h>

#include <atomic>
#include <cfenv>

#include "support/fixtures.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

/// Whether this thread and all of LibTorch's still compute with subnormal numbers.
bool all_threads_keep_subnormals() {
  std::atomic<bool> all = true;
  at::parallel_for(0, at::get_num_threads(), 1, [&](std::int64_t /*begin*/, std::int64_t /*end*/) {
    const volatile float tiny = 0x1p-126F;
    const volatile float halved = tiny / 2;
    if (halved * 2 != tiny) all = false;
  });
  return all;
}

bool has_subnormals(const Tensor& values) {
  const Tensor size = in_fp64(values).abs();
  return (size > 0).logical_and(size < 0x1p-126).any().item<bool>();
}

class Subnormals : public OnKernels {
 protected:
  static Tensor attend_and_multiply(const Tensor& x) {
    const Autocast scope(torch::kCPU, torch::kBFloat16);
    const Tensor y = causal_attention(x, x, x).reshape({-1, 128});
    return gelu_tanh(torch::linear(y, y));
  }
};
AMPENGINE_TEST_ON(Subnormals, "cpu");

TEST_P(Subnormals, DecayedMomentsReachZero) {
  for (const std::string name : {"adamw", "sgd", "lion"}) {
    const Tensor weight = torch::ones({70'001}).requires_grad_();
    weight.mutable_grad() = torch::full_like(weight, 1e-35);
    const auto optimizer = name == "sgd" ? get_optimizer(name, {weight}, 1e-3, {.momentum = 0.9})
                                         : get_optimizer(name, {weight}, 1e-3);
    for (int step = 0; step < 400; ++step) {
      optimizer->step();
      weight.grad().zero_();
    }
    const Tensor first = moment(*optimizer, 0, name == "sgd" ? "momentum_buffer" : "exp_avg");
    EXPECT_FALSE(first.any().item<bool>()) << name;
    EXPECT_TRUE(all_threads_keep_subnormals()) << name;
  }
}

TEST_P(Subnormals, AdamWithATinyEpsStillDividesByTheGradientsSize) {
  for (const double eps : {0.0, 1e-40, 1e-30}) {
    const Tensor weight = torch::zeros({70'001}).requires_grad_();
    weight.mutable_grad() = torch::full_like(weight, 1e-18);
    get_optimizer("adam", {weight}, 1, {.eps = eps})->step();
    EXPECT_TRUE(close(weight, torch::full_like(weight, -1), 1e-5)) << eps;
  }
}

TEST_P(Subnormals, LayersWriteNoneAndLeaveEachThreadItsMode) {
  const Tensor x = (torch::randn({2, 4, 128, 32}) * 1e-20).to(torch::kBFloat16);
  const Tensor y = attend_and_multiply(x);
  EXPECT_TRUE(all_threads_keep_subnormals());
  // Products of two such values are subnormal. LibTorch's own matmul, where it runs, keeps them.
  const Tensor rows = x.reshape({-1, 128}).to(torch::kFloat32);
  ASSERT_TRUE(has_subnormals(in_fp64(rows).mm(in_fp64(rows).t())));
  EXPECT_FALSE(has_subnormals(y));
}

TEST_P(Subnormals, TheCallersRoundingModeStaysAndChangesNoKernel) {
  const Tensor x = torch::randn({2, 4, 128, 32}).to(torch::kBFloat16);
  const Tensor usual = causal_attention(x, x, x);
  std::fesetround(FE_UPWARD);
  const Tensor got = causal_attention(x, x, x, 0);
  const volatile float small = 0x1p-30F;
  const volatile float sum = 1 + small;
  std::fesetround(FE_TONEAREST);
  EXPECT_GT(sum, 1);
  EXPECT_TRUE(close(got, usual, 0x1p-7));  // the scale is worked out in the caller's mode
}

}  // namespace
}  // namespace ampengine::test
