// Making ranks' tensors the same, and finding where they are not.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <string>
#include <utility>
#include <vector>

#include "distributed/group.h"

namespace ampengine::distributed {

using Named = std::vector<std::pair<std::string, at::Tensor>>;

/// A tied one is listed once.
Named parameters_of(const torch::nn::Module& model);
Named buffers_of(const torch::nn::Module& model);

/// A line for each tensor, of all that ranks must agree on to exchange it.
std::string describe(const Named& tensors, ParallelMode mode);

/// Throws on every rank, quoting the first line that differs, unless all have the same `lines`.
void require_same(Group& group, const std::string& lines, const char* call);

/// Each tensor gets the values of the first rank that should hold the same. Autograd is not told.
/// `changed`, if given, is set where this rank had other values; finding that out waits for the
/// GPU.
void broadcast_tensors(const Named& tensors, ParallelMode mode, const char* call,
                       bool* changed = nullptr);

/// `broadcast_tensors` for parameters. If that changes any, on any rank, what optimizers keep
/// beside them differs too, and starts again from the new values. It waits for the GPU.
void broadcast_weights(const Named& weights, ParallelMode mode, const char* call);

/// Attached to a weight of which an optimizer keeps copies, such as a master or an average.
struct WeightCopies {
  void (*check)(const at::Tensor& weight, const char* call) = nullptr;  ///< Throws to refuse.
  void (*restart)(const at::Tensor& weight) = nullptr;
};

}  // namespace ampengine::distributed
