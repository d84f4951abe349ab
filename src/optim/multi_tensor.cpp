#include "ampengine/optim/multi_tensor.h"

#include <ATen/MemoryOverlap.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>

#include "base/require.h"
#include "hooks/thread_modes.h"
#include "optim/param_groups.h"
#include "optim/param_table.h"
#include "runtime/devices.h"

namespace ampengine {
namespace detail {
namespace {

constexpr const char* kApplyCall = "multi_tensor_apply";

void require_dense(const at::Tensor& tensor, bool written, const char* call) {
  require(tensor.defined() && tensor.layout() == at::kStrided, call,
          ": a tensor is undefined or sparse; pass dense ones");
  require(!written || at::has_internal_overlap(tensor) != at::MemOverlap::Yes, call,
          ": a tensor to write is an expanded view; clone it");
}

void require_apart(const StepTensors& written, const char* call) {
  require(overlapping(written.params, &ParamTensors::grad).empty(), call,
          ": two tensors to write share memory; list it once");
}

/// Adds the tensor to `list`, or a copy of it in the order of the dense tensor `model`.
at::Tensor add_tensor(StepTensors& list, const at::Tensor& tensor, const at::Tensor& model) {
  at::Tensor dense =
      laid_out_like(model, tensor.is_conj() ? tensor.resolve_conj() : tensor, tensor.scalar_type());
  if (!dense.is_same(tensor)) list.dense_copies.emplace_back(tensor, dense);
  list.params.push_back({.grad = dense});
  return dense;
}

StepTensors dense_list(const std::vector<at::Tensor>& tensors, bool written, const char* call) {
  StepTensors list;
  for (const at::Tensor& tensor : unique_tensors(tensors, call)) {
    require_dense(tensor, written, call);
    require(kernel_dtype(tensor.scalar_type()).has_value(), call, ": a tensor has type ",
            tensor.scalar_type(), "; fp32, fp16, bf16 and fp64 are supported");
    add_tensor(list, tensor, as_plain(tensor));
  }
  return list;
}

void check_lists(const std::vector<ApplyList>& lists) {
  const std::vector<at::Tensor>& first = *lists.front().tensors;
  for (std::size_t list = 0; list < lists.size(); ++list) {
    const std::vector<at::Tensor>& tensors = *lists[list].tensors;
    require(tensors.size() == first.size(), kApplyCall, ": list ", list, " has ", tensors.size(),
            " tensors, and list 0 has ", first.size());
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const at::Tensor& tensor = tensors[i];
      require_dense(tensor, lists[list].written, kApplyCall);
      require(tensor.scalar_type() == lists[list].type && tensor.sizes() == first[i].sizes() &&
                  tensor.device() == first[0].device(),
              kApplyCall, ": tensor ", i, " of list ", list, " is ", tensor.scalar_type(), " ",
              tensor.sizes(), " on ", tensor.device(), "; it must be ", lists[list].type, " ",
              first[i].sizes(), " on ", first[0].device());
    }
  }
}

}  // namespace

void apply_to_lists(const std::vector<ApplyList>& lists, const ApplyKernels& user) {
  refuse_tracing(kApplyCall);
  check_lists(lists);
  const std::vector<at::Tensor>& first = *lists.front().tensors;
  if (first.empty()) return;
  const c10::Device device = first.front().device();
  require(device.is_cpu() || (device.is_cuda() && user.on_cuda), kApplyCall,
          ": the tensors are on ", device,
          "; use the CPU or, for CUDA, make the call from a .cu file");
  require(device.is_cpu() || backend_for(device) != nullptr, kApplyCall,
          ": this ampengine has no CUDA kernels for ", device, "; build it with nvcc");

  const c10::NoGradGuard no_grad;
  StepTensors written;
  StepTensors read;
  std::vector<std::int64_t> rows;
  for (std::size_t i = 0; i < first.size(); ++i) {
    const at::Tensor model = as_plain(first[i]);
    const auto dense = c10::fmap(lists, [&](const ApplyList& list) {
      at::Tensor tensor = add_tensor(list.written ? written : read, (*list.tensors)[i], model);
      if (list.written) static_cast<void>(tensor.mutable_data_ptr());  // copies a lazy clone
      return tensor;
    });
    for (std::int64_t chunk = 0; chunk < kernels::chunks_in(model.numel()); ++chunk) {
      const kernels::Span span = kernels::span_of({.size = model.numel()}, chunk);
      rows.push_back(span.length);
      for (const at::Tensor& tensor : dense)
        rows.push_back(reinterpret_cast<std::intptr_t>(tensor.const_data_ptr()) +
                       span.offset * tensor.element_size());
    }
  }
  require_apart(written, kApplyCall);
  if (rows.empty()) return;

  const c10::DeviceGuard guard(device);
  require<std::logic_error>(!is_capturing(device), kApplyCall,
                            ": it cannot be captured in a CUDA graph; call it outside the capture");
  DeviceBuffer buffer(device);
  const ApplyTable table{.rows = buffer.upload(rows),
                         .chunk_count = std::ssize(rows) / (1 + std::ssize(lists))};
  if (device.is_cpu()) {
    kernels::cpu::share_out_in_own_mode(libtorch_threads(), table.chunk_count, 4,
                                        [&](std::int64_t begin, std::int64_t end) {
                                          for (std::int64_t chunk = begin; chunk < end; ++chunk)
                                            user.on_cpu(table, chunk);
                                        });
  } else if (const char* error = user.on_cuda(table, current_stream(device))) {
    throw std::runtime_error(c10::str(kApplyCall, ": CUDA refused the launch: ", error));
  }
  written.finish_writing();
}

}  // namespace detail

void multi_tensor_scale(const std::vector<at::Tensor>& tensors, double factor) {
  detail::refuse_tracing("multi_tensor_scale");
  const c10::NoGradGuard no_grad;
  const detail::StepTensors list =
      detail::dense_list(tensors, /*written=*/true, "multi_tensor_scale");
  detail::require_apart(list, "multi_tensor_scale");
  list.own_gradients();
  detail::ParamTable table;
  table.load(list, factor);
  table.multiply(list);
}

double multi_tensor_l2norm(const std::vector<at::Tensor>& tensors) {
  const detail::OrdinaryThread ordinary;
  const c10::NoGradGuard no_grad;
  detail::StepTensors list = detail::dense_list(tensors, /*written=*/false, "multi_tensor_l2norm");
  detail::ParamTable table;
  if (!table.scan_and_decide(list, {})) return 0;
  return table.read_decision()->get<kernels::StepDecision>().grad_norm;
}

}  // namespace ampengine
