#include "optim/updater.h"

#include <c10/core/GradMode.h>

#include "hooks/dispatch.h"
#include "optim/joined.h"

namespace ampengine::detail {

bool Updater::check(const DecisionOptions& options) {
  const c10::NoGradGuard no_grad;
  const NoAutocast no_autocast;
  return scan_gradients(check_table_, options, /*multiplies=*/options.scaled);
}

bool Updater::scan_gradients(ParamTable& table, const DecisionOptions& options, bool multiplies) {
  const auto& params = store_->params();
  for (std::size_t i = 0; multiplies && i < params.size(); ++i) {
    if (params[i]->uses_master()) widen_gradient(params[i]->weight);  // 16 bits could not hold it
  }
  StepTensors tensors =
      gather_gradients(store_->weights(), multiplies ? Access::kWrite : Access::kRead, "step");
  for (ParamTensors& each : tensors.params)
    each.overflows = params[each.parameter]->overflow_count();
  if (!table.scan_and_decide(tensors, options)) return false;
  if (multiplies) table.multiply(tensors);
  return true;
}

std::shared_ptr<const Readback> Updater::update(const DecisionOptions& options,
                                                const Closure& closure) {
  const NoAutocast no_autocast;
  torch::optim::Optimizer& optimizer = store_->optimizer();
  store_->start_averages();
  if (!updates_in_one_pass(optimizer)) return update_stock(options, closure);
  const std::vector<bool> updated =
      update_fused(*store_, fused_groups(optimizer, "step"), options, table_);
  if (updated.empty() || options.scaler == nullptr) return nullptr;
  if (store_->average_decay()) store_->move_averages(updated, table_.skipped());
  return table_.read_decision();
}

std::vector<bool> Updater::update_fused(ParamStore& store, std::span<const FusedGroup> groups,
                                        const DecisionOptions& options, ParamTable& table) {
  const c10::NoGradGuard no_grad;
  StepTensors tensors = gather_for_update(store, groups, "step");
  if (options.scaler == nullptr && tensors.max_grad_norm == HUGE_VAL) {
    table.load(tensors, /*factor=*/1);  // nothing depends on the gradients' norm
  } else if (!table.scan_and_decide(tensors, options)) {
    return {};
  }
  table.update(tensors, options.shards);
  std::vector<bool> updated(store.params().size() + 1);
  for (const ParamTensors& each : tensors.params) {
    updated[each.parameter] = true;
    if (each.is_sparse) store.move_average(each.parameter, table.skipped());
  }
  return updated;
}

}  // namespace ampengine::detail
