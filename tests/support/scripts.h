// One small network, as a module and as TorchScript, with the same weights on every call.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include "support/fixtures.h"

namespace ampengine::test {

inline torch::nn::Sequential plain_conv_net(torch::Device device) {
  torch::manual_seed(0);
  torch::nn::Sequential net(torch::nn::Conv2d(2, 3, 3), torch::nn::BatchNorm2d(3),
                            torch::nn::Tanh());
  net->to(device);
  return net;
}

/// It also counts its calls, in a buffer that it replaces each time, and that its gradient needs.
inline torch::jit::Module scripted_conv_net(torch::Device device) {
  const torch::nn::Sequential plain = plain_conv_net(device);
  const auto unit = std::make_shared<torch::jit::CompilationUnit>();
  const auto module = [&](const char* name) {
    torch::jit::Module made(c10::QualifiedName(name), unit);
    made.register_attribute("training", c10::BoolType::get(), true);
    return made;
  };
  torch::jit::Module net = module("Net");
  std::array layers = {module("Conv2d"), module("BatchNorm2d")};
  for (std::size_t i = 0; i < layers.size(); ++i) {
    for (const auto& item : plain->ptr(i)->named_parameters())
      layers.at(i).register_parameter(item.key(), item.value(), false);
    for (const auto& item : plain->ptr(i)->named_buffers())
      layers.at(i).register_buffer(item.key(), item.value());
    net.register_module(std::to_string(i), layers.at(i));
  }
  layers[0].define("def forward(self, x):\n  return torch.conv2d(x, self.weight, self.bias)\n");
  layers[1].define(R"(def forward(self, x):
    return torch.batch_norm(x, self.weight, self.bias, self.running_mean, self.running_var, self.training, 0.1, 1e-5, False)
)");
  net.register_buffer("calls", torch::zeros({}, device));
  net.define(R"(def forward(self, x):
    self.calls = self.calls + 1
    y = getattr(self, "1").forward(getattr(self, "0").forward(x))
    return (y * self.calls.le(4)).tanh()
)");
  return net;
}

inline auto net_parameters(const torch::jit::Module& net) { return net.parameters(); }
inline auto net_parameters(const torch::nn::Sequential& net) { return net->parameters(); }

}  // namespace ampengine::test
