// Which kernels serve a device.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "kernels/backend.h"
#include "kernels/cpu/instruction_set.h"
#include "kernels/cpu/threads.h"

namespace ampengine::detail {

/// The optimizer's kernels for a device. Null if it has none, and ATen operators must do the work.
const kernels::Backend* backend_for(c10::Device device);
/// Like `backend_for`, but never null: without kernels, the few scalars of a step are on the host.
const kernels::Backend& backend_or_host(c10::Device device);

/// AMPENGINE_CPU_16BIT. "widen": work as on a processor without a 16-bit unit, with our own
/// matmuls. "native": leave all matmuls to LibTorch.
enum class Forced16Bit : std::uint8_t { kNo, kWiden, kNative };
Forced16Bit forced_16_bit_mode();
/// For the tests: whether anything since the last call could have gone otherwise in another mode.
bool take_use_of_16_bit_mode();

/// The fastest that this processor supports, or the one that AMPENGINE_CPU_KERNELS names.
const kernels::cpu::InstructionSet& cpu_instruction_set();
kernels::cpu::Threads libtorch_threads();

/// True under `jit` tracing, and for a tensor with a forward-mode gradient. Both work only through
/// LibTorch's own operators.
bool needs_stock_operators(const at::Tensor& tensor);
/// Whether the CPU kernels of the layers can take this tensor: strided, fp32, fp16 or bf16, and
/// without that need.
bool is_ordinary_cpu_tensor(const at::Tensor& tensor);
/// Like `is_ordinary_cpu_tensor`, but also true on a GPU that runs our kernels.
bool is_ordinary_tensor(const at::Tensor& tensor);

/// Runs a layer's kernel on all of LibTorch's threads, or queues it on the GPU's current stream.
void run_rows(const kernels::AnyRowKernel& kernel, c10::Device device);

/// For tests: CPU tensors get this back end (null means the ATen fallback) until a call with
/// `std::nullopt`. The layers and the matmul get `set`, if there is one.
void override_cpu_backend(std::optional<const kernels::Backend*> backend,
                          const kernels::cpu::InstructionSet* set = nullptr);

// In a build without CUDA these give null or 0, or do nothing.
/// That of our kernels on this GPU, such as 80 for an A100. It is 0 if none can run there.
int cuda_architecture(c10::Device device);
const kernels::Backend* cuda_backend(c10::Device device);
void run_rows_on_gpu(const kernels::AnyRowKernel& kernel, c10::Device device);
kernels::Stream current_stream(c10::Device device);
/// Tells apart the CUDA graph captures of the device's current stream. 0: it is not being captured.
std::uint64_t capture_id(c10::Device device);

inline bool is_capturing(c10::Device device) { return capture_id(device) != 0; }

}  // namespace ampengine::detail
