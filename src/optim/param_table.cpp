#include "optim/param_table.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <bitset>
#include <mutex>

#include "base/log.h"
#include "distributed/group.h"
#include "kernels/passes.h"
#include "optim/aten_update.h"
#include "optim/param_state.h"
#include "runtime/devices.h"

namespace ampengine::detail {
namespace {

void warn_of_no_kernels(c10::DeviceType type) {
  static std::mutex mutex;
  static std::bitset<c10::COMPILE_TIME_MAX_DEVICE_TYPES> warned;
  {
    const std::scoped_lock lock(mutex);
    if (warned[static_cast<std::size_t>(type)]) return;
    warned.set(static_cast<std::size_t>(type));
  }
  log(LogLevel::kWarning,
      c10::str(
          "no fused kernels for ", type, " tensors, so the optimizer runs plain ATen operators ",
          "and waits for the device on every step",
          type == c10::kCUDA ? "; build ampengine with nvcc, for this GPU and its driver" : ""));
}

}  // namespace

kernels::ParamRow ParamTensors::row() const {
  const auto with_average = [&](kernels::ParamRow row) {
    if (average.defined()) row.average = average.mutable_data_ptr();
    row.average_share = average_share;
    return row;
  };
  if (ready) {
    kernels::ParamRow row = ready->first;
    row.norm_share = norm_share;
    return with_average(row);
  }
  // Asking for a mutable pointer would copy a lazy clone. Callers that multiply have called
  // `own_gradients`.
  kernels::ParamRow row{.grad = const_cast<void*>(grad.const_data_ptr()),
                        .size = grad.numel(),
                        .first_element = first_element,
                        .parameter = static_cast<std::int64_t>(parameter),
                        .norm_share = norm_share,
                        .group = group,
                        .dtype = dtype_of(grad)};
  if (state == nullptr) return row;
  const auto point = []<class T>(T*& pointer, const at::Tensor& tensor) {
    if (tensor.defined()) pointer = static_cast<T*>(tensor.mutable_data_ptr());
  };
  point(row.weight, weight);
  point(row.master, master);
  point(row.remainder, remainder);
  for (int n = 0; n < kernels::kMaxState; ++n) point(row.state[n], state->arrays[n]);
  point(row.scratch, state->scratch);
  point(row.step, state->step);
  if (weight.dim() == 2) std::ranges::copy(weight.sizes(), row.shape);
  row.weight_dtype = dtype_of(weight);
  row.rule = state->rule;
  return with_average(row);
}

/// The parameters on one device. If it has no kernels, ATen operators work on the tensors, and the
/// table is on the host with one chunk for each.
struct ParamTable::OnDevice {
  OnDevice(c10::Device of_tensors, const kernels::Backend* kernels)
      : device(of_tensors), backend(kernels), table_device(kernels ? device : c10::kCPU) {}

  void load(const std::vector<kernels::GroupOptions>& groups) {
    rows.clear();
    rules.reset();
    for (const ParamTensors* param : params) {
      kernels::ParamRow& row = rows.emplace_back(param->row());
      if (backend == nullptr) row.size = 1;
      rules.set(row.rule);
    }
    kernels::plan_chunks(rows, chunk_rows);
    table = {.rows = row_buffer.upload(rows),
             .chunk_rows = chunk_buffer.upload(chunk_rows),
             .groups = group_buffer.upload(groups),
             .factors = factors.reserve<kernels::StepFactors>(rows.size()),
             .chunk_sums = chunk_sums.reserve<kernels::Sums>(chunk_rows.size()),
             .total = total.reserve<kernels::Sums>(1),
             .row_count = std::ssize(rows),
             .chunk_count = std::ssize(chunk_rows)};
  }

  template <class Pass>
  void run(const kernels::StepDecision* decision, kernels::RuleId rule = 0) {
    const c10::DeviceGuard guard(table_device);
    const kernels::Backend& runner = backend != nullptr ? *backend : backend_or_host(table_device);
    runner.run(kernels::kPassId<Pass>, {.table = table, .decision = decision, .rule = rule},
               current_stream(table_device));
  }

  /// The decision, or a copy of it where it was made on another device.
  const kernels::StepDecision* local(DeviceDecision& decision) {
    if (decision.device() == table_device) return decision.on(table_device);
    const auto* copy = decision_copy.reserve<kernels::StepDecision>(1);
    decision_copy.bytes().copy_(decision.bytes());
    return copy;
  }

  /// Returns the bytes of the `Sums` over all gradients.
  const at::Tensor& scan() {
    if (backend != nullptr) {
      run<kernels::ScanGradients>(nullptr);
    } else {
      for (std::int64_t i = 0; i < table.row_count; ++i)
        kernels::store_sums(table, i, scan_with_aten(*params[i]));
    }
    run<kernels::SumTotal>(nullptr);
    return total.bytes();
  }

  /// Turns the sums over this rank's shards into those over the whole parameters.
  void sum_over_ranks(const kernels::StepDecision* decision, distributed::Group& shards) {
    static_assert(sizeof(kernels::Sums) % sizeof(double) == 0);
    table.row_sums = row_sums.reserve<kernels::Sums>(rows.size());
    run<kernels::StoreRowSums>(decision);
    const auto bytes = static_cast<std::int64_t>(rows.size() * sizeof(kernels::Sums));
    shards
        .all_reduce(row_sums.bytes().narrow(0, 0, bytes).view(at::kDouble), ReduceOp::kSum, "step")
        .wait();
  }

