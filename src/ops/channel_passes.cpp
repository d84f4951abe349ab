#include "ops/channel_passes.h"

#include "kernels/gemm/blocking.h"
#include "ops/kernel_op.h"

namespace ampengine::detail {

using kernels::cpu::ChannelBlock;
using kernels::cpu::divide_up;

ChannelPasses::ChannelPasses(const at::Tensor& input, bool per_sample)
    // These are the formats of the results of LibTorch's batch and group norms.
    : format_(input.is_contiguous() && !per_sample ? at::MemoryFormat::Contiguous
                                                   : input.suggest_memory_format()),
      x_(laid_out(input)),
      segments_(per_sample ? input.size(0) : 1),
      channels_(input.size(1)),
      length_(format_ == at::MemoryFormat::Contiguous ? input.numel() / input.size(0) / channels_
                                                      : 1),
      rows_(input.numel() / (segments_ * channels_ * length_)),
      rows_in_part_(std::min(rows_, length_ == 1 ? 64 : divide_up(512, length_))),
      parts_(divide_up(rows_, rows_in_part_)) {}

at::Tensor ChannelPasses::laid_out(const at::Tensor& tensor) const {
  return tensor.resolve_neg().contiguous(format_);
}

float ChannelPasses::first_value(std::size_t slot) const {
  const auto number = static_cast<std::int64_t>(slot);
  const std::int64_t at = (number / channels_ * rows_ * channels_ + number % channels_) * length_;
  return x_.scalar_type() == at::kHalf ? static_cast<float>(x_.const_data_ptr<at::Half>()[at])
                                       : static_cast<float>(x_.const_data_ptr<at::BFloat16>()[at]);
}

void ChannelPasses::over_blocks(std::span<const float> centres, const at::Tensor& grad,
                                const auto& body) const {
  constexpr std::int64_t kBlockValues = 1 << 14;
  const std::int64_t width = std::min(channels_, divide_up(kBlockValues, rows_in_part_ * length_));
  const std::int64_t ranges = divide_up(channels_, width);
  auto* const x = address_of<std::byte>(x_);
  auto* const gradient = address_of<std::byte>(grad);
  const kernels::Dtype dtype = dtype_of(x_);
  const auto some = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      const std::int64_t channel = i % ranges * width;
      const std::int64_t part = i / ranges % parts_;
      const std::int64_t segment = i / ranges / parts_;
      const std::int64_t row = part * rows_in_part_;
      const Place place{.slot = segment * channels_ + channel,
                        .part = part,
                        .offset = 2 * ((segment * rows_ + row) * channels_ + channel) * length_};
      body(ChannelBlock{.dtype = dtype,
                        .x = x + place.offset,
                        .grad = gradient != nullptr ? gradient + place.offset : nullptr,
                        .rows = std::min(rows_in_part_, rows_ - row),
                        .row_stride = channels_ * length_,
                        .channels = std::min(width, channels_ - channel),
                        .length = length_,
                        .centres = centres.data() + place.slot},
           place);
    }
  };
  kernels::cpu::share_out(libtorch_threads(), segments_ * parts_ * ranges,
                          divide_up(kBlockValues, width * rows_in_part_ * length_), some);
}

ChannelPasses::Sums ChannelPasses::sums(std::span<const float> centres,
                                        const at::Tensor& grad) const {
  // (parts, 2, slots)
  const auto count = static_cast<std::int64_t>(slots());
  const at::Tensor memory = empty_output({parts_, 2, count}, at::kDouble);
  auto* const partial = memory.mutable_data_ptr<double>();
  over_blocks(centres, grad, [&](const ChannelBlock& block, const Place& place) {
    double* const to = partial + 2 * place.part * count + place.slot;
    cpu_instruction_set().channel_sums(block, to, to + count);
  });
  Sums total{{partial, partial + count}, {partial + count, partial + 2 * count}};
  for (std::int64_t part = 1; part < parts_; ++part) {
    const double* const from = partial + 2 * part * count;
    for (std::int64_t slot = 0; slot < count; ++slot) {
      total.of_g[slot] += from[slot];
      total.of_gd[slot] += from[count + slot];
    }
  }
  return total;
}

at::Tensor ChannelPasses::apply(std::span<const float> centres,
                                const kernels::cpu::ChannelFactors& factors,
                                const at::Tensor& grad) const {
  at::Tensor out = empty_output(x_.sizes(), x_.scalar_type(), format_);
  auto* const to = address_of<std::byte>(out);
  over_blocks(centres, grad, [&](const ChannelBlock& block, const Place& place) {
    cpu_instruction_set().channel_apply(
        block,
        {factors.of_input + place.slot, factors.of_grad + (grad.defined() ? place.slot : 0),
         factors.offset + place.slot},
        to + place.offset);
  });
  return out;
}

}  // namespace ampengine::detail
