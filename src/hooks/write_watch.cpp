#include "hooks/write_watch.h"

#include <ATen/ops/record_stream_ops.h>
#include <c10/core/impl/COW.h>

#include <atomic>
#include <mutex>
#include <unordered_set>

#include "base/checksum.h"
#include "hooks/dispatch.h"
#include "runtime/devices.h"

namespace ampengine::detail {
namespace {

// The host would have to wait for a checksum made on a GPU. So GPU memory is marked as
// copy-on-write instead. It has no other owner, so the first write just removes the mark.
bool is_marked(const c10::Storage& storage) {
  return c10::impl::cow::is_cow_data_ptr(storage.data_ptr());
}
bool mark(const c10::Storage& storage) {
  c10::impl::cow::lazy_clone_storage(*storage.unsafeGetStorageImpl());
  return is_marked(storage);
}

std::recursive_mutex marks_mutex;  // a sparse tensor records the stream for its parts
auto& marked_by_us() {
  static auto* storages = new std::unordered_multiset<const void*>;  // optimizers may outlive main
  return *storages;
}

/// The CUDA allocator does not know marked memory for its own, and would ignore this call.
void record_stream(c10::DispatchKeySet keys, at::Tensor& tensor, c10::Stream stream) {
  const std::scoped_lock lock(marks_mutex);
  const bool lift = tensor.has_storage() && is_marked(tensor.storage()) &&
                    marked_by_us().contains(tensor.storage().unsafeGetStorageImpl());
  if (lift) tensor.storage().mutable_data();
  at::_ops::record_stream::redispatch(after_backend_select(keys), tensor, stream);
  if (lift) mark(tensor.storage());
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
AMPENGINE_BELOW_AUTOGRAD(library) { library.impl("record_stream", TORCH_FN(record_stream)); }

}  // namespace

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

VersionWatch::VersionWatch(const at::Tensor& tensor)
    : counter_(tensor.unsafeGetTensorImpl()->version_counter()),
      version_(counter_.enabled() ? counter_.current_version() : 0) {}

bool VersionWatch::written() const {
  return counter_.enabled() && counter_.current_version() != version_;
}

void VersionWatch::rewind() {
  if (counter_.enabled()) counter_.set_version(version_);
}

GradientMark::GradientMark(const at::Tensor& parameter)
    : parameter_(parameter),
      gradient_(parameter.grad().getIntrusivePtr()),
      version_(parameter.grad()) {}

std::vector<GradientMark> mark_gradients(const std::vector<at::Tensor>& parameters) {
  std::vector<GradientMark> marks;
  for (const at::Tensor& parameter : parameters) {
    if (parameter.grad().defined()) marks.emplace_back(parameter);
  }
  return marks;
}

WriteWatch::WriteWatch(at::Tensor tensor, bool any_write) : tensor_(std::move(tensor)) {
  if (!tensor_.defined()) return;
  version_.emplace(tensor_);
  if (!tensor_.has_storage() || tensor_._is_zerotensor()) return;
  if (tensor_.is_cpu() && !any_write) {
    checksum_ = checksum_of(tensor_);
  } else if (const std::scoped_lock lock(marks_mutex); mark(tensor_.storage())) {
    marked_ = tensor_.storage();
    marked_by_us().insert(marked_.unsafeGetStorageImpl());
  }
}

WriteWatch::~WriteWatch() try {
  if (!marked_) return;
  const std::scoped_lock lock(marks_mutex);
  marked_by_us().extract(marked_.unsafeGetStorageImpl());
  marked_.mutable_data();
} catch (const std::exception&) {
  return;  // the mark stays until the next write
}

bool WriteWatch::differs_from(const at::Tensor& present) const {
  if (!present.is_same(tensor_) || (version_ && version_->written())) return true;
  if (checksum_) return !present.is_cpu() || checksum_of(present) != *checksum_;
  const std::scoped_lock lock(marks_mutex);
  return marked_ && !is_marked(present.storage());
}

}  // namespace ampengine::detail
