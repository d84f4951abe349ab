#include "ops/cpu_op.h"

#include <ATen/EmptyTensor.h>
#include <sys/mman.h>
#include <torch/csrc/autograd/autograd.h>

#include <memory>

#include "hooks/dispatch.h"

namespace ampengine::detail {
namespace {

/// The C library maps a block of 32 MiB or more anew each time, and each 4 KiB of it then costs a
/// page fault. Huge pages take 512 times fewer. It is advice, which the system may ignore.
at::Tensor with_huge_pages(at::Tensor tensor) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = std::size_t{2} << 20U;
  std::size_t bytes = tensor.nbytes();
  void* start = tensor.mutable_data_ptr();
  if (bytes >= 16 * kHugePage && std::align(kHugePage, kHugePage, start, bytes) != nullptr)
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  return tensor;
}

}  // namespace

at::Tensor empty_output(at::IntArrayRef sizes, c10::ScalarType type) {
  return with_huge_pages(at::detail::empty_cpu(sizes, type));
}

at::Tensor empty_output(at::IntArrayRef sizes, at::IntArrayRef strides, c10::ScalarType type) {
  return with_huge_pages(at::detail::empty_strided_cpu(sizes, strides, type));
}

at::Tensor sum_over_rows(std::int64_t rows, std::int64_t width, SumOfSomeRows sum) {
  constexpr std::int64_t kFewestRows = 32;
  constexpr std::int64_t kMostChunks = 128;
  const std::int64_t step =
      std::max({kFewestRows, (rows + kMostChunks - 1) / kMostChunks, kernels::kChunkSize / width});
  const std::int64_t chunks = (rows + step - 1) / step;
  const at::Tensor partials = empty_output({chunks, width}, at::kFloat);
  auto* partial = partials.mutable_data_ptr<float>();
  kernels::cpu::share_out(libtorch_threads(), chunks, 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      std::fill_n(partial + i * width, width, 0.0F);
      sum(i * step, std::min(rows, (i + 1) * step), partial + i * width);
    }
  });
  at::Tensor total = empty_output({width}, at::kFloat);
  std::fill_n(total.mutable_data_ptr<float>(), width, 0.0F);
  cpu_instruction_set().add_rows({partial, kernels::Dtype::kF32}, chunks, width,
                                 total.mutable_data_ptr<float>(), width);
  return total;
}

at::Tensor sum_of_rows(const at::Tensor& matrix) {
  const at::Tensor rows = with_dense_rows(matrix);
  auto* data = static_cast<std::byte*>(address_of(rows));
  return sum_over_rows(rows.size(0), rows.size(1),
                       [&](std::int64_t begin, std::int64_t end, float* sums) {
                         cpu_instruction_set().add_rows(
                             {data + begin * rows.stride(0) * rows.element_size(), dtype_of(rows)},
                             end - begin, rows.stride(0), sums, rows.size(1));
                       });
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