  void update(const kernels::StepDecision* decision, distributed::Group* shards) {
    // Skip on overflow. GPU kernels check `found_inf` themselves, so the host need not wait.
    if (table_device.is_cpu() && decision->found_inf) return;
    if (backend == nullptr) {
      for (const ParamTensors* param : params) update_with_aten(*param, *decision, shards);
      return;
    }
    kernels::Rules::for_each([&]<class Rule>() {
      if (!rules[kernels::kRuleId<Rule>]) return;
      kernels::PassesOf<Rule>::for_each([&]<class Pass>() {
        if constexpr (Pass::kOver == kernels::Over::kHost) {
          orthogonalise(params);
        } else {
          if (Pass::kOver == kernels::Over::kSums && shards != nullptr)
            sum_over_ranks(decision, *shards);
          run<Pass>(decision, kernels::kRuleId<Rule>);
        }
      });
    });
  }

  void count_overflows(const kernels::StepDecision* decision) {
    const auto bytes = (rows.back().parameter + 1) * sizeof(kernels::OverflowCount);
    if (overflows.empty() || overflows.back().nbytes() < bytes) {
      const at::Tensor larger = allocate_bytes(bytes, table_device).zero_();
      if (!overflows.empty()) larger.narrow(0, 0, overflows.back().numel()).copy_(overflows.back());
      overflows.push_back(larger);
    }
    table.overflows = static_cast<kernels::OverflowCount*>(overflows.back().mutable_data_ptr());
    run<kernels::CountOverflows>(decision);
  }

  c10::Device device;
  const kernels::Backend* backend;
  c10::Device table_device;
  std::vector<const ParamTensors*> params;
  std::vector<kernels::ParamRow> rows;
  std::vector<std::int32_t> chunk_rows;
  std::bitset<kernels::Rules::kSize> rules;  ///< The optimizers that the rows use.
  std::vector<at::Tensor> overflows;  ///< The last is in use. A CUDA graph may write to the others.
  DeviceBuffer row_buffer{table_device}, chunk_buffer{table_device}, group_buffer{table_device};
  DeviceBuffer factors{table_device}, chunk_sums{table_device}, total{table_device};
  DeviceBuffer row_sums{table_device}, decision_copy{table_device};
  kernels::DeviceTable table;
};

ParamTable::ParamTable() = default;
ParamTable::~ParamTable() = default;

ParamTable::OnDevice& ParamTable::part_for(c10::Device device) {
  for (OnDevice* part : active_) {
    if (part->device == device) return *part;
  }
  const kernels::Backend* backend = backend_for(device);
  auto found = std::ranges::find_if(
      parts_, [&](const auto& part) { return part->device == device && part->backend == backend; });
  if (found == parts_.end()) {
    if (backend == nullptr) warn_of_no_kernels(device.type());
    found = parts_.insert(found, std::make_unique<OnDevice>(device, backend));
  }
  (*found)->params.clear();
  return *active_.emplace_back(found->get());
}

void ParamTable::load(const StepTensors& tensors) {
  active_.clear();
  for (const ParamTensors& param : tensors.params)
    part_for(param.device()).params.push_back(&param);
  for (OnDevice* part : active_) part->load(tensors.groups);
}

c10::Device ParamTable::decision_device() const {
  for (const OnDevice* part : active_) {
    if (part->table_device.is_cuda()) return part->device;
  }
  return c10::kCPU;
}

ParamTable::Totals ParamTable::scan() {
  Totals totals;
  for (OnDevice* part : active_) totals.push_back(part->scan());
  return totals;
}

void ParamTable::decide(const Totals& totals, kernels::DecisionInputs inputs, c10::Device device) {
  inputs.total_count = 0;
  for (const at::Tensor& each : totals)
    inputs.total_count += static_cast<std::int64_t>(each.nbytes() / sizeof(kernels::Sums));
  if (totals.size() == 1 && totals[0].device() == device) {
    inputs.totals = static_cast<const kernels::Sums*>(totals[0].const_data_ptr());
  } else {
    if (!totals_ || !totals_->bytes().defined() || totals_->bytes().device() != device)
      totals_.emplace(device);
    inputs.totals = totals_->reserve<kernels::Sums>(static_cast<std::size_t>(inputs.total_count));
    std::int64_t filled = 0;
    for (const at::Tensor& each : totals)
      totals_->bytes()
          .narrow(0, std::exchange(filled, filled + each.numel()), each.numel())
          .copy_(each);
  }
  const c10::DeviceGuard guard(device);
  backend_or_host(device).decide(inputs, current_stream(device));
}

void ParamTable::count_overflows(DeviceDecision& decision) {
  for (OnDevice* part : active_) part->count_overflows(part->local(decision));
}

void ParamTable::multiply(DeviceDecision& decision) {
  for (OnDevice* part : active_) {
    const kernels::StepDecision* local = part->local(decision);
    if (part->backend != nullptr) {
      part->run<kernels::MultiplyGradients>(local);
    } else {
      for (const ParamTensors* param : part->params) multiply_with_aten(*param, local->grad_factor);
    }
  }
}

void ParamTable::update(DeviceDecision& decision, distributed::Group* shards) {
  for (OnDevice* part : active_) part->update(part->local(decision), shards);
}

void ParamTable::add_overflows(std::vector<kernels::OverflowCount>& sum) const {
  for (const auto& part : parts_) {
    if (part->overflows.empty()) continue;
    const at::Tensor bytes = part->overflows.back().cpu();
    const auto* own = static_cast<const kernels::OverflowCount*>(bytes.const_data_ptr());
    for (std::size_t i = 0; i < std::min(sum.size(), bytes.nbytes() / sizeof(*own)); ++i) {
      sum[i] = {.skips = sum[i].skips + own[i].skips,
                .last_skip = std::max(sum[i].last_skip, own[i].last_skip)};
    }
  }
}

void ParamTable::forget_overflows() {
  for (const auto& part : parts_) {
    if (!part->overflows.empty()) part->overflows.back().zero_();
  }
}

}  // namespace ampengine::detail
