// The fused layers together, as in a Llama block, under autocast, loss scaling and a checkpoint.
#include "ops/layer_case.h"

namespace ampengine::test {
namespace {

class LlamaBlock : public LayerCase {
 protected:
  /// Four query heads share two key heads. The loss is the block's last step.
  static torch::Tensor loss(const Tensors& weights, const torch::Tensor& x,
                            const torch::Tensor& angles, const torch::Tensor& documents) {
    const Tensors qkv = torch::linear(ampengine::rms_norm(x, weights[0]), weights[1])
                            .unflatten(2, {8, 8})
                            .transpose(1, 2)
                            .split_with_sizes({4, 2, 2}, 1);
    const auto turned = [&](const torch::Tensor& heads) {
      return rotary(heads, angles.cos(), angles.sin());
    };
    const torch::Tensor mixed =
        causal_attention(turned(qkv[0]), turned(qkv[1]), qkv[2], 0, documents);
    const auto [sum, normed] = add_rms_norm(x, mixed.transpose(1, 2).flatten(2), weights[0]);
    const Tensors halves = linear_gelu(normed, weights[2]).chunk(2, 2);
    const auto features =
        std::get<1>(add_layer_norm(sum, swiglu(halves[0], halves[1]), weights[0]));
    return linear_cross_entropy(features, weights[3], documents);
  }
};
AMPENGINE_TEST_ON_DEVICES(LlamaBlock);

TEST_P(LlamaBlock, HasFp64sGradientsAndTheSameThroughACheckpoint) {
  const Tensors weights = {random({32}) * 0.1 + 1, random({64, 32}) * 0.2, random({64, 32}) * 0.2,
                           random({11, 32}) * 0.2};
  for (const torch::Tensor& weight : weights) weight.requires_grad_();
  const torch::Tensor x = random({2, 40, 32});
  const torch::Tensor angles = random({40, 4});
  const torch::Tensor documents = torch::arange(80, device()).floor_divide(9).view({2, 40});
  const Tensors wide =
      c10::fmap(weights, [](const torch::Tensor& w) { return in_fp64(w).requires_grad_(); });
  const Tensors exact =
      torch::autograd::grad({loss(wide, in_fp64(x), angles.cpu(), documents.cpu())}, wide);

  for (const auto dtype : kKernelTypes) {
    const auto run = [&](bool recompute) {
      AMPOptimizer optimizer(get_optimizer("adam", weights, 0.1), dtype,
                             {.scaler = {.init_scale = 1024}});
      optimizer.zero_grad();
      std::optional<Autocast> scope(std::in_place, device(), dtype);
      const torch::Tensor value = recompute ? checkpoint(loss, false, weights, x, angles, documents)
                                            : loss(weights, x, angles, documents);
      scope.reset();
      optimizer.backward(value);
      optimizer.unscale_();
      return gradients(weights);
    };
    const Tensors plain = run(false);
    const Tensors recomputed = run(true);
    for (std::size_t i = 0; i < exact.size(); ++i) {
      // Some ten roundings lie between a weight and the loss. A GPU's attention adds in any order.
      const double error = (dtype == torch::kFloat32 ? 32 : 4) * epsilon(dtype) *
                           exact[i].abs().max().item<double>();
      EXPECT_TRUE(close(plain[i], exact[i], 0, error)) << dtype << ' ' << i;
      EXPECT_TRUE(close(recomputed[i], plain[i], 0, device().is_cpu() ? 0 : error))
          << dtype << ' ' << i;
    }
  }
}

}  // namespace
}  // namespace ampengine::test
