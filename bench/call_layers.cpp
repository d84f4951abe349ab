// The fused layers, forward and backward, in fp32, and the calls for quantized weights.
#include <ampengine/ampengine.h>

#include "call_cases.h"

namespace bench {
namespace {

using torch::Tensor;

struct LayerInputs {
  explicit LayerInputs(std::int64_t width)
      : x(leaf({4 * width, width})),
        y(leaf({4 * width, width})),
        weight(leaf({width, width})),
        scale(leaf({width})),
        a(leaf({8, width})),
        b(leaf({width, 8})),
        heads(leaf({4, 4, width / 2, width / 8})),
        angles(torch::randn({width / 2, width / 16})),
        ids(torch::randint(width, {4 * width})),
        frozen(weight.detach()),
        quantized(ampengine::quantize(frozen, 8)) {}

  static Tensor leaf(at::IntArrayRef sizes) { return torch::randn(sizes).requires_grad_(); }

  Tensor x, y, weight, scale, a, b, heads, angles, ids, frozen;
  ampengine::QuantizedWeight quantized;
};

using LayerCall = Tensor (*)(const LayerInputs&);

CallCase layer_case(const char* name, LayerCall ours, LayerCall plain) {
  const auto run = [](LayerCall layer, const LayerInputs& in) {
    const Tensor probe = layer(in);
    return [=, gradient = probe.requires_grad() ? torch::ones_like(probe) : Tensor()] {
      const Tensor result = layer(in);
      if (gradient.defined()) result.backward(gradient);
      for (const Tensor& leaf : {in.x, in.y, in.weight, in.heads}) leaf.mutable_grad().reset();
    };
  };
  return {name, [=](std::int64_t width) {
            const LayerInputs in(width);
            return CallPair{run(ours, in), run(plain, in)};
          }};
}

Tensor plain_rotary(const LayerInputs& in) {
  const std::vector<Tensor> halves = in.heads.chunk(2, -1);
  return torch::cat({halves[0] * in.angles - halves[1] * in.angles,
                     halves[1] * in.angles + halves[0] * in.angles},
                    -1);
}

/// One scale for each 32 values, as ours has.
Tensor plain_quantize(const LayerInputs& in) {
  const Tensor groups = in.frozen.view({-1, 32});
  return (groups / (groups.abs().amax(1, true) / 127)).round().to(torch::kInt8);
}

}  // namespace

std::vector<CallCase> layer_calls() {
  using In = const LayerInputs&;
  return {
      layer_case(
          "layer_norm", [](In in) { return ampengine::layer_norm(in.x, in.scale); },
          [](In in) { return torch::layer_norm(in.x, in.scale.sizes(), in.scale); }),
      layer_case(
          "rms_norm", [](In in) { return ampengine::rms_norm(in.x, in.scale); },
          [](In in) { return torch::rms_norm(in.x, in.scale.sizes(), in.scale); }),
      layer_case(
          "add_layer_norm",
          [](In in) { return std::get<1>(ampengine::add_layer_norm(in.x, in.y, in.scale)); },
          [](In in) { return torch::layer_norm(in.x + in.y, in.scale.sizes(), in.scale); }),
      layer_case(
          "add_rms_norm",
          [](In in) { return std::get<1>(ampengine::add_rms_norm(in.x, in.y, in.scale)); },
          [](In in) { return torch::rms_norm(in.x + in.y, in.scale.sizes(), in.scale); }),
      layer_case(
          "swiglu", [](In in) { return ampengine::swiglu(in.x, in.y); },
          [](In in) { return torch::silu(in.x) * in.y; }),
      layer_case(
          "rotary", [](In in) { return ampengine::rotary(in.heads, in.angles, in.angles); },
          plain_rotary),
      layer_case(
          "causal_attention",
          [](In in) { return ampengine::causal_attention(in.heads, in.heads, in.heads); },
          [](In in) {
            return torch::scaled_dot_product_attention(in.heads, in.heads, in.heads, {}, 0, true);
          }),
      layer_case(
          "gelu_tanh", [](In in) { return ampengine::gelu_tanh(in.x); },
          [](In in) { return torch::gelu(in.x, "tanh"); }),
      layer_case(
          "dropout", [](In in) { return ampengine::dropout(in.x, 0.1, true); },
          [](In in) { return torch::dropout(in.x, 0.1, true); }),
      layer_case(
          "linear_gelu", [](In in) { return ampengine::linear_gelu(in.x, in.weight); },
          [](In in) { return torch::gelu(torch::linear(in.x, in.weight), "tanh"); }),
      layer_case(
          "lora_linear",
          [](In in) { return ampengine::lora_linear(in.x, in.frozen, {}, in.a, in.b, 2); },
          [](In in) {
            return torch::linear(in.x, in.frozen) +
                   2 * torch::linear(torch::linear(in.x, in.a), in.b);
          }),
      layer_case(
          "linear_cross_entropy",
          [](In in) { return ampengine::linear_cross_entropy(in.x, in.weight, in.ids); },
          [](In in) { return torch::cross_entropy_loss(torch::linear(in.x, in.weight), in.ids); }),
      layer_case(
          "quantize", [](In in) { return ampengine::quantize(in.frozen, 8).data(); },
          plain_quantize),
      layer_case(
          "dequantize", [](In in) { return in.quantized.dequantize(); },
          [](In in) { return in.quantized.data().narrow(2, 2, 32).to(torch::kFloat32).mul_(0.5); }),
      layer_case(
          "linear, quantized", [](In in) { return ampengine::linear(in.x, in.quantized); },
          [](In in) { return torch::linear(in.x, in.frozen); }),
      layer_case(
          "embedding, quantized", [](In in) { return ampengine::embedding(in.quantized, in.ids); },
          [](In in) { return torch::embedding(in.frozen, in.ids); }),
  };
}

}  // namespace bench
