#pragma once

#include <array>

#include "support/fixtures.h"

namespace ampengine::test {

/// For `at::cuda::sleep`: about half a second of GPU time.
inline constexpr std::int64_t kLongSleep = 1'000'000'000;

class OnGpu : public OnKernels {
 protected:
  /// Each kind of fused update, for `named`.
  static constexpr std::array kNames = {"adam", "lamb", "muon", "compact", "sgd", "lion"};

  /// A matrix of one row. Its gradient is no view, which `zero_grad(false)` could not detach.
  static torch::Tensor row(const std::vector<double>& grad = {}) {
    torch::Tensor weight = tensor({1, 2}).view({1, 2}).clone().requires_grad_();
    if (!grad.empty()) weight.mutable_grad() = tensor(grad).view({1, 2}).clone();
    return weight;
  }
  static std::shared_ptr<torch::optim::Optimizer> named(const std::string& name,
                                                        const torch::Tensor& weight) {
    if (name == "sgd") return get_optimizer(name, {weight}, 0.1, {.momentum = 0.5});
    return get_optimizer(name == "compact" ? "adam" : name, {weight}, 0.1,
                         {.compact_state = name == "compact", .use_muon = name == "muon"});
  }
};

}  // namespace ampengine::test
