#include "hooks/write_watch.h"

#include <ATen/ops/record_stream_ops.h>
#include <c10/core/impl/COW.h>

#include <atomic>

#include "base/checksum.h"
#include "hooks/dispatch.h"
#include "runtime/devices.h"

namespace ampengine::detail {
namespace {

std::uint64_t checksum_of(const at::Tensor& tensor) {
  constexpr std::int64_t kPieceBytes = std::int64_t{1} << 18;
  const at::Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  const auto* bytes = static_cast<const std::byte*>(dense.const_data_ptr());
  const auto size = static_cast<std::int64_t>(dense.nbytes());
  std::atomic<std::uint64_t> sum = 0;
  const auto add_pieces = [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t at = first * kPieceBytes; at < end * kPieceBytes; at += kPieceBytes)
      sum += checksum(bytes + at, std::min(kPieceBytes, size - at), /*seed=*/at);
  };
  kernels::cpu::share_out(libtorch_threads(), (size + kPieceBytes - 1) / kPieceBytes, 1,
                          add_pieces);
  return sum;
}

// The host would have to wait for a checksum made on a GPU. So GPU memory is marked as
// copy-on-write instead. It has no other owner, so the first write just removes the mark.
bool mark(const at::Tensor& tensor) {
  return static_cast<bool>(
      c10::impl::cow::lazy_clone_storage(*tensor.storage().unsafeGetStorageImpl()));
}
bool is_marked(const at::Tensor& tensor) {
  return tensor.has_storage() && c10::impl::cow::is_cow_data_ptr(tensor.storage().data_ptr());
}
void unmark(const at::Tensor& tensor) { static_cast<void>(tensor.storage().mutable_data()); }

std::atomic<std::int64_t> marked_tensors = 0;

/// The CUDA allocator does not recognise copy-on-write memory, and would ignore this call.
void record_stream(c10::DispatchKeySet keys, at::Tensor& tensor, c10::Stream stream) {
  const bool lift = marked_tensors > 0 && is_marked(tensor);
  if (lift) unmark(tensor);
  at::_ops::record_stream::redispatch(after_backend_select(keys), tensor, stream);
  if (lift) mark(tensor);
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
AMPENGINE_BELOW_AUTOGRAD(library) { library.impl("record_stream", TORCH_FN(record_stream)); }

}  // namespace

VersionWatch::VersionWatch(const at::Tensor& tensor)
    : counter_(tensor.unsafeGetTensorImpl()->version_counter()),
      version_(counter_.enabled() ? counter_.current_version() : 0) {}

bool VersionWatch::written() const {
  return counter_.enabled() && counter_.current_version() != version_;
}

void VersionWatch::rewind() {
  if (counter_.enabled()) counter_.set_version(version_);
}

WriteWatch::WriteWatch(at::Tensor tensor) : tensor_(std::move(tensor)) {
  if (!tensor_.defined()) return;
  version_ = tensor_._version();
  if (!tensor_.has_storage() || tensor_._is_zerotensor()) return;
  if (tensor_.is_cpu()) {
    checksum_ = checksum_of(tensor_);
  } else if (mark(tensor_)) {
    marked_ = true;
    ++marked_tensors;
  }
}

WriteWatch::~WriteWatch() {
  if (!marked_) return;
  --marked_tensors;
  try {
    unmark(tensor_);
  } catch (const std::exception&) {
    return;  // the mark stays until the next write
  }
}

bool WriteWatch::differs_from(const at::Tensor& present) const {
  if (!present.is_same(tensor_)) return true;
  return present.defined() &&
         (present._version() != version_ || (marked_ && !is_marked(present)) ||
          (checksum_ && (!present.is_cpu() || checksum_of(present) != *checksum_)));
}

}  // namespace ampengine::detail
