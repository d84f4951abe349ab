#include "runtime/devices.h"

#include <ATen/Parallel.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/util/env.h>
#include <torch/csrc/jit/frontend/tracer.h>

#include <atomic>
#include <string>

#include "base/require.h"
#include "kernels/cpu/backend.h"

namespace ampengine::detail {
namespace {

std::optional<const kernels::Backend*> backend_override;
const kernels::cpu::InstructionSet* set_override = nullptr;

const kernels::cpu::InstructionSet& choose_instruction_set() {
  const std::string wanted = c10::utils::get_env("AMPENGINE_CPU_KERNELS").value_or("");
  std::string names;
  for (const auto* set : kernels::cpu::supported_instruction_sets()) {
    const bool shunned = set->bf16 != nullptr && forced_16_bit_mode() == Forced16Bit::kWiden;
    if (wanted.empty() ? !shunned : wanted == set->name) return *set;
    names += c10::str(names.empty() ? "" : ", ", set->name);
  }
  throw std::invalid_argument(c10::str("ampengine: AMPENGINE_CPU_KERNELS is \"", wanted,
                                       "\"; this processor runs ", names));
}

const kernels::cpu::InstructionSet& chosen_set() {
  static const kernels::cpu::InstructionSet& set = choose_instruction_set();
  return set;
}

void run_copies(int copies, void (*work)(const void*, int), const void* context) {
  at::parallel_for(0, copies, 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) work(context, static_cast<int>(i));
  });
}

std::atomic<bool> mode_was_used = false;

/// It reads first, so that threads which come here often do not fight over the cache line.
void note_use_of_mode() {
  if (!mode_was_used.load(std::memory_order_relaxed)) mode_was_used = true;
}

}  // namespace

bool take_use_of_16_bit_mode() { return mode_was_used.exchange(false); }

Forced16Bit forced_16_bit_mode() {
  note_use_of_mode();
  static const Forced16Bit mode = [] {
    const std::string wanted = c10::utils::get_env("AMPENGINE_CPU_16BIT").value_or("");
    if (wanted.empty()) return Forced16Bit::kNo;
    require(wanted == "widen" || wanted == "native", "ampengine: AMPENGINE_CPU_16BIT is \"", wanted,
            "\"; choose widen or native");
    return wanted == "widen" ? Forced16Bit::kWiden : Forced16Bit::kNative;
  }();
  return mode;
}

const kernels::cpu::InstructionSet& cpu_instruction_set() {
  note_use_of_mode();  // "widen" passes over the set with a bf16 unit
  return set_override != nullptr ? *set_override : chosen_set();
}

kernels::cpu::Threads libtorch_threads() {
  return {.count = at::get_num_threads, .run = run_copies};
}

const kernels::Backend* backend_for(c10::Device device) {
  if (device.is_cuda()) return cuda_backend(device);
  if (!device.is_cpu()) return nullptr;
  // Never destroyed, here and below: a global object's destructor may still step or save.
  static const auto* backend = new kernels::cpu::CpuBackend(chosen_set(), libtorch_threads());
  return backend_override.value_or(backend);
}

const kernels::Backend& backend_or_host(c10::Device device) {
  static const auto* host =
      new kernels::cpu::CpuBackend(kernels::cpu::kPortable, libtorch_threads());
  const kernels::Backend* backend = backend_for(device);
  return backend != nullptr ? *backend : *host;
}

bool needs_stock_operators(const at::Tensor& tensor) {
  return torch::jit::tracer::isTracing() ||
         (tensor.defined() && tensor._fw_grad(/*level=*/0).defined());
}

bool is_ordinary_tensor(const at::Tensor& tensor) {
  const c10::ScalarType type = tensor.scalar_type();
  return tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !at::isTensorSubclassLike(tensor) && !tensor._is_zerotensor() &&
         !needs_stock_operators(tensor) &&
         (type == at::kFloat || type == at::kHalf || type == at::kBFloat16) &&
         backend_for(tensor.device()) != nullptr;
}

bool is_ordinary_cpu_tensor(const at::Tensor& tensor) {
  return tensor.is_cpu() && is_ordinary_tensor(tensor);
}

void run_rows(const kernels::AnyRowKernel& kernel, c10::Device device) {
  const kernels::Rows rows = std::visit([](const auto& each) { return each.rows; }, kernel);
  TORCH_INTERNAL_ASSERT(rows.dtype != kernels::Dtype::kF64 && backend_for(device) != nullptr);
  require(rows.count <= kernels::kMostRows, "ampengine: a layer's input has ", rows.count,
          " rows; it may have ", kernels::kMostRows);
  if (device.is_cuda()) return run_rows_on_gpu(kernel, device);
  const kernels::cpu::InstructionSet& set = cpu_instruction_set();
  kernels::cpu::share_out(
      libtorch_threads(), rows.items(),
      1 + (kernels::kChunkSize - 1) / (rows.width * rows.per_item),
      [&](std::int64_t begin, std::int64_t end) { set.run_rows(kernel, begin, end); });
}

void override_cpu_backend(std::optional<const kernels::Backend*> backend,
                          const kernels::cpu::InstructionSet* set) {
  backend_override = backend;
  set_override = set;
}

}  // namespace ampengine::detail
