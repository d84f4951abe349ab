#include "optim/rows.h"

#include <ATen/ops/cat.h>

#include <span>

#include "hooks/leaves.h"
#include "optim/joined.h"
#include "optim/optimizer_state.h"
#include "optim/param_state.h"
#include "runtime/layout.h"

namespace ampengine::detail {
namespace {

Commit prepare_fused_rows(FusedParamState& state, const RowChange& change) {
  FusedParamState next = state;
  if (state.rule == kCompactAdam && state.arrays[0].defined()) {
    // The elements that share a scale change, so the moments get new codes.
    const auto [exp_avg, exp_avg_sq] = state.compact().expanded();
    const CompactMoments moments =
        CompactMoments::nearest(change.of(exp_avg), change.of(exp_avg_sq));
    next.arrays = {moments.first_codes, moments.root_codes, moments.scales};
  } else {
    for (at::Tensor& array : next.arrays) array = array.defined() ? change.of(array) : array;
  }
  next.scratch.reset();
  return [&state, next] { state = next; };
}

Commit prepare_state_rows(torch::optim::Optimizer& member, const at::Tensor& parameter,
                          const RowChange& change) {
  const auto found = member.state().find(parameter.unsafeGetTensorImpl());
  if (found == member.state().end()) return [] {};
  if (auto* fused = dynamic_cast<FusedParamState*>(found->second.get()))
    return prepare_fused_rows(*fused, change);
  std::vector<std::pair<at::Tensor*, at::Tensor>> next;
  change_stock_state(member, parameter,
                     [&](at::Tensor& tensor) { next.emplace_back(&tensor, change.of(tensor)); });
  return [next] {
    for (const auto& [field, values] : next) *field = values;
  };
}

}  // namespace

RowChange RowChange::keeping(const at::Tensor& parameter, const at::Tensor& rows) {
  const std::int64_t count = parameter.size(0);
  require(rows.defined(), "keep_rows: rows is an undefined tensor");
  const bool is_mask = rows.scalar_type() == at::kBool;
  require(rows.dim() == 1 && (is_mask ? rows.size(0) == count : rows.scalar_type() == at::kLong),
          "keep_rows: rows is ", rows.scalar_type(), " ", rows.sizes(),
          "; it must be a Bool mask [", count, "], or a vector of Long indices");
  if (is_mask) return {.kept = rows.nonzero().flatten().to(parameter.device())};
  const at::Tensor on_host = rows.cpu().contiguous();
  for (const std::int64_t row : std::span(on_host.const_data_ptr<std::int64_t>(), on_host.numel()))
    require(row >= 0 && row < count, "keep_rows: an index is ", row, ", but the parameter has ",
            count, " rows");
  return {.kept = rows.to(parameter.device())};
}

RowChange RowChange::appending(const at::Tensor& parameter, const at::Tensor& values) {
  require(values.defined(), "append_rows: values is an undefined tensor");
  require(values.dim() == parameter.dim() &&
              values.sizes().slice(1) == parameter.sizes().slice(1) && values.is_floating_point() &&
              values.layout() == at::kStrided,
          "append_rows: values is ", values.scalar_type(), " ", values.sizes(),
          "; it must be dense floating-point rows, of a parameter that is ", parameter.sizes());
  const at::Tensor added = values.detach().to(parameter.device());
  require(stays_finite(added, parameter.scalar_type()), "append_rows: a value is too large for ",
          parameter.scalar_type());
  return {.added = added};
}

at::Tensor RowChange::of(const at::Tensor& tensor, const at::Tensor& new_rows) const {
  if (kept.defined()) return tensor.index_select(0, kept.to(tensor.device())).contiguous();
  const at::Tensor tail =
      new_rows.defined() ? new_rows.to(tensor.options()) : tensor.new_zeros(added.sizes());
  return at::cat({tensor, tail}).contiguous();
}

Commit prepare_rows(torch::optim::Optimizer& optimizer, const at::Tensor& parameter,
                    const RowChange& change, const char* call) {
  require(has_known_state(optimizer), call,
          ": this optimizer's state is not known here; use a fused one, or LibTorch's SGD, Adam, "
          "AdamW, RMSprop or Adagrad");
  std::vector<Commit> commits;
  for (torch::optim::Optimizer* member : members_of(optimizer))
    commits.push_back(prepare_state_rows(*member, parameter, change));
  const at::Tensor values = change.of(parameter.tensor_data(), change.added);
  const at::Tensor& old = parameter.grad();
  const bool is_dense =
      old.defined() && old.layout() == at::kStrided && old.sizes() == parameter.sizes();
  const at::Tensor grad = is_dense ? change.of(old.tensor_data()) : at::Tensor();
  return [=] {
    for (const Commit& commit : commits) commit();
    set_resized_data(parameter, values);
    // The gradient stays the same tensor, so that a later step can tell that it is left over.
    grad.defined() ? parameter.grad().set_data(grad) : parameter.mutable_grad().reset();
  };
}

}  // namespace ampengine::detail
