#pragma once

#include <optional>
#include <tuple>
#include <utility>

#include "ampengine/amp/amp_criterion.h"
#include "ampengine/amp/amp_model.h"
#include "ampengine/amp/amp_optimizer.h"

namespace ampengine {

/// Wraps a model, its optimizer and its loss for mixed-precision training. No parameter changes
/// type, so the originals stay usable.
///
/// `model`: a module holder, a `shared_ptr` or a `torch::jit::Module`. `optimizer`: any LibTorch
/// optimizer, by `shared_ptr` or by a reference that outlives the result. `criterion`: as `model`,
/// or any callable. `dtype`: `kFloat16`, `kBFloat16`, or `kFloat32` or `std::nullopt` for off.
template <class Model, class Criterion>
std::tuple<AMPModel<detail::Shared<Model>>, AMPOptimizer, AMPCriterion<detail::Shared<Criterion>>>
initialize(Model&& model, detail::OptimizerRef optimizer, Criterion&& criterion,
           std::optional<c10::ScalarType> dtype = c10::kHalf, const AMPOptions& options = {}) {
  const detail::ForwardMode mode{.dtype = detail::checked_precision(dtype, "initialize"),
                                 .fast_cpu_matmul = options.fast_cpu_matmul,
                                 .matmul_dtype = options.matmul_dtype};
  AMPModel<detail::Shared<Model>> amp_model(detail::share(std::forward<Model>(model)), mode);
  detail::check_mode(mode, *amp_model.ptr(), "initialize");
  AMPCriterion<detail::Shared<Criterion>> amp_criterion(
      detail::share(std::forward<Criterion>(criterion)), mode, amp_model.ptr());
  AMPOptimizer amp_optimizer(std::move(optimizer), dtype, options, amp_model.ptr());
  return {std::move(amp_model), std::move(amp_optimizer), std::move(amp_criterion)};
}

}  // namespace ampengine
