// The layers of python_layers.py, on the same random numbers.
#include <ampengine/ampengine.h>
#include <torch/csrc/autograd/autograd.h>

#include "cases.h"

namespace bench {
namespace {

using Tensors = std::vector<torch::Tensor>;

struct Layer {
  Tensors leaves;
  std::function<Tensors(const Tensors&)> forward;
};

Layer make_layer(const Json& spec, torch::Device device) {
  const std::string name = spec.at("layer");
  const std::int64_t batch = spec.at("batch");
  const std::int64_t time = spec.at("context");
  const std::int64_t width = spec.at("width");
  const auto fp32 = [&](torch::IntArrayRef shape) { return torch::randn(shape).to(device); };
  const auto low = [&](torch::IntArrayRef shape) { return fp32(shape).to(dtype_of(spec)); };
  const std::vector shape = {batch, time, width};
  const auto both = [](const std::tuple<torch::Tensor, torch::Tensor>& results) {
    return Tensors{std::get<0>(results), std::get<1>(results)};
  };

  if (name == "layer_norm") {
    return {{fp32(shape), fp32({width}), fp32({width})},
            [](const Tensors& x) { return Tensors{ampengine::layer_norm(x[0], x[1], x[2])}; }};
  }
  if (name == "rms_norm") {
    return {{fp32(shape), fp32({width})},
            [](const Tensors& x) { return Tensors{ampengine::rms_norm(x[0], x[1])}; }};
  }
  if (name == "add_layer_norm") {
    return {{fp32(shape), low(shape), fp32({width}), fp32({width})}, [=](const Tensors& x) {
              return both(ampengine::add_layer_norm(x[0], x[1], x[2], x[3]));
            }};
  }
  if (name == "add_rms_norm") {
    return {{fp32(shape), low(shape), fp32({width})},
            [=](const Tensors& x) { return both(ampengine::add_rms_norm(x[0], x[1], x[2])); }};
  }
  if (name == "swiglu") {
    return {{low(shape), low(shape)},
            [](const Tensors& x) { return Tensors{ampengine::swiglu(x[0], x[1])}; }};
  }
  if (name == "linear_gelu") {
    const bool apart = spec.value("apart", false);
    return {{low(shape), fp32({4 * width, width}) * 0.02, fp32({4 * width})},
            [=](const Tensors& x) {
              return Tensors{apart ? ampengine::gelu_tanh(torch::linear(x[0], x[1], x[2]))
                                   : ampengine::linear_gelu(x[0], x[1], x[2])};
            }};
  }
  if (name == "linear_cross_entropy") {
    const std::int64_t vocab_size = spec.at("vocabulary");
    const torch::Tensor targets = torch::randint(vocab_size, {batch, time}).to(device);
    return {{fp32(shape), fp32({vocab_size, width}) * 0.02}, [=](const Tensors& x) {
              return Tensors{ampengine::linear_cross_entropy(x[0], x[1], targets)};
            }};
  }

  const std::int64_t heads = spec.at("heads");
  const auto by_heads = [&](std::int64_t count) {
    return low({batch, time, count, width}).transpose(1, 2);
  };
  if (name == "rotary") {
    const torch::Tensor angles = fp32({time, width / 2});
    return {{by_heads(heads)}, [cos = angles.cos(), sin = angles.sin()](const Tensors& x) {
              return Tensors{ampengine::rotary(x[0], cos, sin)};
            }};
  }
  TORCH_CHECK(name == "causal_attention", "unknown layer ", name);
  const std::int64_t key_heads = std::max<std::int64_t>(1, heads / spec.value("group", 1));
  torch::Tensor documents;
  if (spec.contains("documents")) {
    const std::int64_t count = spec.at("documents");
    documents = (torch::arange(time, device) * count).floor_divide(time).repeat({batch, 1});
  }
  // The scores of standard normal queries and keys have a standard deviation of 1.
  return {{by_heads(heads) * spec.value("spread", 1), by_heads(key_heads), by_heads(key_heads)},
          [=](const Tensors& x) {
            return Tensors{ampengine::causal_attention(x[0], x[1], x[2], 0, documents)};
          }};
}

}  // namespace

Work fused_layer(const Json& spec, torch::Device device) {
  const Layer layer = make_layer(spec, device);
  for (const torch::Tensor& leaf : layer.leaves) leaf.requires_grad_();
  const auto forward = [layer, device, dtype = dtype_of(spec)] {
    const ampengine::Autocast scope(device, dtype);
    return layer.forward(layer.leaves);
  };
  const Tensors upstream =
      c10::fmap(forward(), [](const torch::Tensor& result) { return result.detach().clone(); });
  return [=] {
    torch::Tensor last = torch::autograd::grad(forward(), layer.leaves, upstream)[0];
    while (last.dim() > 0) last = last[-1];
    return last;
  };
}

}  // namespace bench
