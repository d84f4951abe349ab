// Replaces LibTorch's CUDA kernels with its CPU ones, run on the same memory.
#include <ATen/ATen.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/Sleep.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <set>

#include "cuda/stand_in/cuda_only_operators.h"
#include "cuda/stand_in/device.h"

namespace stand_in {
namespace {

/// The CPU's operators must not meet autograd, autocast or ampengine's own CPU kernels.
class BelowAllModes : c10::impl::ForceDispatchKeyGuard {
 public:
  BelowAllModes()
      : ForceDispatchKeyGuard(c10::default_included_set,
                              c10::default_excluded_set | c10::autocast_dispatch_keyset |
                                  c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}
};

/// A CPU tensor on a CUDA tensor's memory, which it does not keep alive, as a kernel would not.
at::Tensor host_view(const at::Tensor& tensor, bool written) {
  if (tensor.is_sparse()) {
    return at::_sparse_coo_tensor_unsafe(host_view(tensor._indices(), written),
                                         host_view(tensor._values(), written), tensor.sizes(),
                                         tensor.options().device(at::kCPU), tensor.is_coalesced());
  }
  const c10::Storage& storage = tensor.storage();
  void* data = Device::get().memory.host_view(written ? storage.mutable_data() : storage.data());
  at::Tensor view = at::empty({0}, tensor.dtype());
  view.set_(c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(), {data, at::kCPU},
                         c10::GetCPUAllocator(), /*resizable=*/true),
            tensor.storage_offset(), tensor.sizes(), tensor.strides());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

at::Tensor on_device(const at::Tensor& result, c10::Device device) {
  if (result.is_sparse()) {
    return at::_sparse_coo_tensor_unsafe(on_device(result._indices(), device),
                                         on_device(result._values(), device), result.sizes(),
                                         result.options().device(device), result.is_coalesced());
  }
  const at::Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
  at::Tensor own =
      at::empty_strided(dense.sizes(), dense.strides(), dense.options().device(device));
  host_view(own, true).copy_(dense);
  return own;
}

/// The value with `change` applied to each defined tensor in it.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (std::size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

std::vector<at::Tensor> tensors_in(const torch::jit::Stack& values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values)
    map_tensors(value, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

/// Random operators draw from a generator of the CPU's, seeded by the state of the GPU's. Only
/// those that take none borrow the default one, which other threads can see.
void call_on_host(const c10::OperatorHandle& op, torch::jit::Stack& stack, at::Generator gpu) {
  const BelowAllModes below;
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) return op.callBoxed(stack);
  std::uint64_t seed = 0;  // in a capture, whose results only the replays make
  if (!Locked()->capture_of(c10::cuda::getCurrentCUDAStream())) {
    seed = gpu.current_seed() * 0x9e3779b9U + gpu.get_offset();
    gpu.set_offset(gpu.get_offset() + 4);
  }
  if (const auto index = op.schema().argumentIndexWithName("generator")) {
    stack[*index] = at::detail::createCPUGenerator(seed);
    return op.callBoxed(stack);
  }
  at::Generator cpu = at::detail::getDefaultCPUGenerator();
  const at::Tensor state = cpu.get_state();
  cpu.set_current_seed(seed);
  op.callBoxed(stack);
  cpu.set_state(state);
}

/// Whether the real kernel reads a result on the host.
bool waits(const c10::OperatorHandle& op, const std::vector<at::Tensor>& tensors) {
  if (op.schema().name().find("index") == std::string::npos)
    return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
  return std::any_of(tensors.begin() + 1, tensors.end(),
                     [](const at::Tensor& index) { return index.scalar_type() == at::kBool; });
}

c10::Device common_device(const c10::OperatorHandle& op, const std::vector<at::Tensor>& tensors) {
  const auto first = std::ranges::find_if(tensors, &at::Tensor::is_cuda);
  if (first == tensors.end()) return {at::kCUDA, c10::cuda::current_device()};
  const bool indexes =
      op.schema().name() == "aten::index" || op.schema().name() == "aten::_index_put_impl_";
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(
        tensor.device() == first->device() || (tensor.is_cpu() && (tensor.dim() == 0 || indexes)),
        op.schema().name(), ": Expected all tensors to be on the same device, but found ",
        first->device(), " and ", tensor.device());
  }
  return first->device();
}

void run_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const BelowAllModes below;
  const c10::FunctionSchema& schema = op.schema();
  const torch::jit::Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  const c10::Device device = common_device(op, tensors_in(arguments));
  const c10::cuda::CUDAGuard guard(device);
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  if (waits(op, tensors_in(arguments))) C10_CUDA_CHECK(cudaStreamSynchronize(stream));
  if (schema.name() == "aten::bincount") ++Device::histograms;
  const auto graph = Locked()->capture_of(stream);

