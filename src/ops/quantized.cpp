#include "ampengine/ops/quantized.h"

#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/embedding.h>

#include <atomic>

#include "hooks/dispatch.h"
#include "ops/arguments.h"
#include "ops/kernel_op.h"
#include "runtime/quantized_data.h"

namespace ampengine {
namespace {

using detail::require;
using kernels::cpu::bytes_in_group;
using kernels::cpu::kQuantizedGroup;

std::int64_t groups_in(std::int64_t columns) { return (columns - 1) / kQuantizedGroup + 1; }

}  // namespace

const at::Tensor& detail::checked_data(const char* call, const QuantizedWeight& weight) {
  const at::Tensor& data = weight.data();
  require(data.defined(), call, ": a quantized weight's data is an undefined tensor");
  require(is_quantized(data), call, ": a quantized weight's data has type ", data.scalar_type(),
          "; it must stay Byte, so move its module with to(device) alone");
  require(weight.columns() > 0 && weight.columns() <= INT_MAX && data.layout() == at::kStrided &&
              data.dim() == 3 && data.size(0) > 0 && data.size(1) == groups_in(weight.columns()) &&
              data.size(2) == bytes_in_group(bits_of(data)) && data.is_contiguous(),
          call, ": data of shape ", data.sizes(),
          " is not the contiguous data() of a quantized weight with ", weight.columns(),
          " columns");
  return data;
}

QuantizedWeight::QuantizedWeight(at::Tensor data, std::int64_t columns)
    : data_(std::move(data)), columns_(columns) {
  detail::checked_data("QuantizedWeight", *this);
}

int QuantizedWeight::bits() const { return detail::bits_of(data_); }

at::Tensor QuantizedWeight::dequantize() const {
  const detail::NoAutocast no_autocast;
  detail::note_reads(data_);
  return detail::dequantized(detail::checked_data("dequantize", *this), columns_, at::kFloat);
}

QuantizedWeight quantize(const at::Tensor& weight, int bits) {
  constexpr const char* kCall = "quantize";
  detail::require_floating(kCall, "weight", weight);
  require(bits == 8 || bits == 4, kCall, ": bits is ", bits, "; it must be 8 or 4");
  require(weight.dim() == 2 && weight.numel() > 0 && weight.layout() == at::kStrided, kCall,
          ": weight is ", weight.layout(), " ", weight.sizes(),
          "; it must be a dense matrix with values");
  require(!weight.requires_grad(), kCall,
          ": the weight needs a gradient, which a quantized one cannot get; freeze it with "
          "set_requires_grad(false)");
  const detail::NoAutocast no_autocast;
  const std::int64_t groups = groups_in(weight.size(1));
  const std::int64_t bytes = bytes_in_group(bits);
  const at::Tensor data = detail::empty_output({weight.size(0), groups, bytes}, at::kByte);
  // A few rows at a time, so that the weight never exists whole in fp32.
  const std::int64_t step = 1 + detail::kSliceElements / weight.size(1);
  for (std::int64_t row = 0; row < weight.size(0); row += step) {
    const at::Tensor rows = weight.slice(0, row, row + step).to(at::kCPU, at::kFloat);
    const std::int64_t missing = groups * kQuantizedGroup - weight.size(1);
    const at::Tensor padded =
        detail::dense(missing == 0 ? rows : at::constant_pad_nd(rows, {0, missing}));
    const auto* const from = padded.const_data_ptr<float>();
    auto* const to = data.mutable_data_ptr<std::uint8_t>() + row * groups * bytes;
    constexpr std::int64_t kGroupsForAThread = 64;
    std::atomic<bool> fits = true;
    const auto encode = [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end; ++i) {
        if (!kernels::cpu::quantize_group(from + i * kQuantizedGroup, bits, to + i * bytes))
          fits = false;
      }
    };
    kernels::cpu::share_out(detail::libtorch_threads(), rows.size(0) * groups, kGroupsForAThread,
                            encode);
    if (fits) continue;
    require(false, kCall, ": the weight holds a value of magnitude ",
            rows.abs().max().item<float>(), "; all must be finite, and below 1e38");
  }
  return {data.to(weight.device()), weight.size(1)};
}

at::Tensor embedding(const QuantizedWeight& weight, const at::Tensor& indices) {
  const at::Tensor& data = detail::checked_data("embedding", weight);
  require(indices.defined(), "embedding: indices is an undefined tensor");
  if (detail::needs_stock_operators(indices)) return at::embedding(weight.dequantize(), indices);
  const detail::NoAutocast no_autocast;
  at::Tensor rows =
      detail::dequantized(data.index_select(0, indices.flatten()), weight.columns(), at::kFloat);
  if (indices.dim() == 1) return rows;
  at::DimVector shape(indices.sizes());
  shape.push_back(weight.columns());
  return at::_unsafe_view(rows, shape);
}

}  // namespace ampengine
