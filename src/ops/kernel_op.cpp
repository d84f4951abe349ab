#include "ops/kernel_op.h"

#include <ATen/EmptyTensor.h>
#include <torch/csrc/autograd/autograd.h>

#include "hooks/allocations.h"
#include "hooks/dispatch.h"

namespace ampengine::detail {

at::Tensor empty_output(at::IntArrayRef sizes, c10::ScalarType type, at::MemoryFormat format) {
  use_huge_pages();
  return at::detail::empty_cpu(sizes, type, /*pin_memory=*/false, format);
}

at::Tensor empty_output(at::IntArrayRef sizes, at::IntArrayRef strides, c10::ScalarType type) {
  use_huge_pages();
  return at::detail::empty_strided_cpu(sizes, strides, type);
}

at::Tensor empty_beside(const at::Tensor& other, at::IntArrayRef sizes, c10::ScalarType type) {
  return other.is_cpu() ? empty_output(sizes, type) : other.new_empty(sizes, type);
}

std::int64_t rows_in_partial_sum(std::int64_t rows, std::int64_t width) {
  constexpr std::int64_t kFewestRows = 32;
  constexpr std::int64_t kMostParts = 128;
  return std::max({kFewestRows, (rows + kMostParts - 1) / kMostParts, kernels::kChunkSize / width});
}

at::Tensor sum_of_rows(const at::Tensor& matrix) {
  const at::Tensor rows = with_dense_rows(matrix);
  const std::int64_t count = rows.size(0);
  const std::int64_t width = rows.size(1);
  const std::int64_t step = rows_in_partial_sum(count, width);
  const std::int64_t parts = (count + step - 1) / step;
  at::Tensor sums =
      parts == 1 ? empty_output({width}, at::kFloat) : empty_output({parts, width}, at::kFloat);
  auto* from = address_of<std::byte>(rows);
  auto* to = sums.mutable_data_ptr<float>();
  kernels::cpu::share_out(libtorch_threads(), parts, 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      std::fill_n(to + i * width, width, 0.0F);
      cpu_instruction_set().add_rows(
          {from + i * step * rows.stride(0) * rows.element_size(), dtype_of(rows)},
          std::min(step, count - i * step), rows.stride(0), to + i * width, width);
    }
  });
  return parts == 1 ? sums : sum_of_rows(sums);
}

std::vector<at::Tensor> differentiate(std::vector<at::Tensor> inputs, const at::Tensor& grad_output,
                                      PlainForm plain_form) {
  const NoAutocast no_autocast;
  const bool create_graph = at::GradMode::is_enabled();
  const c10::AutoGradMode enable_grad(true);
  std::vector<at::Tensor> wanted;
  for (at::Tensor& input : inputs) {
    if (!input.defined()) continue;
    // The alias keeps the inputs apart where they are one tensor, or made from each other.
    input = at::alias(input.to(at::kFloat));
    if (input.requires_grad()) wanted.push_back(input);
  }
  std::vector<at::Tensor> result(inputs.size());
  if (wanted.empty()) return result;
  const std::vector<at::Tensor> grads = torch::autograd::grad(
      {plain_form(inputs)}, wanted, {grad_output.to(at::kFloat)}, create_graph, create_graph);
  for (std::size_t i = 0, next = 0; i < inputs.size(); ++i) {
    if (inputs[i].defined() && inputs[i].requires_grad()) result[i] = grads[next++];
  }
  return result;
}

}  // namespace ampengine::detail
