// Reads a module's protected list of parameters. Tested on LibTorch 2.11 and 2.16.
#pragma once

#include <torch/nn/module.h>

namespace ampengine::detail {

/// In the order of `parameters()`, which would copy each one and join a name for it.
void for_each_parameter(const torch::nn::Module& module, const auto& visit) {
  struct Access : torch::nn::Module {
    static auto member() { return &Access::parameters_; }
  };
  for (const auto& item : module.*Access::member()) {
    if (item.value().defined()) visit(item.value());
  }
  for (const auto& child : module.children()) for_each_parameter(*child, visit);
}

}  // namespace ampengine::detail
