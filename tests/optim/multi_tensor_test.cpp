#include "optim/blend.h"
#include "support/fixtures.h"

namespace ampengine::test {
namespace {

class MultiTensor : public OnKernels {
 protected:
  /// Around the block and chunk boundaries, transposed, and with gaps.
  static std::vector<torch::Tensor> awkward_tensors() {
    std::vector<torch::Tensor> tensors = {torch::randn({5, 9}, device()).t(),
                                          torch::randn({40}, device()).slice(0, 1, 40, 3)};
    for (const std::int64_t size : {0, 1, 255, 257, 8192, 8193, 70001})
      tensors.push_back(torch::randn({size}, device()));
    return tensors;
  }

  static void expect_blend(const auto& apply) {
    const std::vector<torch::Tensor> sums = awkward_tensors();
    const auto before = copies(sums);
    const auto terms = c10::fmap(sums, [](const auto& sum) {
      return torch::randn(sum.sizes(), device()).to(torch::kBFloat16);
    });
    const auto visits =
        c10::fmap(sums, [](const auto& sum) { return sum.new_zeros(sum.sizes(), torch::kInt64); });
    apply(sums, terms, visits);
    for (std::size_t i = 0; i < sums.size(); ++i) {
      EXPECT_TRUE(identical(sums[i], before[i] + 2 * terms[i].to(torch::kFloat32))) << i;
      EXPECT_TRUE(identical(visits[i], torch::ones_like(visits[i]))) << i;
    }
  }
};
AMPENGINE_TEST_ON(MultiTensor, "cpu", "grid", "aten", "cuda");

TEST_P(MultiTensor, AUsersFunctionMeetsEachElementOnce) {
  const auto from_here = [](const auto&... lists) {
    multi_tensor_apply<float, const c10::BFloat16, std::int64_t>(Blend{2}, lists...);
  };
#if AMPENGINE_TEST_CUDA
  // The stand-in cannot run a kernel that nvcc has compiled.
  if (!device().is_cuda() || !on_stand_in()) expect_blend(blend_from_cuda_file);
#endif
  if (device().is_cuda()) {
    EXPECT_TRUE(throws([&] { expect_blend(from_here); }, "from a .cu file"));
    return;
  }
  expect_blend(from_here);
  // Each thread of the CUDA kernel's block, in turn.
  expect_blend([](const auto& sums, const auto& terms, const auto& visits) {
    const auto block = [](const detail::ApplyTable& table, std::int64_t chunk) {
      for (int thread = 255; thread >= 0; --thread) {
        detail::apply_to_chunk<float, const c10::BFloat16, std::int64_t>(
            Blend{2}, table, chunk, thread, 256, std::make_index_sequence<3>());
      }
    };
    detail::apply_to_lists({{&sums, torch::kFloat32, true},
                            {&terms, torch::kBFloat16, false},
                            {&visits, torch::kInt64, true}},
                           {.on_cpu = block, .on_cuda = nullptr});
  });
}

TEST_P(MultiTensor, ScaleAndNorm) {
  std::vector<torch::Tensor> tensors = awkward_tensors();
  tensors.push_back(tensor({1e-20, 3}, torch::kBFloat16));
  const auto before = copies(tensors);
  const torch::Tensor all = torch::cat(
      c10::fmap(tensors, [](const auto& each) { return each.flatten().to(torch::kFloat64); }));
  tensors.push_back(tensors[4]);
  EXPECT_NEAR(multi_tensor_l2norm(tensors), all.norm().item<double>(), 1e-10);
  multi_tensor_scale(tensors, -0x1p40);
  for (std::size_t i = 0; i < before.size(); ++i)
    EXPECT_TRUE(identical(tensors[i], before[i] * -0x1p40)) << i;
  EXPECT_EQ(multi_tensor_l2norm({}), 0);
}

TEST_P(MultiTensor, ListsThatDoNotFitAreRefused) {
  const torch::Tensor values = torch::ones({4});
  const auto apply = [](const std::vector<torch::Tensor>& to,
                        const std::vector<torch::Tensor>& from) {
    multi_tensor_apply<float, const float>([](float& a, float b) { a += b; }, to, from);
  };
  EXPECT_TRUE(throws([&] { apply({values}, {}); }, "list 1 has 0 tensors"));
  EXPECT_TRUE(throws([&] { apply({values}, {torch::ones({5})}); }, "it must be Float [4]"));
  EXPECT_TRUE(throws([&] { apply({values}, {values.to(torch::kFloat64)}); }, "is Double"));
  EXPECT_TRUE(throws([&] { apply({values, values}, {values, values}); }, "share memory"));
  EXPECT_TRUE(throws([&] { multi_tensor_scale({values, values.slice(0, 2)}, 2); }, "share memory"));
  EXPECT_TRUE(close(values, {1, 1, 1, 1}));
}

}  // namespace
}  // namespace ampengine::test
