#include "ops/layer_case.h"
#include "runtime/devices.h"

namespace ampengine::test {
namespace {

/// The additive mask of queries that are the last of the keys. `documents` may be undefined.
torch::Tensor mask_of_last(std::int64_t queries, std::int64_t keys,
                           const torch::Tensor& documents) {
  torch::Tensor mask = torch::full({keys, keys}, -kInf).triu(1);
  if (documents.defined())
    mask = torch::where(documents.unsqueeze(2) == documents.unsqueeze(1), mask, -kInf).unsqueeze(1);
  return mask.slice(-2, keys - queries);
}

/// None; runs of about 25 tokens; and numbers that come back, as padding's does.
Tensors kinds_of_documents(std::int64_t keys) {
  return {torch::Tensor(), (torch::rand({2, keys}) < 0.04).cumsum(1),
          torch::randint(-1, 2, {keys, 2}).t() * 5'000'000'000};
}

class Attention : public OnKernels {
 protected:
  /// The dropout factors that follow `manual_seed(seed)`, read off with values of one-hot rows.
  static torch::Tensor factors_after(std::uint64_t seed, std::int64_t time, double p) {
    const torch::Tensor zeros = torch::zeros({2, 3, time, time});
    torch::manual_seed(seed);
    const torch::Tensor weights =
        causal_attention(zeros, zeros, torch::eye(time).expand_as(zeros), p);
    return weights.ne(0).to(torch::kFloat64) / (1 - p);
  }

  struct Reference {
    torch::Tensor mask;     ///< Added to the scores.
    torch::Tensor factors;  ///< Of dropout.
    double scale;
  };

  /// The result and the gradients must be fp64's, rounded once. A bf16 unit also needs the
  /// attention weights and the scores' gradients in bf16, so there each may add one rounding of its
  /// own.
  static void expect_like_fp64(const Tensors& qkv, const torch::Tensor& result,
                               const Reference& reference, bool create_graph = false) {
    const auto dtype = result.scalar_type();
    const torch::Tensor upstream = torch::randn(result.mT().sizes()).to(dtype).mT();
    Tensors got = torch::autograd::grad({result}, qkv, {upstream}, create_graph, create_graph);
    got.push_back(result);

    const auto wide = [](const torch::Tensor& x) { return x.detach().to(torch::kFloat64); };
    const torch::Tensor q = wide(qkv[0]).requires_grad_();
    const torch::Tensor k = wide(qkv[1]).requires_grad_();
    const torch::Tensor v = wide(qkv[2]).requires_grad_();
    const std::int64_t group = q.size(1) / k.size(1);
    const auto shared = [&](const torch::Tensor& x) { return x.repeat_interleave(group, 1); };
    const auto summed = [&](const torch::Tensor& x) { return x.unflatten(1, {-1, group}).sum(2); };
    const torch::Tensor products = q.matmul(shared(k).mT());
    const torch::Tensor weights =
        torch::_safe_softmax(products * reference.scale + reference.mask, -1) * reference.factors;
    const torch::Tensor exact = weights.matmul(shared(v));
    Tensors want = torch::autograd::grad({exact}, {q, k, v, products}, {wide(upstream)});
    const torch::Tensor grad_sizes = std::exchange(want.back(), exact).abs();
    const Tensors term_sizes = {
        grad_sizes.matmul(shared(k).abs()), summed(grad_sizes.mT().matmul(q.abs())),
        summed(weights.mT().matmul(wide(upstream).abs())), weights.matmul(shared(v).abs())};
    const double rounding = epsilon(dtype) / 2;
    const bool on_unit = dtype == torch::kBFloat16 && detail::cpu_instruction_set().bf16 != nullptr;
    for (std::size_t i = 0; i < got.size(); ++i) {
      const torch::Tensor bound = rounding * want[i].abs() + (i == 3 ? 5e-6 : 1e-5) +
                                  (on_unit ? rounding * (1 + rounding) : 0) * term_sizes[i];
      EXPECT_TRUE(close((got[i] - want[i]) / bound, torch::zeros_like(bound), 0, 1))
          << "result " << i;
    }
  }

  static torch::Tensor causal_mask(std::int64_t queries, std::int64_t keys) {
    return torch::full({queries, keys}, -kInf).triu(1);
  }

  static void check(torch::Dtype dtype, std::int64_t time, std::int64_t width, double p,
                    bool create_graph = false) {
    SCOPED_TRACE(c10::str(dtype, " time ", time, " width ", width, " p ", p));
    const torch::Tensor joined = torch::randn({2, time, 3, 3, width}).to(dtype).requires_grad_();
    const Tensors qkv = joined.permute({2, 0, 3, 1, 4}).unbind();
    const Reference reference{causal_mask(time, time), factors_after(time, time, p),
                              1 / std::sqrt(width)};
    torch::manual_seed(time);
    expect_like_fp64(qkv, causal_attention(qkv[0], qkv[1], qkv[2], p), reference, create_graph);
  }
};
AMPENGINE_TEST_ON_CPU_SETS(Attention);

TEST_P(Attention, MatchesFp64RoundedOnce) {
  for (const auto dtype : {torch::kFloat32, torch::kFloat16, torch::kBFloat16}) {
    for (const auto& [time, width] :
         {std::pair{1, 1}, {17, 5}, {48, 32}, {49, 64}, {100, 19}, {290, 16}, {64, 81}}) {
      check(dtype, time, width, 0.3);
      check(dtype, time, width, 0);
    }
  }
}

TEST_P(Attention, TakesGroupedHeadsACacheAndDocuments) {
  int turn = 0;
  for (const auto dtype : kKernelTypes) {
    for (const auto& [queries, keys] :
         {std::pair{1, 1}, {1, 70}, {33, 34}, {20, 131}, {150, 150}}) {
      for (const torch::Tensor& documents : kinds_of_documents(keys)) {
        const std::int64_t key_heads = std::array{1, 2, 3, 6}[turn++ % 4];
        SCOPED_TRACE(c10::str(dtype, " ", queries, " of ", keys, ", turn ", turn));
        const auto draw = [&](std::int64_t heads, std::int64_t time) {
          return torch::randn({2, heads, time + 3, 19}).to(dtype).slice(2, 3).requires_grad_();
        };
        const Tensors qkv = {draw(6, queries), draw(key_heads, keys), draw(key_heads, keys)};
        expect_like_fp64(
            qkv, causal_attention(qkv[0], qkv[1], qkv[2], 0, documents),
            {mask_of_last(queries, keys, documents), torch::ones({}), 1 / std::sqrt(19)},
            /*create_graph=*/dtype == torch::kFloat32 && queries == 33);
      }
    }
  }
}

TEST_P(Attention, GroupedHeadsAndDocumentsKeepEachHeadsDropout) {
  const Tensors qkv = {torch::randn({2, 3, 90, 8}).requires_grad_(),
                       torch::randn({2, 1, 90, 8}).requires_grad_(),
                       torch::randn({2, 1, 90, 8}).requires_grad_()};
  const torch::Tensor documents = kinds_of_documents(90)[1];
  const Reference reference{mask_of_last(90, 90, documents), factors_after(5, 90, 0.3),
                            1 / std::sqrt(8)};
  torch::manual_seed(5);
  expect_like_fp64(qkv, causal_attention(qkv[0], qkv[1], qkv[2], 0.3, documents), reference);
}

TEST_P(Attention, SkipsTheBlocksOfOtherDocuments) {
  const torch::Tensor x = torch::ones({1, 1, 128, 4});
  x.slice(2, 0, 64).fill_(kNaN);  // which a weight of 0 would not hide
  const torch::Tensor y =
      causal_attention(x, x, x, 0, torch::arange(128).floor_divide(64).unsqueeze(0));
  EXPECT_TRUE(close(y.slice(2, 64), x.slice(2, 64), 1e-6));
}

TEST_P(Attention, AKeysGradientSums8192QueriesOnOneThread) {
  const int threads_before = torch::get_num_threads();
  torch::set_num_threads(1);
  const torch::Tensor query = torch::zeros({1, 8192, 1, 4}, torch::kBFloat16);
  const torch::Tensor value = torch::ones({1, 1, 1, 4}, torch::kBFloat16).requires_grad_();
  causal_attention(query, value.detach(), value).sum().backward();
  EXPECT_TRUE(identical(value.grad(), torch::full_like(value, 8192)));
  torch::set_num_threads(threads_before);
}

TEST_P(Attention, ItsPlainFormForCreateGraphHasTheSameMask) {
  check(torch::kFloat32, 49, 8, 0.3, /*create_graph=*/true);
}

TEST_P(Attention, ServesLibTorchsWithMasksScalesAndOtherLengths) {
  for (const auto dtype : {torch::kFloat16, torch::kBFloat16}) {
    for (const auto& [queries, keys] : {std::pair{8, 1}, {33, 70}, {70, 33}, {64, 128}}) {
      const auto draw = [&](std::int64_t time) {
        return torch::randn({2, 3, time, 20}).to(dtype).requires_grad_();
      };
      const Tensors qkv = {draw(queries), draw(keys), draw(keys)};
      const auto check_with = [&](const std::optional<torch::Tensor>& mask, bool causal,
                                  const torch::Tensor& added) {
        SCOPED_TRACE(c10::str(dtype, " ", added.sizes(), " causal ", causal));
        std::optional<Autocast> scope(std::in_place, torch::kCPU, dtype);
        const torch::Tensor result =
            torch::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], mask, 0, causal, 0.3);
        scope.reset();
        EXPECT_NE(result.grad_fn()->name().find("ampengine"), std::string::npos);
        expect_like_fp64(qkv, result, {added, torch::ones({}), 0.3});
      };
      check_with(std::nullopt, false, torch::zeros({queries, keys}));
      check_with(std::nullopt, true, causal_mask(queries, keys));
      const torch::Tensor bias = torch::randn({3, keys, queries}).to(dtype).mT();
      check_with(bias, false, bias);
      // Padding that leaves the first sample no key, and a mask that leaves one query none.
      for (const torch::Tensor& seen :
           {torch::rand({2, 1, 1, keys}) < 0.7, torch::rand({queries, keys}) < 0.7}) {
        seen[0] = false;
        check_with(seen, false, torch::where(seen, 0.0, -kInf));
      }
    }
  }
}

TEST_P(Attention, ServesLibTorchsWithGroupedHeads) {
  const auto draw = [](std::int64_t heads, std::int64_t time) {
    return torch::randn({2, heads, time, 20}).to(torch::kBFloat16).requires_grad_();
  };
  const Tensors qkv = {draw(6, 33), draw(2, 70), draw(2, 70)};
  const torch::Tensor of_each_head = torch::randn({6, 33, 70}).to(torch::kBFloat16);
  for (const bool causal : {false, true}) {
    std::optional<Autocast> scope(std::in_place, torch::kCPU, torch::kBFloat16);
    const torch::Tensor result = torch::scaled_dot_product_attention(
        qkv[0], qkv[1], qkv[2], causal ? std::nullopt : std::optional(of_each_head), 0, causal, 0.3,
        /*enable_gqa=*/true);
    EXPECT_THROW(torch::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2]), c10::Error);
    scope.reset();
    EXPECT_NE(result.grad_fn()->name().find("ampengine"), std::string::npos);
    expect_like_fp64(qkv, result,
                     {causal ? causal_mask(33, 70) : of_each_head, torch::ones({}), 0.3});
  }
}

