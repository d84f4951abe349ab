#include "recompute/footprint.h"

#include <algorithm>
#include <ranges>

#include "base/require.h"

namespace ampengine::detail {

void Footprint::add(const at::Tensor& tensor, bool is_written) {
  if (is_written) {
    written_.try_emplace(tensor.storage().unsafeGetStorageImpl(),
                         tensor.storage().getWeakStorageImpl());
  }
  if (tensor.is_leaf() && !leaves_.contains(tensor.unsafeGetTensorImpl())) {
    leaves_.emplace(tensor.unsafeGetTensorImpl(),
                    Leaf{decltype(Leaf::tensor)(tensor.getIntrusivePtr()), VersionWatch(tensor)});
  }
}

void Footprint::drop_freed() {
  std::erase_if(leaves_, [](const auto& item) { return item.second.tensor.expired(); });
  std::erase_if(written_, [](const auto& item) { return item.second.expired(); });
}

Footprint::Replay::Replay(const Footprint& forward, const std::vector<at::Tensor>& arguments)
    : forward_(forward) {
  for (const at::Tensor& argument : arguments) {
    if (argument.defined() && argument.has_storage())
      other_storages_.insert(argument.storage().unsafeGetStorageImpl());
  }
}

Footprint::Replay::~Replay() try {
  for (Undo& undo : std::views::reverse(undos_)) {
    undo.target.copy_(undo.earlier);
    undo.version.rewind();
  }
} catch (const std::exception&) {
  return;  // the device has failed, which the next operator reports
}

void Footprint::Replay::add(const at::Tensor& tensor, bool is_written) noexcept try {
  if (forward_.written_.contains(tensor.storage().unsafeGetStorageImpl())) {
    const bool is_kept = std::ranges::any_of(
        undos_, [&](const Undo& undo) { return undo.target.is_set_to(tensor); });
    if (!is_written || is_kept || tensor.is_inference()) return;
    const at::Tensor target = tensor.variable_data();
    undos_.push_back(
        {.target = target, .earlier = target.clone(), .version = VersionWatch(tensor)});
    return;
  }
  const void* storage = tensor.storage().unsafeGetStorageImpl();
  if (!tensor.requires_grad() || !tensor.is_leaf() || tensor.is_view())
    other_storages_.insert(storage);
  if (other_storages_.contains(storage)) return;
  const void* identity = tensor.unsafeGetTensorImpl();
  const auto known = forward_.leaves_.find(identity);
  if (known == forward_.leaves_.end()) unknown_.emplace_back(tensor.getIntrusivePtr());
  read_changed_ =
      read_changed_ || (known != forward_.leaves_.end() && known->second.version.written());
} catch (...) {
  failure_ = std::current_exception();  // LibTorch would only print it
}

void Footprint::Replay::check() const {
  if (failure_) std::rethrow_exception(failure_);
  require<std::logic_error>(!read_changed_,
                            "checkpoint: a parameter that the function reads was changed in place "
                            "since the forward; run backward before changing it");
  require<std::logic_error>(
      std::ranges::all_of(unknown_, [](const auto& leaf) { return leaf.expired(); }),
      "checkpoint: when run again, the function read a parameter that it had not read in the "
      "forward; capture by value what chooses its layers, such as a loop's index");
}

}  // namespace ampengine::detail
