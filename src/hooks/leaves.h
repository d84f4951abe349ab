// What ampengine keeps on a leaf tensor, and reads from it. Tested on LibTorch 2.11 and 2.16.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <typeinfo>

namespace ampengine::detail {

/// The untyped halves of the functions below.
void* find_attachment(const at::Tensor& tensor, const std::type_info& type);
std::shared_ptr<void>& attachment_slot(const at::Tensor& tensor, const std::type_info& type);

/// A tensor can carry one *attachment* of each type. It lives as long as the tensor, through any
/// change of type or device, and so must not hold on to the tensor. Null if there is none.
template <class T>
T* attached(const at::Tensor& tensor) {
  return static_cast<T*>(find_attachment(tensor, typeid(T)));
}
/// Makes the attachment if it is missing.
template <class T>
T& attach(const at::Tensor& tensor) {
  std::shared_ptr<void>& slot = attachment_slot(tensor, typeid(T));
  if (!slot) slot = std::make_shared<T>();
  return *static_cast<T*>(slot.get());
}

/// Whether the user has a hook for after autograd has added to the leaf's gradient.
bool has_post_accumulate_hook(const at::Tensor& leaf);

/// Whether an operator has ever recorded a gradient for the leaf, which may be frozen by now.
bool was_in_graph(const at::Tensor& leaf);

/// `set_data` for values of another type, which the leaf holds only for a while. It keeps its
/// autograd node, and so the hooks that DistributedDataParallel has put on that.
void swap_data(const at::Tensor& leaf, const at::Tensor& values);

/// `set_data` for values of another shape. Autograd would go on expecting the old shape for as long
/// as any earlier graph lives, as it does while the user holds the last loss.
void set_resized_data(const at::Tensor& leaf, const at::Tensor& values);

}  // namespace ampengine::detail
