// The runs behind tests/data/release_*.safetensors. Each release's library saved them in the middle
// of a window, with the weights that its own next update gave. This file uses only calls that all
// releases have. The stored files are never made again: they stand for those that users have.
#pragma once

#include <torch/torch.h>

#include <string>

#include "ampengine/ampengine.h"

namespace ampengine::test {

/// `kind` is "fp16", "weighted" or "ranks". The last is fp16 and weighted, on two ranks.
class ReleaseRun {
 public:
  static constexpr int kSavedAfter = 5;  ///< Batches, of which three make a window.

  explicit ReleaseRun(const std::string& kind) : weighted_(kind != "fp16"), optimizer(wrap(kind)) {}

  void train(int from, int to) {
    for (int batch = from; batch < to; ++batch) {
      const double slope = (batch + 1 + 3 * get_rank()) / 8.0;
      const torch::Tensor loss = (net->weight.to(torch::kFloat32).square() * slope).sum() +
                                 net->bias.to(torch::kFloat32).sum() * (slope - 0.5);
      optimizer.zero_grad();
      weighted_ ? optimizer.backward(loss, 3.0 + 2 * batch + get_rank()) : optimizer.backward(loss);
      optimizer.step();
    }
  }

  /// The weights or masters, and Adam's first moments, which show the size of the gradients.
  [[nodiscard]] torch::Tensor values() const {
    const StateDict state = optimizer.state_dict();
    std::vector<torch::Tensor> all;
    for (const std::string index : {"0", "1"}) {
      const auto master = state.tensors.find("master." + index);
      all.push_back(master != state.tensors.end() ? master->second.flatten()
                                                  : net->parameters()[std::stoi(index)].flatten());
      all.push_back(state.tensors.at("state." + index + ".exp_avg").flatten());
    }
    return torch::cat(all).detach();
  }

 private:
  bool weighted_;

 public:
  torch::nn::Linear net{3, 2};
  AMPOptimizer optimizer;

 private:
  AMPOptimizer wrap(const std::string& kind) {
    net->weight.data().copy_(torch::arange(1, 7).view({2, 3}) / 4);
    net->bias.data().fill_(-1);
    const auto adam = get_optimizer("adam", net->parameters(), 0.01);
    const GradScalerOptions scaler{.init_scale = 256};
    if (kind == "fp16") {
      return std::get<1>(convert_to_naive_amp(
          net, adam, {.dtype = torch::kFloat16, .accumulation_steps = 3, .scaler = scaler}));
    }
    return AMPOptimizer(adam, kind == "ranks" ? torch::kFloat16 : torch::kBFloat16,
                        {.accumulation_steps = 3, .scaler = scaler}, net.ptr());
  }
};

}  // namespace ampengine::test
