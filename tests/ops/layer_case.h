// Compares a fused layer with the same formula in LibTorch's fp64 operators.
#pragma once

#include "support/fixtures.h"

namespace ampengine::test {

using Tensors = std::vector<torch::Tensor>;
using Layer = std::function<Tensors(const Tensors&)>;

inline constexpr std::array kKernelTypes = {torch::kFloat32, torch::kFloat16, torch::kBFloat16};

class LayerCase : public OnKernels {
 protected:
  static torch::Tensor random(torch::IntArrayRef shape, torch::Dtype dtype = torch::kFloat32) {
    return torch::randn(shape).to(device(), dtype);
  }

  /// The layer's results, and then the inputs' gradients. The results' own gradients are not
  /// contiguous, depend on the shapes alone, and are exact in every type.
  static Tensors outcome(const Layer& layer, const Tensors& inputs, bool create_graph = false) {
    const Tensors leaves =
        c10::fmap(inputs, [](const torch::Tensor& x) { return x.detach().requires_grad_(); });
    Tensors results = layer(leaves);
    at::Generator generator = at::detail::createCPUGenerator(3);
    const Tensors upstream = c10::fmap(results, [&](const torch::Tensor& y) {
      const torch::Tensor values = torch::randint(-64, 65, {y.numel(), 2}, generator) / 64.0;
      return values.to(y.options()).select(1, 0).view(y.sizes());
    });
    for (const torch::Tensor& grad :
         torch::autograd::grad(results, leaves, upstream, create_graph, create_graph))
      results.push_back(grad);
    return results;
  }

  /// Each of the `outcome` must be fp64's, rounded once, give or take its entry of `errors`. The
  /// last entry serves for the rest.
  static void expect_like_fp64(const Layer& layer, const Layer& formula, const Tensors& inputs,
                               const std::vector<double>& errors, bool create_graph = false) {
    const Tensors got = outcome(layer, inputs, create_graph);
    const Tensors want = outcome(formula, c10::fmap(inputs, in_fp64));
    for (std::size_t i = 0; i < got.size(); ++i) {
      EXPECT_TRUE(close(got[i], want[i], epsilon(got[i].scalar_type()) / 2,
                        errors[std::min(i, errors.size() - 1)]))
          << c10::str("result ", i, ", ", got[i].scalar_type(), " ", inputs[0].sizes());
    }
  }

  /// The layer of the squares of its own gradients, which takes `create_graph`.
  static Layer gradient_of(const Layer& layer) {
    return [=](const Tensors& inputs) {
      const torch::Tensor loss = layer(inputs).back().sin().sum();
      return c10::fmap(torch::autograd::grad({loss}, inputs, {}, true, true),
                       [](const torch::Tensor& grad) { return grad.square(); });
    };
  }

  static Layer under_autocast(torch::Dtype dtype, const Layer& layer) {
    return [=](const Tensors& inputs) {
      const Autocast scope(device(), dtype);
      return layer(inputs);
    };
  }

  /// Returns the `outcome` on one thread.
  static Tensors expect_same_on_any_thread_count(const Layer& layer, const Tensors& inputs) {
    const int threads_before = torch::get_num_threads();
    torch::set_num_threads(1);
    Tensors alone = outcome(layer, inputs);
    torch::set_num_threads(5);
    EXPECT_TRUE(identical(outcome(layer, inputs), alone));
    torch::set_num_threads(threads_before);
    return alone;
  }
};

}  // namespace ampengine::test