TEST_P(Attention, NeverReadsKeysThatNoQuerySees) {
  const torch::Tensor cache = torch::full({1, 1, 16, 4}, kNaN);
  const torch::Tensor query = cache.slice(2, 0, 9).fill_(1);
  const Autocast scope(torch::kCPU, torch::kBFloat16);
  EXPECT_TRUE(
      close(torch::scaled_dot_product_attention(query, cache, cache, {}, 0, true), query, 0));
}

TEST_P(Attention, IsTheSameOnAnyThreadCount) {
  const torch::Tensor x = torch::randn({1, 2, 200, 16}).to(torch::kBFloat16).requires_grad_();
  const auto run_on = [&](int threads) {
    torch::set_num_threads(threads);
    torch::manual_seed(2);
    const torch::Tensor y = causal_attention(x, x.slice(1, 1), x.slice(1, 1), 0.1);
    return Tensors{y, torch::autograd::grad({y}, {x}, {x})[0]};
  };
  const int threads_before = torch::get_num_threads();
  EXPECT_TRUE(identical(run_on(1), run_on(5)));
  torch::set_num_threads(threads_before);
}

TEST_P(Attention, EachHeadAndRowHasItsOwnMask) {
  const torch::Tensor kept = factors_after(1, 200, 0.5).slice(2, 100).slice(3, 0, 100) - 1;
  const double five_sigma = 5 / std::sqrt(kept.numel());
  EXPECT_NEAR(kept.mean().item<double>(), 0, five_sigma);
  for (const int dim : {1, 2, 3})
    EXPECT_NEAR((kept * kept.roll(1, dim)).mean().item<double>(), 0, five_sigma);
  EXPECT_NEAR((kept[0] * kept[1]).mean().item<double>(), 0, five_sigma * std::sqrt(2));
}

