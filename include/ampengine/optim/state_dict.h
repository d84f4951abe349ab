#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>

namespace ampengine {

/// A copy of some training state, under dotted names such as "state.0.exp_avg".
struct StateDict {
  std::map<std::string, at::Tensor> tensors = {};
  std::map<std::string, double> scalars = {};
};

}  // namespace ampengine
