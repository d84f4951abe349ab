// What the operators with CPU kernels share.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/autocast_mode.h>

#include <algorithm>
#include <mutex>

#include "optim/devices.h"
#include "optim/layout.h"

namespace ampengine::detail {

/// The type that a floating tensor has once autocast has had its say on a matrix product.
inline c10::ScalarType type_under_autocast(const at::Tensor& tensor) {
  const c10::DeviceType device = tensor.device().type();
  const bool casts = tensor.scalar_type() != at::kDouble &&
                     at::autocast::is_autocast_available(device) &&
                     at::autocast::is_autocast_enabled(device);
  return casts ? at::autocast::get_autocast_dtype(device) : tensor.scalar_type();
}

/// From LibTorch's default generator, so that seeding or restoring it covers our masks too.
inline std::int64_t draw_seed() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  return static_cast<std::int64_t>(generator.get<at::CPUGeneratorImpl>()->random64());
}

inline at::Tensor dense(const at::Tensor& tensor) { return tensor.resolve_neg().contiguous(); }

/// One chunk of contiguous tensors that have the same size and type.
struct Piece {
  kernels::Dtype dtype;
  std::int64_t chunk;
  std::int64_t size;

  [[nodiscard]] void* of(const at::Tensor& tensor) const {
    return static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr())) +
           chunk * kernels::kChunkSize * tensor.element_size();
  }
};

/// Calls `body(piece)` for each chunk of `x`, on all threads.
void over_pieces(const at::Tensor& x, const auto& body) {
  const kernels::Dtype dtype = dtype_of(x);
  kernels::cpu::share_out(
      libtorch_threads(), kernels::chunks_in(x.numel()), 2,
      [&](std::int64_t begin, std::int64_t end) {
        for (std::int64_t chunk = begin; chunk < end; ++chunk) {
          body(Piece{dtype, chunk,
                     std::min(kernels::kChunkSize, x.numel() - chunk * kernels::kChunkSize)});
        }
      });
}

}  // namespace ampengine::detail
