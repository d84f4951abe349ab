// Takes the place of ampengine's .cu files, and watches its steps.
#include <c10/cuda/CUDAStream.h>
#include <c10/util/env.h>
#include <dlfcn.h>

#include <algorithm>

#include "ampengine/amp/amp_optimizer.h"
#include "ampengine/optim/fused.h"
#include "cuda/stand_in/device.h"
#include "diagnostics/recording.h"
#include "kernels/cuda/block_team.h"
#include "kernels/cuda/cuda_backend.h"
#include "optim/param_groups.h"
#include "support/host_grid.h"

namespace ampengine {
namespace {

void queue_kernel(kernels::Stream given, const stand_in::Work& kernel) {
  auto* stream = static_cast<cudaStream_t>(given);
  TORCH_CHECK(stream == c10::cuda::getCurrentCUDAStream().stream(),
              "stand-in: a kernel was launched on another stream than the current one");
  stand_in::Locked()->enqueue(stream, [=] { stand_in::Device::get().memory.while_open(kernel); });
}

struct StandInLauncher {
  static constexpr const char* kName = "CUDA on a stand-in for a GPU";

  template <class Kernel>
  static void launch(const Kernel& kernel, std::int64_t blocks, kernels::Stream stream) {
    queue_kernel(stream, [=] { test::HostLauncher::launch(kernel, blocks, nullptr); });
  }
};

/// The steps for which the docs promise that the host does not wait.
bool must_not_wait(const torch::optim::Optimizer& optimizer) {
  if (c10::utils::has_env("AMPENGINE_TEST_MAY_WAIT")) return false;         // see `StepMayWait`
  if (c10::utils::has_env("PYTORCH_NO_CUDA_MEMORY_CACHING")) return false;  // each free then waits
  const std::vector<at::Tensor> parameters = detail::all_parameters(optimizer);
  const auto with_the_first = [&](const at::Tensor& parameter) {
    return parameter.is_cuda() && parameter.device() == parameters.front().device();
  };
  return dynamic_cast<const detail::FusedOptimizer*>(&optimizer) != nullptr &&
         std::ranges::all_of(parameters, with_the_first) && !detail::Recording::current();
}

/// Calls the library's own function of that mangled name.
template <class Result, class... Arguments>
Result watched(const torch::optim::Optimizer& optimizer, const char* name, Arguments... arguments) {
  using stand_in::Device;
  void* original = dlsym(RTLD_NEXT, name);
  TORCH_CHECK(original != nullptr, "stand-in: the library has no ", name);
  const std::int64_t waits = Device::waits;
  const std::int64_t histograms = Device::histograms;
  Result result = reinterpret_cast<Result (*)(Arguments...)>(original)(std::move(arguments)...);
  const bool sampled = Device::histograms != histograms;
  TORCH_CHECK(Device::waits == waits || sampled || !must_not_wait(optimizer),
              "stand-in: the host waited for the device inside step()");
  return result;
}

}  // namespace

const kernels::Backend& kernels::cuda::backend() {
  static const GridBackend<StandInLauncher> instance;
  return instance;
}

void kernels::cuda::run_rows(const AnyRowKernel& any, Stream stream) {
  visit_typed(any, [&](const auto& kernel) {
    queue_kernel(stream, [=] {
      for (std::int64_t item = kernel.rows.items(); item-- > 0;)
        kernel(BlockTeam{.member = 0, .size = 1, .aligned = kernel.aligned()}, item);
    });
  });
}

int kernels::cuda::architecture() { return 90; }

std::uint64_t kernels::cuda::capture_id(Stream stream) {
  const auto graph = stand_in::Locked()->capture_of(static_cast<cudaStream_t>(stream));
  return graph ? graph->id : 0;
}

StepResult AMPOptimizer::step() {
  return watched<StepResult>(inner(), "_ZN9ampengine12AMPOptimizer4stepEv", this);
}

StepResult AMPOptimizer::flush() {
  return watched<StepResult>(inner(), "_ZN9ampengine12AMPOptimizer5flushEv", this);
}

StepResult GradScaler::step(const detail::OptimizerRef& optimizer) {
  return watched<StepResult>(
      *optimizer, "_ZN9ampengine10GradScaler4stepERKNS_6detail12OptimizerRefE", this, &optimizer);
}

at::Tensor detail::FusedOptimizer::step(LossClosure closure) {
  const c10::AutoGradMode enable_grad(true);
  at::Tensor loss = closure ? closure() : at::Tensor();  // the user's code may wait
  watched<at::Tensor>(*this,
                      "_ZN9ampengine6detail14FusedOptimizer4stepESt8functionIFN2at6TensorEvEE",
                      this, LossClosure());
  return loss;
}

}  // namespace ampengine
