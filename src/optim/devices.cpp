#include "optim/devices.h"

#include <ATen/Parallel.h>
#include <c10/util/env.h>

#include <string>

#include "diagnostics/require.h"
#include "kernels/cpu/cpu_backend.h"

namespace ampengine::detail {
namespace {

std::optional<const kernels::Backend*>& cpu_override() {
  static std::optional<const kernels::Backend*> backend;
  return backend;
}

const kernels::cpu::InstructionSet& choose_instruction_set() {
  const std::string wanted = c10::utils::get_env("AMPENGINE_CPU_KERNELS").value_or("");
  std::string names;
  for (const auto* set : kernels::cpu::supported_instruction_sets()) {
    if (wanted.empty() || wanted == set->name) return *set;
    names += c10::str(names.empty() ? "" : ", ", set->name);
  }
  throw std::invalid_argument(c10::str("ampengine: AMPENGINE_CPU_KERNELS is \"", wanted,
                                       "\"; this processor runs ", names));
}

void run_copies(int copies, void (*work)(const void*), const void* context) {
  at::parallel_for(0, copies, 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) work(context);
  });
}

}  // namespace

const kernels::cpu::InstructionSet& cpu_instruction_set() {
  static const kernels::cpu::InstructionSet& set = choose_instruction_set();
  return set;
}

kernels::cpu::Threads libtorch_threads() {
  return {.count = at::get_num_threads, .run = run_copies};
}

const kernels::Backend* backend_for(c10::Device device) {
  if (device.is_cuda()) return cuda_backend(device);
  if (!device.is_cpu()) return nullptr;
  static const kernels::cpu::CpuBackend backend(cpu_instruction_set(), libtorch_threads());
  return cpu_override().value_or(&backend);
}

void override_cpu_backend(std::optional<const kernels::Backend*> backend) {
  cpu_override() = backend;
}

}  // namespace ampengine::detail