  at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator(device.index());
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  torch::jit::Stack on_host;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    const bool writes = alias != nullptr && alias->isWrite();
    on_host.push_back(map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      at::Tensor view = tensor.is_cuda() ? host_view(tensor, writes) : tensor;
      if (writes) written.emplace_back(tensor, view);
      if (writes && graph && view.numel() > 0)  // an empty `out` is about to be resized
        graph->undo.emplace_back([view, old = view.clone()] { view.copy_(old); });
      return view;
    }));
    if (arguments[i].isDevice()) on_host.back() = c10::Device(at::kCPU);
    if (arguments[i].isGenerator()) generator = std::exchange(on_host.back(), {}).toGenerator();
  }
  torch::jit::Stack results = on_host;
  call_on_host(op, results, generator);

  for (const auto& [tensor, view] : written) {
    if (tensor.is_sparse()) {
      const at::Tensor changed = on_device(view, device);
      auto* own = static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
      own->raw_resize_(changed.sparse_dim(), changed.dense_dim(), changed.sizes());
      own->set_indices_and_values_unsafe(changed._indices(), changed._values());
      own->set_coalesced(changed.is_coalesced());
    } else if (tensor.sizes() != view.sizes()) {
      host_view(tensor.resize_(view.sizes()), true).copy_(view.clone());
    }
  }
  torch::jit::Stack outputs;
  for (const c10::IValue& value : results) {
    outputs.push_back(map_tensors(value, [&](const at::Tensor& result) {
      for (const auto& [tensor, view] : written) {
        if (view.is_same(result)) return tensor;
      }
      return on_device(result, device);
    }));
  }
  stack->insert(stack->end(), outputs.begin(), outputs.end());

  if (!graph) return Locked()->enqueue(stream, [] {});
  const auto to_fill =
      c10::fmap(tensors_in(outputs), [](auto& out) { return host_view(out, true); });
  Locked()->enqueue(stream, [=] {
    const BelowAllModes below;
    torch::jit::Stack again = on_host;
    call_on_host(op, again, generator);
    const std::vector<at::Tensor> fresh = tensors_in(again);
    for (std::size_t i = 0; i < fresh.size(); ++i) to_fill[i].copy_(fresh[i].clone());
  });
}

/// Between devices LibTorch's own code runs, and decides whether the host waits.
void run_copy(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::Tensor to = torch::jit::peek(*stack, 0, 3).toTensor();
  const at::Tensor from = torch::jit::peek(*stack, 1, 3).toTensor();
  if (to.device() == from.device()) return run_operator(op, stack);
  at::native::copy_(to, from, stack->back().toBool());
  torch::jit::drop(*stack, 2);
}

/// Views, and operators that only allocate, copy or choose, launch no kernel.
bool launches_kernels(const c10::FunctionSchema& schema) {
  static const std::set<std::string> others = {
      "aten::_efficientzerotensor", "aten::_fused_sdp_choice", "aten::_local_scalar_dense",
      "aten::empty", "aten::empty_strided", "aten::is_set_to", "aten::record_stream",
      "aten::resize_", "aten::set_",
      // For sparse tensors.
      "aten::_coalesced_", "aten::_dimI", "aten::_dimV", "aten::_nnz", "aten::dense_dim",
      "aten::sparse_dim", "aten::is_coalesced", "aten::_sparse_coo_tensor_with_dims",
      "aten::_sparse_coo_tensor_with_dims_and_tensors", "aten::copy_sparse_to_sparse_",
      "aten::copy_", "aten::empty_like", "aten::sparse_resize_", "aten::sparse_resize_and_clear_",
      "aten::resize_as_sparse_", "aten::zero_", "aten::zeros"};
  const c10::AliasInfo* alias =
      schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return schema.name().starts_with("aten::") && !others.contains(schema.name()) &&
         (alias == nullptr || alias->isWrite());
}

struct Silence : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

template <auto Function>
torch::CppFunction boxed(c10::DispatchKey key = c10::DispatchKey::CUDA) {
  return torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<Function>());
}

TORCH_LIBRARY_FRAGMENT(aten, library) {
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard overriding_is_meant(&silence);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !launches_kernels(op->schema())) continue;
    for (const auto key : {c10::DispatchKey::CUDA, c10::DispatchKey::SparseCUDA}) {
      if (op->hasKernelForDispatchKey(key))
        library.impl(c10::toString(name).c_str(), boxed<run_operator>(key));
    }
  }
  library.impl("copy_", boxed<run_copy>());
  library.impl("zero_", boxed<run_operator>());
  add_cuda_only_operators(library);
}

}  // namespace
}  // namespace stand_in

/// At about 2 GHz.
void at::cuda::sleep(std::int64_t cycles) {
  const stand_in::Locked device;
  device->queued = {.count = device->queued.count + 1,
                    .not_before = std::max(device->queued.not_before, stand_in::Clock::now()) +
                                  std::chrono::nanoseconds(cycles / 2)};
}