TEST_P(Attention, FollowsAutocastAndPassesOverflowOn) {
  const torch::Tensor x = torch::randn({1, 1, 5, 4});
  const Autocast scope(torch::kCPU, torch::kFloat16);
  EXPECT_EQ(causal_attention(x, x.to(torch::kFloat16), x, 0.1).scalar_type(), torch::kFloat16);
  EXPECT_FALSE(causal_attention(x * 1e6, x, x, 0.1).isfinite().all().item<bool>());
  EXPECT_TRUE(throws([&] { causal_attention(x, x, x[0]); }, "and [1, 5, 4]"));
  EXPECT_TRUE(throws([&] { causal_attention(x, x, x, 1); }, "dropout_p is 1"));
  EXPECT_TRUE(throws([&] { causal_attention(x, x.slice(2, 1), x.slice(2, 1)); }, "more positions"));
  const torch::Tensor two = x.expand({1, 2, 5, 4});
  EXPECT_TRUE(throws([&] { causal_attention(x, two, two); }, "fewer heads"));
  EXPECT_TRUE(throws([&] { causal_attention(x, x, x, 0, x[0][0]); }, "must be Long [1, 5]"));
}

TEST_P(Attention, CanBePassedByName) {
  const torch::Tensor x = torch::randn({1, 1, 5, 4});
  EXPECT_TRUE(identical(causal_attention(x, x, x),
                        checkpoint(causal_attention, false, x, x, x, 0.0, torch::Tensor())));
}

