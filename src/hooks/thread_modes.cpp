#include "hooks/thread_modes.h"

#include <torch/csrc/jit/frontend/tracer.h>
#include <torch/optim/optimizer.h>

#include "base/require.h"

namespace ampengine::detail {
namespace {

bool has_inference_parameters(const torch::optim::Optimizer& optimizer) {
  for (const auto& group : optimizer.param_groups()) {
    if (!group.params().empty()) return group.params().front().is_inference();
  }
  return false;
}

}  // namespace

void refuse_tracing(const char* call) {
  require<std::logic_error>(!torch::jit::tracer::isTracing(), call,
                            ": called under jit tracing, which cannot record it; trace only the "
                            "model's forward");
}

OrdinaryThread::OrdinaryThread(const torch::optim::Optimizer& optimizer)
    : OrdinaryThread(!has_inference_parameters(optimizer)) {}

OrdinaryThread::OrdinaryThread(bool leave_inference)
    : trace_(torch::jit::tracer::getTracingState()) {
  if (trace_) torch::jit::tracer::setTracingState(nullptr);
  if (c10::InferenceMode::is_enabled()) {
    if (!leave_inference) return;
    const bool with_gradients = c10::GradMode::is_enabled();
    outside_inference_.emplace(false);  // which also turns gradients on
    grad_mode_.emplace(with_gradients);
  }
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const c10::DispatchKeySet without =
      keys.excluded_ - c10::autograd_dispatch_keyset_with_ADInplaceOrView;
  if (without != keys.excluded_) with_autograd_.emplace(keys.included_, without);
}

OrdinaryThread::~OrdinaryThread() {
  with_autograd_.reset();
  grad_mode_.reset();
  outside_inference_.reset();
  if (trace_) torch::jit::tracer::setTracingState(trace_);
}

}  // namespace ampengine::detail
