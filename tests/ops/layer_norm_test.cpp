#include "support/fixtures.h"

namespace ampengine::test {
namespace {

class LayerNormKernel : public OnKernels {
 protected:
  /// The result, and the gradients of those of the input, weight and bias that are defined.
  static std::vector<torch::Tensor> run(const std::vector<torch::Tensor>& tensors,
                                        const torch::Tensor& upstream, torch::Dtype dtype) {
    std::vector<torch::Tensor> leaves;
    const auto leaf = [&](const torch::Tensor& tensor, torch::Dtype type) {
      return tensor.defined() ? leaves.emplace_back(tensor.detach().to(type).requires_grad_())
                              : tensor;
    };
    const torch::Dtype weight_type = dtype == torch::kFloat64 ? dtype : torch::kFloat32;
    const torch::Tensor x = leaf(tensors[0], dtype);
    const torch::Tensor weight = leaf(tensors[1], weight_type);
    const torch::Tensor bias = leaf(tensors[2], weight_type);
    const Autocast scope(torch::kCPU, torch::kBFloat16);  // which leaves fp64 to LibTorch
    const torch::Tensor y = torch::layer_norm(x, x.sizes().slice(1), weight, bias);
    std::vector<torch::Tensor> results = torch::autograd::grad({y}, leaves, {upstream.to(dtype)});
    results.insert(results.begin(), y);
    return results;
  }
};
AMPENGINE_TEST_ON_CPU_SETS(LayerNormKernel);

TEST_P(LayerNormKernel, MatchesFp64RoundedOnce) {
  int form = 0;
  for (const auto dtype : {torch::kFloat32, torch::kFloat16, torch::kBFloat16}) {
    for (const auto& [rows, width] :
         {std::pair{1, 5}, {33, 8}, {300, 17}, {4099, 24}, {70, 1031}}) {
      const torch::Tensor x = (torch::randn({2, width, rows}) + 3).to(dtype).permute({2, 0, 1});
      const torch::Tensor upstream = torch::randn({2, width, rows}).to(dtype).permute({2, 0, 1});
      const auto maybe = [&, size = width](bool wanted) {
        return wanted ? torch::randn({2, size}) : torch::Tensor();
      };
      const std::vector tensors = {x, maybe(form % 4 < 2), maybe(form % 2 == 0)};
      ++form;
      const auto got = run(tensors, upstream, dtype);
      const auto want = run(tensors, upstream, torch::kFloat64);
      for (std::size_t i = 0; i < got.size(); ++i) {
        EXPECT_EQ(got[i].scalar_type(), i < 2 ? dtype : torch::kFloat32);
        EXPECT_TRUE(close(got[i], want[i], epsilon(got[i].scalar_type()) / 2,
                          4e-6 * (i < 2 ? 1 : std::sqrt(rows))))
            << c10::str(dtype, " ", rows, " x ", width, " result ", i);
      }
    }
  }
}

TEST_P(LayerNormKernel, KeepsItsDigitsBesideALargeMean) {
  const torch::Tensor x = torch::full({1, 4096}, 1000.1);
  EXPECT_TRUE(close(run({x, {}, {}}, x, torch::kFloat32)[0], torch::zeros_like(x), 0));
}

TEST_P(LayerNormKernel, IsTheSameOnAnyThreadCount) {
  const std::vector tensors = {torch::randn({3000, 50}), torch::randn({50}), torch::randn({50})};
  const int threads_before = torch::get_num_threads();
  torch::set_num_threads(1);
  const auto alone = run(tensors, tensors[0].cos(), torch::kFloat32);
  torch::set_num_threads(5);
  EXPECT_TRUE(identical(run(tensors, tensors[0].cos(), torch::kFloat32), alone));
  torch::set_num_threads(threads_before);
}

}  // namespace
}  // namespace ampengine::test