/// A GPU, and fp64 on the CPU, get LibTorch's kernels, with our masks and repeated heads.
class AttentionByLibTorch : public LayerCase {};
AMPENGINE_TEST_ON(AttentionByLibTorch, "aten", "cuda");

TEST_P(AttentionByLibTorch, TakesGroupedHeadsACacheAndDocuments) {
  for (const auto dtype : kKernelTypes) {
    for (const auto& [queries, keys] : {std::pair{0, 0}, {1, 40}, {7, 40}, {40, 40}}) {
      for (const torch::Tensor& documents : kinds_of_documents(keys)) {
        const torch::Tensor mask = mask_of_last(queries, keys, documents);
        const auto ours = [&](const Tensors& in) {
          return Tensors{causal_attention(
              in[0], in[1], in[2], 0, documents.defined() ? documents.to(device()) : documents)};
        };
        const auto formula = [&](const Tensors& in) {
          const torch::Tensor scores = in[0].matmul(in[1].repeat_interleave(2, 1).mT()) / 4 + mask;
          return Tensors{scores.softmax(-1).matmul(in[2].repeat_interleave(2, 1))};
        };
        // These kernels round the softmax's weights and their gradients, beside values up to 4.
        expect_like_fp64(ours, formula,
                         {random({2, 4, queries, 16}, dtype), random({2, 2, keys, 16}, dtype),
                          random({2, 2, keys, 16}, dtype)},
                         {(dtype == torch::kFloat32 ? 32 : 4) * epsilon(dtype)});
      }
    }
  }
}

}  // namespace
}  // namespace ampengine::test
