// Hooks into how autograd adds up gradients. Tested on LibTorch 2.11, and built on 2.16.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <vector>

namespace torch::autograd {
struct Node;
}

namespace ampengine::detail {

using GradientListener = std::function<void(const at::Tensor& parameter)>;

/// Runs `loss.backward()`, and calls `whole` for each leaf of its graph as soon as this pass has
/// nothing more to add to the leaf's gradient, so once for a tied weight. Backward passes that run
/// inside this one are not reported. The calls come from each device's thread, one at a time.
void backward_leaf_by_leaf(const at::Tensor& loss, bool retain_graph,
                           const GradientListener& whole);
/// Whether the backward pass of `loss` would use at most one GPU stream.
bool runs_on_one_stream(const at::Tensor& loss);
/// Whether the node has hooks for after it has run, other than those of `backward_leaf_by_leaf`.
bool has_post_hooks(const torch::autograd::Node& node);

/// Calls `observer`, for as long as it lives, each time backward adds to the leaf's gradient. The
/// hook is the tensor's own, so it survives a change of type or device. The observer must not read
/// the gradient, as a kernel may be about to write straight into it (see direct_gradient.h).
void observe_gradient(const at::Tensor& parameter,
                      const std::shared_ptr<GradientListener>& observer);
/// Whether the leaf has a hook for after its gradient, other than observers.
bool has_gradient_listener(const at::Tensor& parameter);
void tell_gradient_observers(const at::Tensor& parameter);

/// An object that lives as long as the tensor does, and must not refer to it. Null if there is
/// none.
enum class Attachment : std::uint8_t { kMaster, kShard };
std::shared_ptr<void> attachment_of(const at::Tensor& tensor, Attachment which);
void attach(const at::Tensor& tensor, Attachment which, std::shared_ptr<void> attachment);

/// `set_data` for values of another shape. Autograd would go on expecting the old shape for as long
/// as any earlier graph lives, as it does while the user holds the last loss.
void set_resized_data(const at::Tensor& leaf, const at::Tensor& values);

/// The tensors to whose `.grad` a backward pass from `loss` adds.
std::vector<at::Tensor> leaves_of(const at::Tensor& loss);

/// A sum of this many terms may be formed in 16 bits: it loses no more than a few roundings.
inline constexpr std::int64_t kShortSum = 4;

/// Autograd adds up the gradients from a tensor's uses in that tensor's type, and in bf16 a sum of
/// ones stops growing at 256. This changes the graph behind `loss` so that the gradients of each
/// 16-bit tensor with more than `kShortSum` uses are added up in fp32, and rounded once.
void sum_shared_gradients_in_fp32(const at::Tensor& loss);

}  // namespace ampengine::detail
