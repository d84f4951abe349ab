#include "ops/volume.h"

#include <cstring>

#include "kernels/layers/strided_copy.h"
#include "ops/kernel_op.h"

namespace ampengine::detail {

Volume Volume::of(const at::Tensor& tensor) {
  const auto axis = [&](std::int64_t dim) { return Axis{tensor.size(dim), tensor.stride(dim)}; };
  Volume volume{tensor, address_of<std::byte>(tensor), axis(0), {}, axis(1)};
  for (std::int64_t dim = 2; dim < tensor.dim(); ++dim)
    volume.space[3 + dim - tensor.dim()] = axis(dim);
  return volume;
}

Volume Volume::empty(std::int64_t batch, const Triple& sizes, std::int64_t channels,
                     c10::ScalarType type) {
  const std::int64_t row = sizes[2] * channels;
  const std::int64_t plane = sizes[1] * row;
  return of(empty_output({batch, channels, sizes[0], sizes[1], sizes[2]},
                         {sizes[0] * plane, 1, plane, row, channels}, type));
}

kernels::Dtype Volume::dtype() const { return dtype_of(memory); }

bool Volume::is_channels_last() const {
  std::int64_t dense = 1;
  for (const Axis& axis : {channels, space[2], space[1], space[0], batch}) {
    if (axis.size > 1 && axis.stride != dense) return false;
    dense *= axis.size;
  }
  return true;
}

Volume Volume::box(const Triple& first, const Triple& sizes, const Triple& steps) const {
  Volume part = *this;
  for (std::size_t i = 0; i < 3; ++i) {
    part.data += first[i] * space[i].stride * memory.element_size();
    part.space[i] = {sizes[i], space[i].stride * steps[i]};
  }
  return part;
}

Volume Volume::channels_last(c10::ScalarType type) const {
  return memory.scalar_type() == type && is_channels_last() ? *this : padded({}, sizes(), type);
}

Volume Volume::padded(const Triple& before, const Triple& sizes, c10::ScalarType type) const {
  Volume result = empty(batch.size, sizes, channels.size, type);
  const std::int64_t pixel_bytes = channels.size * result.memory.element_size();
  const auto clear = [&](std::int64_t line, std::int64_t begin, std::int64_t end) {
    std::memset(result.data + (line * sizes[2] + begin) * pixel_bytes, 0,
                static_cast<std::size_t>((end - begin) * pixel_bytes));
  };
  const auto is_inside = [&](std::size_t i, std::int64_t at) {
    return at >= before[i] && at < before[i] + space[i].size;
  };
  const auto clear_border = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t line = begin; line < end; ++line) {
      const bool has_values =
          is_inside(0, line / sizes[1] % sizes[0]) && is_inside(1, line % sizes[1]);
      clear(line, 0, before[2]);
      clear(line, before[2] + (has_values ? space[2].size : 0), sizes[2]);
    }
  };
  constexpr std::int64_t kLinesForAThread = 128;
  if (sizes != this->sizes()) {
    kernels::cpu::share_out(libtorch_threads(), batch.size * sizes[0] * sizes[1], kLinesForAThread,
                            clear_border);
  }
  copy_to(result.box(before, this->sizes()));
  return result;
}

void Volume::copy_to(const Volume& target) const {
  const auto pair = [](const Axis& from, const Axis& to) {
    return kernels::cpu::CopyAxis{to.size, from.stride, to.stride};
  };
  std::array axes = {pair(batch, target.batch), pair(space[0], target.space[0]),
                     pair(space[1], target.space[1]), pair(space[2], target.space[2]),
                     pair(channels, target.channels)};
  kernels::cpu::copy_strided(cpu_instruction_set(), libtorch_threads(), {data, dtype()},
                             {target.data, target.dtype()}, axes);
}

}  // namespace ampengine::detail
