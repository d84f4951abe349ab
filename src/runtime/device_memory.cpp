#include "runtime/device_memory.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include <mutex>
#include <utility>

#include "base/require.h"
#include "runtime/devices.h"
#include "runtime/streams.h"

namespace ampengine::detail {
namespace {

// LibTorch's pinned allocator reuses a block only once the copies made with it have finished.
at::Tensor pinned_bytes(std::int64_t size) {
  return at::empty({size}, at::TensorOptions(at::kByte).pinned_memory(true));
}

void require_no_capture(c10::Device device) {
  require<std::logic_error>(
      !is_capturing(device),
      "step: the optimizer's tensors or options changed while a CUDA graph is being captured; run "
      "one step before the capture, and keep the gradients with zero_grad(false)");
}

/// Pinned memory that was dropped during a capture. Freeing it then would record an event in the
/// graph, on which LibTorch's pinned allocator would later fail.
struct Parked {
  std::mutex mutex;
  std::vector<at::Tensor> tensors;
};

Parked& parked() {
  static auto* instance = new Parked;  // never destroyed: CUDA may shut down first
  return *instance;
}

}  // namespace

at::Tensor allocate_bytes(std::size_t size, c10::Device device) {
  require_no_capture(device);
  return at::empty({static_cast<std::int64_t>(size)}, at::TensorOptions(at::kByte).device(device));
}

void write_bytes(const at::Tensor& to, std::span<const std::byte> from) {
  if (from.empty()) return;
  if (to.is_cpu()) {
    std::memcpy(to.mutable_data_ptr(), from.data(), from.size());
    return;
  }
  require_no_capture(to.device());
  const c10::DeviceGuard guard(to.device());
  const auto size = static_cast<std::int64_t>(from.size());
  const at::Tensor host = pinned_bytes(size);
  std::memcpy(host.mutable_data_ptr(), from.data(), from.size());
  to.narrow(0, 0, size).copy_(host, /*non_blocking=*/true);
}

Readback::Readback(const at::Tensor& bytes) {
  if (bytes.is_cpu()) {
    const auto* first = static_cast<const std::byte*>(bytes.const_data_ptr());
    copy_.assign(first, first + bytes.numel());
  } else if (is_capturing(bytes.device())) {
    tensor_ = bytes;
  } else {
    const c10::DeviceGuard guard(bytes.device());
    tensor_ = pinned_bytes(bytes.numel());
    tensor_.copy_(bytes, /*non_blocking=*/true);
    copied_.emplace(bytes.device().type()).record(stream_of(bytes.device()));
    const std::scoped_lock lock(parked().mutex);
    parked().tensors.clear();
  }
}

Readback::~Readback() {
  try {
    if (!copied_ || !is_capturing({copied_->device_type(), copied_->device_index()})) return;
    const std::scoped_lock lock(parked().mutex);
    parked().tensors.push_back(std::move(tensor_));
  } catch (const std::exception&) {
    return;  // CUDA has shut down, so nothing is being captured
  }
}

bool Readback::ready() const { return copied_ ? copied_->query() : !tensor_.defined(); }

void Readback::copy_to(void* to, std::size_t size) const {
  if (copied_) copied_->synchronize();
  if (tensor_.defined()) {
    std::memcpy(to, tensor_.cpu().const_data_ptr(), size);
  } else {
    std::memcpy(to, copy_.data(), size);
  }
}

void DeviceBuffer::begin_use(bool changes) {
  if (device_.is_cuda()) {
    // Once freed, memory is reused by the stream that allocated it, unless others are recorded.
    const c10::Stream stream = stream_of(device_);
    if (std::exchange(last_stream_, stream) != stream && bytes_.defined() &&
        !is_capturing(device_)) {
      bytes_.record_stream(stream);
    }
  }
  if (!changes) {
    in_graph_ = in_graph_ || is_capturing(device_);
    return;
  }
  require_no_capture(device_);
  if (in_graph_) kept_for_graphs_.push_back(std::exchange(bytes_, {}));
  in_graph_ = false;
}

void* DeviceBuffer::reserve_bytes(std::size_t size) {
  const bool grows = !bytes_.defined() || bytes_.nbytes() < size;
  begin_use(grows);
  if (grows) {
    bytes_ = allocate_bytes(size, device_);
  }
  return bytes_.mutable_data_ptr();
}

const void* DeviceBuffer::upload_bytes(std::span<const std::byte> values) {
  const bool same =
      bytes_.defined() && values.size() == uploaded_.size() &&
      (values.empty() || std::memcmp(values.data(), uploaded_.data(), values.size()) == 0);
  begin_use(!same);
  if (!same) {
    uploaded_.clear();
    reserve_bytes(values.size());
    write_bytes(bytes_, values);
    uploaded_.assign(values.begin(), values.end());
  }
  return bytes_.const_data_ptr();
}

}  // namespace ampengine::detail
