// A `Step` between updates: making it, saving and loading it, and changing a parameter's rows.
#include "distributed/gradient_sync.h"
#include "optim/param_groups.h"
#include "step/step.h"

namespace ampengine::detail {
namespace {

StepOptions checked(const StepOptions& options, const torch::optim::Optimizer& optimizer,
                    const char* call) {
  const std::int64_t length = options.accumulation_steps;
  require(options.max_norm.value_or(1) > 0, call, ": max_norm is ", options.max_norm.value_or(1),
          "; it must be above 0, or unset for no clipping");
  require(length >= 1, call, ": accumulation_steps is ", length, "; it must be at least 1");
  require(!is_lbfgs(optimizer) || length == 1, call, ": accumulation_steps is ", length,
          ", but LBFGS needs the whole loss in each call of its closure; add the batches up there");
  require(options.data_parallel.bucket_bytes > 0, call, ": bucket_bytes is ",
          options.data_parallel.bucket_bytes, "; it must be above 0");
  require(!is_lbfgs(optimizer) || !options.data_parallel.enabled || get_world_size() == 1, call,
          ": LBFGS would search another line on each rank; use another optimizer, or turn "
          "data_parallel.enabled off");
  return options;
}

}  // namespace

Step::Step(OptimizerRef optimizer, const StepOptions& options, std::shared_ptr<LossScale> scale,
           const std::shared_ptr<torch::nn::Module>& model, const char* call)
    : optimizer_(std::move(optimizer)),
      options_(checked(options, *optimizer_, call)),
      scale_(std::move(scale)),
      params_(*optimizer_, /*makes_masters=*/scale_->serves_wrapper(), call),
      grads_(params_, options.accumulation_steps, /*is_wide=*/scale_->enabled()),
      checks_(params_, grads_, model),
      updater_(params_, /*clips_as_libtorch=*/!options.dtype && !scale_->enabled()) {
  const std::string settings =
      c10::str("accumulation_steps ", grads_.length(), "\nloss scale ",
               options.data_parallel.enabled ? scale_->snapshot().state.scale : 1, "\nmax_norm ",
               options.max_norm.value_or(0), "\ndtype ", options.dtype.value_or(at::kFloat));
  reducer_ = Reducer::make(params_, grads_, options.data_parallel, settings, model, call);
  if (scale_->serves_wrapper()) use_scale(scale_);
}

void Step::use_scale(std::shared_ptr<LossScale> scale) {
  scale_ = std::move(scale);
  params_.owner = this;
  watch_backward_passes();
}

StateDict Step::state(Copy copy, const char* call) {
  checks_.before_saving(call);
  StateDict state = params_.state(copy, call);
  grads_.save(copy, state);
  schedule_.save(copy, state);
  if (params_.sharded() && copy == Copy::kYes) distributed::gather_stubs(state.tensors, call);
  return state;
}

Commit Step::prepare_load(StateReader& from) {
  params_.refresh(from.call());
  return [this, load_schedule = schedule_.prepare_load(from),
          load_window = grads_.prepare_load(from)] {
    const std::int64_t writes = grads_.writes();
    load_schedule();
    load_window();
    if (grads_.writes() != writes) checks_.after_clearing();
    reducer_->reset();
    reducer_->after_write();
  };
}

void Step::change_rows(const at::Tensor& parameter, const std::function<RowChange()>& checked,
                       const char* call) {
  params_.require_own_weights(call);
  params_.refresh(call);
  require(parameter.defined() && addresses_of(weights()).contains(parameter.unsafeGetTensorImpl()),
          call, ": the tensor is not one of this optimizer's parameters");
  require(parameter.dim() >= 1 && parameter.layout() == at::kStrided, call, ": the parameter is ",
          parameter.layout(), " ", parameter.sizes(), "; it must be dense, and have rows");
  require<std::logic_error>(!grads_.is_started(), call,
                            ": gradients are waiting for their update; call it after the step() "
                            "or flush() that ends the accumulation window");
  const c10::NoGradGuard no_grad;
  RowChange change = checked();
  for (at::Tensor* tensor : {&change.kept, &change.added}) {
    if (reducer_->has_replicas())
      *tensor = distributed::GradientSync::agreed(parameter, *tensor, call);
  }
  params_.change_rows(parameter, change, call);
}

}  // namespace ampengine::detail
