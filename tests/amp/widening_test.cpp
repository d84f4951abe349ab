// The CPU's 16-bit products. ctest runs these in the processor's own mode and in both forced ones.
#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>

#include <thread>

#include "hooks/widening_scope.h"
#include "runtime/gemm.h"
#include "support/fixtures.h"

namespace ampengine::test {
namespace {

using Tensors = std::vector<torch::Tensor>;
using Function = std::function<torch::Tensor(const Tensors&)>;

class Widening : public OnKernels {
 protected:
  /// The result and every gradient must be fp64's on the same 16-bit inputs, rounded once. `slack`
  /// allows, as a share of the type's epsilon and the largest value, for rounded intermediates.
  static void expect_rounded_once(const Function& function,
                                  const std::vector<std::vector<std::int64_t>>& shapes,
                                  double slack = 0) {
    for (const auto dtype : {torch::kBFloat16, torch::kFloat16}) {
      Tensors narrow;
      Tensors wide;
      for (const auto& shape : shapes) {
        narrow.push_back(torch::randn(shape).to(dtype).requires_grad_());
        wide.push_back(narrow.back().detach().to(torch::kFloat64).requires_grad_());
      }
      torch::Tensor result;
      {
        const Autocast scope(torch::kCPU, dtype);
        result = function(narrow);
      }
      const torch::Tensor exact = function(wide);
      ASSERT_EQ(result.scalar_type(), dtype);
      const torch::Tensor upstream = torch::randn(exact.sizes()).to(dtype);
      Tensors got = torch::autograd::grad({result}, narrow, {upstream});
      Tensors want = torch::autograd::grad({exact}, wide, {upstream.to(torch::kFloat64)});
      got.push_back(result);
      want.push_back(exact);
      for (std::size_t i = 0; i < got.size(); ++i) {
        const auto peak = want[i].abs().max().item<double>();
        EXPECT_TRUE(
            close(got[i], want[i], epsilon(dtype) / 2, peak * (2e-6 + slack * epsilon(dtype))))
            << c10::str(dtype, " tensor ", i);
      }
    }
  }
};
AMPENGINE_TEST_ON(Widening, "cpu");

TEST_P(Widening, ProductsRoundOnce) {
  expect_rounded_once([](const Tensors& t) { return torch::mm(t[0], t[1]); },
                      {{37, 300}, {300, 45}});
  expect_rounded_once([](const Tensors& t) { return torch::mm(t[0].t(), t[1].t()); },
                      {{70, 9}, {33, 70}});
  expect_rounded_once([](const Tensors& t) { return torch::bmm(t[0], t[1]); },
                      {{3, 17, 40}, {3, 40, 9}});
  expect_rounded_once([](const Tensors& t) { return torch::linear(t[0], t[1], t[2]); },
                      {{3, 11, 50}, {21, 50}, {21}});
  expect_rounded_once([](const Tensors& t) { return torch::addmm(t[0], t[1], t[2], 0.5, 2); },
                      {{5, 7}, {5, 64}, {64, 7}});
  expect_rounded_once([](const Tensors& t) { return t[0].clone().addmm_(t[1], t[2]); },
                      {{5, 7}, {5, 64}, {64, 7}});
  expect_rounded_once([](const Tensors& t) { return torch::baddbmm(t[0], t[1], t[2]); },
                      {{2, 5, 7}, {2, 5, 64}, {2, 64, 7}});
  expect_rounded_once([](const Tensors& t) { return torch::mv(t[0], t[1]); }, {{19, 200}, {200}});
  expect_rounded_once([](const Tensors& t) { return torch::matmul(t[0], t[1]); },
                      {{1, 6, 30}, {4, 30, 5}}, 1);
}

TEST_P(Widening, ConvolutionsRoundOnce) {
  expect_rounded_once([](const Tensors& t) { return torch::conv2d(t[0], t[1], t[2], 2, 1, 1, 2); },
                      {{2, 6, 9, 9}, {4, 3, 3, 3}, {4}});
  expect_rounded_once([](const Tensors& t) { return torch::conv1d(t[0], t[1]); },
                      {{2, 5, 30}, {3, 5, 4}});
  expect_rounded_once([](const Tensors& t) { return torch::conv_transpose2d(t[0], t[1], t[2]); },
                      {{2, 3, 5, 5}, {3, 4, 3, 3}, {4}});
}

TEST_P(Widening, AttentionMatchesFp64) {
  const std::vector<std::vector<std::int64_t>> shapes(3, {2, 3, 37, 16});
  expect_rounded_once(
      [](const Tensors& t) {
        return torch::scaled_dot_product_attention(t[0], t[1], t[2], {}, 0, true);
      },
      shapes, 0.5);
  const torch::Tensor mask = torch::rand({37, 37}) < 0.8;
  expect_rounded_once(
      [&](const Tensors& t) { return torch::scaled_dot_product_attention(t[0], t[1], t[2], mask); },
      shapes, 0.5);
}

TEST_P(Widening, LstmTrainsUnderAutocast) {
  torch::nn::LSTM lstm(torch::nn::LSTMOptions(8, 16).num_layers(2));
  const torch::Tensor x = torch::randn({5, 3, 8});
  const auto loss = [&] { return std::get<0>(lstm(x)).to(torch::kFloat32).square().sum(); };
  const Tensors want = torch::autograd::grad({loss()}, lstm->parameters());
  for (const auto dtype : {torch::kBFloat16, torch::kFloat16}) {
    torch::Tensor mixed;
    {
      const Autocast scope(torch::kCPU, dtype);
      mixed = loss();
    }
    const Tensors got = torch::autograd::grad({mixed}, lstm->parameters());
    for (std::size_t i = 0; i < got.size(); ++i) {
      EXPECT_TRUE(
          close(got[i], want[i], 0, 4 * epsilon(dtype) * want[i].abs().max().item<double>()));
    }
  }
}

TEST_P(Widening, OutFormsAndErrorsAreLibTorchs) {
  const torch::Tensor a = torch::randn({4, 50}).to(torch::kBFloat16);
  const Autocast scope(torch::kCPU, torch::kBFloat16);
  torch::Tensor out = torch::empty({0}, torch::kBFloat16);
  EXPECT_TRUE(identical(torch::mm_out(out, a, a.t()), torch::mm(a, a.t())));
  EXPECT_TRUE(throws<c10::Error>([&] { torch::mm(a, a); }, "cannot be multiplied"));
  EXPECT_THROW(torch::mm_out(out, a, a.t().to(torch::kFloat64)), c10::Error);
}

TEST_P(Widening, Fp32TakesOurKernelOnlyWhenAsked) {
  torch::nn::Linear net(600, 40);
  const torch::Tensor x = torch::randn({50, 600});
  const auto run = [&](const auto& model) {
    const torch::Tensor y = model(x);
    return Tensors{y, torch::autograd::grad({y.square().sum()}, {net->weight})[0]};
  };
  const auto wrapped = [&](bool fast) {
    return run(
        std::get<0>(initialize(net, get_optimizer("adam", net->parameters(), 1),
                               torch::nn::MSELoss(), std::nullopt, {.fast_cpu_matmul = fast})));
  };
  const Tensors stock = run([&](const torch::Tensor& input) { return net(input); });
  EXPECT_TRUE(identical(wrapped(false), stock));
  const Tensors fast = wrapped(true);
  EXPECT_TRUE(close(fast[0], stock[0], 0, 1e-5));
  EXPECT_TRUE(close(fast[1], stock[1], 0, 1e-4));
  EXPECT_EQ(
      torch::equal(fast[0], stock[0]),
      !is_own(detail::choose_kernel(torch::kCPU, torch::kFloat32, torch::kFloat32, {50, 40, 600})));
}

TEST_P(Widening, AZeroFactorHidesNan) {
  const torch::Tensor ones = torch::ones({2, 2});
  const Autocast scope(torch::kCPU, torch::kBFloat16);
  EXPECT_TRUE(close(torch::addmm(ones * kNaN, ones, ones, /*beta=*/0), {2, 2, 2, 2}));
  EXPECT_TRUE(close(torch::addmm(ones, ones * kNaN, ones, 1, /*alpha=*/0), {1, 1, 1, 1}));
  EXPECT_TRUE(close(torch::mm(torch::ones({2, 0}), torch::ones({0, 2})), {0, 0, 0, 0}));
}

/// Notes whether its backward counts as part of a scope.
struct Probe : torch::autograd::Function<Probe> {
  static inline std::map<std::int64_t, bool> widened;
  static torch::Tensor forward(torch::autograd::AutogradContext* context, const torch::Tensor& x,
                               std::int64_t name) {
    context->saved_data["name"] = name;
    return x.clone();
  }
  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& grads) {
    widened[context->saved_data["name"].toInt()] = detail::in_widening_scope(false);
    return {grads[0], {}};
  }
};

TEST_P(Widening, BackwardFollowsWhereANodeWasRecorded) {
  torch::Tensor y = Probe::apply(torch::ones(1).requires_grad_(), 0);
  {
    const Autocast scope(torch::kCPU, torch::kBFloat16);
    y = Probe::apply(y, 1);
    {
      const Autocast off(torch::kCPU, std::nullopt);
      y = Probe::apply(y, 2);
    }
    y = Probe::apply(y, 3);
    std::thread([&] { y = Probe::apply(y, 4); }).join();
  }
  y = Probe::apply(y, 5);
  const std::map<std::int64_t, bool> expected = {{0, false}, {1, true},  {2, false},
                                                 {3, true},  {4, false}, {5, false}};
  const auto check = [&] {
    Probe::widened.clear();
    y.backward({}, /*retain_graph=*/true);
    EXPECT_EQ(Probe::widened, expected);
  };
  check();
  std::thread(check).join();
  const Autocast scope(torch::kCPU, torch::kFloat16);
  check();
}

/// The types that LibTorch's own convolution kernels are given while `action` runs.
std::set<torch::Dtype> convolution_types(const std::function<void()>& action) {
  static std::set<torch::Dtype> types;
  types.clear();
  const auto note = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    const std::string_view name = call.name();
    if (name == "aten::_slow_conv2d_forward" || name == "aten::_slow_conv2d_backward") {
      types.insert(call.inputs()[0].toTensor().scalar_type());
    }
    return nullptr;
  };
  const auto handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(note).needsInputs(true));
  const bool had_onednn = at::globalContext().userEnabledMkldnn();
  at::globalContext().setUserEnabledMkldnn(false);  // so that one kernel serves every type
  action();
  at::globalContext().setUserEnabledMkldnn(had_onednn);
  at::removeCallback(handle);
  return types;
}

TEST_P(Widening, OnlyWhatAScopeRecordedIsWidened) {
  const torch::Tensor x = torch::randn({1, 2, 5, 5}).to(torch::kBFloat16).requires_grad_();
  const torch::Tensor w = torch::randn({2, 2, 3, 3}).to(torch::kBFloat16).requires_grad_();
  const auto twice_differentiated = [&](bool in_scope) {
    return convolution_types([&] {
      std::optional<Autocast> scope;
      if (in_scope) scope.emplace(torch::kCPU, torch::kBFloat16);
      const torch::Tensor y = torch::conv2d(x, w);
      scope.reset();
      torch::autograd::grad({y.square().sum()}, {x}, {}, true, /*create_graph=*/true)[0]
          .sum()
          .backward();
    });
  };
  if (!detail::cpu_needs_widening(torch::kBFloat16)) GTEST_SKIP() << "forward is not widened here";
  EXPECT_EQ(twice_differentiated(true), std::set{torch::kFloat32});
  EXPECT_EQ(twice_differentiated(false), std::set{torch::kBFloat16});
}

}  // namespace
}  // namespace ampengine::test
