// Reads and changes the autograd graph behind a loss. Tested on LibTorch 2.11 and 2.16.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <vector>

namespace torch::autograd {
struct Edge;
struct Node;
}  // namespace torch::autograd

namespace ampengine::detail {

/// Says where a loss came from. It is defined by the code that marks losses.
struct LossMark;
/// Leaves the mark on the autograd node that made `loss`, for each backward pass through it.
void mark_loss(const at::Tensor& loss, std::shared_ptr<const LossMark> mark);

/// What one walk over the graph of a backward pass finds.
class BackwardGraph {
 public:
  /// `accumulates` is false for `autograd::grad`, which adds to no leaf. `chosen` are the `inputs`
  /// of a `backward` that has any.
  BackwardGraph(const std::vector<torch::autograd::Edge>& roots, bool accumulates,
                const std::vector<torch::autograd::Edge>& chosen);

  /// Autograd adds up the gradients from a tensor's uses in that tensor's type, and in bf16 a sum
  /// of ones stops growing at 256. This changes the graph so that the gradients of a 16-bit tensor
  /// with more than `kShortSum` uses are added up in fp32, and rounded once. Without `everywhere`,
  /// it does so only for tensors that were made or used in a CPU autocast scope.
  void sum_shared_gradients_in_fp32(bool everywhere) const;

  /// One use of a tensor: an edge from the node that used it.
  struct Use {
    torch::autograd::Node* node;
    std::size_t index;
  };

  std::vector<at::Tensor> leaves;  ///< The tensors to whose `.grad` the pass may add, each once.
  std::vector<std::shared_ptr<const LossMark>> marks;
  bool is_nested;  ///< It runs inside another pass, as a reentrant checkpoint's does.

 private:
  std::vector<Use> narrow_uses_;
};

/// A sum of this many terms may be formed in 16 bits: it loses no more than a few roundings.
inline constexpr std::int64_t kShortSum = 4;

/// The tensors to whose `.grad` a backward pass from `loss` adds.
std::vector<at::Tensor> leaves_of(const at::Tensor& loss);

/// Runs `loss.backward()`, and calls `whole` for each leaf of its graph as soon as this pass has
/// nothing more to add to the leaf's gradient, so once for a tied weight. Backward passes that run
/// inside this one are not reported. The calls come from each device's thread, one at a time.
void backward_leaf_by_leaf(const at::Tensor& loss, bool retain_graph,
                           const std::function<void(const at::Tensor& leaf)>& whole);
/// Whether the backward pass of `loss` would use at most one GPU stream.
bool runs_on_one_stream(const at::Tensor& loss);
/// Whether the node has hooks for after it has run, other than those of `backward_leaf_by_leaf`.
bool has_post_hooks(const torch::autograd::Node& node);

}  // namespace ampengine::detail
