// LibTorch's modes of a thread that change what an operator does, besides autocast and no-grad.
// Tested on LibTorch 2.11 and 2.16.
#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <memory>
#include <optional>

namespace torch::jit::tracer {
struct TracingState;
}
namespace torch::optim {
class Optimizer;
}

namespace ampengine::detail {

/// For a call whose kernels a `jit` trace would leave out. Throws `std::logic_error`.
void refuse_tracing(const char* call);

/// Suspends `InferenceMode` and `jit` tracing, for a call that makes tensors to keep. Under the
/// first they could never be updated outside it, and the second would record them as empty. It also
/// suspends `AutoDispatchBelowAutograd` and its kin, under which writes are not counted.
class OrdinaryThread {
 public:
  OrdinaryThread() : OrdinaryThread(/*leave_inference=*/true) {}
  /// Stays in `InferenceMode` if the parameters were made there, as only there can they change.
  explicit OrdinaryThread(const torch::optim::Optimizer& optimizer);
  ~OrdinaryThread();
  OrdinaryThread(const OrdinaryThread&) = delete;
  OrdinaryThread& operator=(const OrdinaryThread&) = delete;

 private:
  explicit OrdinaryThread(bool leave_inference);

  std::shared_ptr<torch::jit::tracer::TracingState> trace_;
  std::optional<c10::InferenceMode> outside_inference_;
  std::optional<c10::AutoGradMode> grad_mode_;
  std::optional<c10::impl::ForceDispatchKeyGuard> with_autograd_;
};

/// Opens a call that changes gradients or weights: it refuses tracing, and is then as above.
class TrainingCall {
 public:
  TrainingCall(const char* call, const torch::optim::Optimizer& optimizer) {
    refuse_tracing(call);
    ordinary_.emplace(optimizer);
  }

 private:
  std::optional<OrdinaryThread> ordinary_;
};

}  // namespace ampengine::detail
