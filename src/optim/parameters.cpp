#include "optim/parameters.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "base/require.h"
#include "optim/fused_options.h"
#include "runtime/devices.h"

namespace ampengine::detail {

std::vector<at::Tensor> unique_tensors(const std::vector<at::Tensor>& tensors, const char* call) {
  std::unordered_set<const void*> seen;
  std::vector<at::Tensor> unique;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    require(tensors[i].defined(), call, ": parameter ", i, " is an undefined tensor; leave it out");
    if (seen.insert(tensors[i].unsafeGetTensorImpl()).second) unique.push_back(tensors[i]);
  }
  return unique;
}

void list_once(torch::optim::Optimizer& optimizer, const char* call) {
  std::unordered_set<const void*> seen;
  std::vector<std::vector<at::Tensor>> lists;
  for (const auto& group : optimizer.param_groups()) {
    lists.push_back(unique_tensors(group.params(), call));
    for (const at::Tensor& parameter : lists.back()) {
      require(seen.insert(parameter.unsafeGetTensorImpl()).second, call, ": a parameter of shape ",
              parameter.sizes(), " in group ", lists.size() - 1,
              " is also in an earlier group; list a tied weight in one group only");
    }
  }
  for (std::size_t i = 0; i < lists.size(); ++i) {
    optimizer.param_groups()[i].params() = std::move(lists[i]);
  }
}

std::vector<at::Tensor> all_parameters(const torch::optim::Optimizer& optimizer) {
  std::vector<at::Tensor> all;
  for (const auto& group : optimizer.param_groups()) {
    all.insert(all.end(), group.params().begin(), group.params().end());
  }
  return all;
}

std::uint64_t capture_of_first_gpu(const std::vector<at::Tensor>& parameters) {
  const auto on_gpu = std::ranges::find_if(parameters, &at::Tensor::is_cuda);
  return on_gpu != parameters.end() ? capture_id(on_gpu->device()) : 0;
}

void require_replayable(const torch::optim::Optimizer& optimizer,
                        const std::vector<at::Tensor>& parameters, std::uint64_t capture) {
  if (capture == 0) return;
  require<std::logic_error>(
      is_fused(optimizer),
      "step: a stock optimizer waits for the GPU, so it cannot be captured in "
      "a CUDA graph; use one of get_optimizer's");
  const auto captured = [&](const at::Tensor& parameter) {
    return !parameter.grad().defined() || capture_id(parameter.device()) == capture;
  };
  require<std::logic_error>(std::ranges::all_of(parameters, captured),
                            "step: a CUDA graph is being captured, and would replay only the part "
                            "of the step that is on its GPU; put all parameters there");
}

void ParameterList::refresh(torch::optim::Optimizer& optimizer, const char* call) {
  std::size_t count = 0;
  bool same = true;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      same = same && count < tensors_.size() && parameter.is_same(tensors_[count]);
      ++count;
    }
  }
  if (same && count == tensors_.size()) return;
  list_once(optimizer, call);
  tensors_ = all_parameters(optimizer);
}

}  // namespace ampengine::detail
