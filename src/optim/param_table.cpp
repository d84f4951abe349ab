#include "optim/param_table.h"

#include <ATen/ops/constant_pad_nd.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <bitset>
#include <mutex>

#include "base/log.h"
#include "distributed/group.h"
#include "kernels/passes.h"
#include "optim/aten_update.h"
#include "optim/step_schedule.h"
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

/// The parameters on one device. If it has no kernels, ATen operators work on the tensors, and the
/// table is on the host with one chunk for each.
struct ParamTable::OnDevice {
  OnDevice(c10::Device of_tensors, const kernels::Backend* kernels)
      : device(of_tensors), backend(kernels), table_device(kernels ? device : c10::kCPU) {}

  void add(const ParamTensors& param, double average_share) {
    params.push_back(&param);
    kernels::ParamRow& row = rows.emplace_back(param.row());
    row.average_share = average_share;
    if (backend == nullptr) row.size = 1;
    rules.set(row.rule);
  }

  void upload(const std::vector<kernels::GroupOptions>& groups) {
    kernels::plan_chunks(rows, chunk_rows);
    const bool on_host = table_device.is_cpu();
    table = {.rows = on_host ? rows.data() : row_buffer.upload(rows),
             .chunk_rows = on_host ? chunk_rows.data() : chunk_buffer.upload(chunk_rows),
             .groups = on_host ? groups.data() : group_buffer.upload(groups),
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
  const kernels::StepDecision* local(DeviceValue<kernels::StepDecision>& decision) {
    if (decision.device() == table_device) return decision.on(table_device);
    const auto* copy = decision_copy.reserve<kernels::StepDecision>(1);
    decision_copy.bytes().copy_(decision.bytes());
    return copy;
  }

  void scan() {
    if (backend != nullptr) {
      run<kernels::ScanGradients>(nullptr);
    } else {
      for (std::int64_t i = 0; i < table.row_count; ++i)
        kernels::store_sums(table, i, scan_with_aten(*params[i]));
    }
    run<kernels::SumTotal>(nullptr);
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
      for (std::size_t i = 0; i < rows.size(); ++i)
        update_with_aten(*params[i], rows[i], *decision, shards);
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

  c10::Device device;
  const kernels::Backend* backend;
  c10::Device table_device;
  std::vector<const ParamTensors*> params;
  std::vector<kernels::ParamRow> rows;
  std::vector<std::int32_t> chunk_rows;
  std::bitset<kernels::Rules::kSize> rules;  ///< The optimizers that the rows use.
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
  (*found)->rows.clear();
  (*found)->rules.reset();
  return *active_.emplace_back(found->get());
}

void ParamTable::load_rows(const StepTensors& tensors) {
  active_.clear();
  for (const ParamTensors& param : tensors.params)
    part_for(param.device()).add(param, tensors.average_share);
  for (OnDevice* part : active_) part->upload(tensors.groups);
}

void ParamTable::load(const StepTensors& tensors, double factor) {
  load_rows(tensors);
  if (known_factor_ != factor) decision_.write({.grad_factor = factor});
  known_factor_ = factor;
  decision_.on(decision_device());
}

c10::Device ParamTable::decision_device() const {
  for (const OnDevice* part : active_) {
    if (part->table_device.is_cuda()) return part->device;
  }
  return c10::kCPU;
}

Totals ParamTable::totals() const {
  Totals totals;
  for (const OnDevice* part : active_) totals.push_back(part->total.bytes());
  return totals;
}

bool ParamTable::scan_and_decide(StepTensors& tensors, const DecisionOptions& options) {
  if (tensors.params.empty() && options.spread == nullptr) return false;
  if (options.spread != nullptr)
    tensors.share_among_ranks(*options.spread,
                              options.shards != nullptr ? options.shards->size() : 1);
  load_rows(tensors);
  for (OnDevice* part : active_) part->scan();
  Totals sums = totals();
  if (options.with_other_ranks) {
    // The others must skip too if this rank has noted an overflow. It travels as a peak above 1.
    static_assert(offsetof(kernels::Sums, peak) == sizeof(double) && sizeof(kernels::Sums) == 24);
    options.noted->on(options.scaler->device().is_cuda() ? options.scaler->device()
                                                         : decision_device());
    const at::Tensor peak = options.noted->bytes().view(at::kFloat).to(at::kDouble).mul_(2);
    sums.push_back(at::constant_pad_nd(peak, {1, 1}).view(at::kByte));
    sums = options.with_other_ranks(sums, decision_device());
  }
  decide(sums, options, tensors.max_grad_norm);
  if (options.scaler == nullptr) return true;
  for (OnDevice* part : active_) part->run<kernels::CountOverflows>(part->local(decision_));
  return true;
}

void ParamTable::decide(const Totals& totals, const DecisionOptions& options,
                        double max_grad_norm) {
  // Once the scale is on a GPU it stays there, so that optimizers do not move it back and forth.
  const c10::Device device = options.scaler != nullptr && options.scaler->device().is_cuda()
                                 ? options.scaler->device()
                                 : decision_device();
  known_factor_.reset();
  kernels::DecisionInputs inputs{
      .decision = decision_.on(device),
      .scaler = options.scaler != nullptr ? options.scaler->on(device) : nullptr,
      .max_norm = options.max_norm,
      .max_grad_norm = max_grad_norm,
      .noted = options.noted != nullptr ? options.noted->on(device) : nullptr,
      .purpose = options.purpose,
      .scaled = options.scaled,
      .keep_position = options.keep_position};
  if (options.schedule != nullptr) options.schedule->add_to(inputs, device);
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

void ParamTable::multiply(const StepTensors& tensors) {
  for (OnDevice* part : active_) {
    const kernels::StepDecision* local = part->local(decision_);
    if (part->backend != nullptr) {
      part->run<kernels::MultiplyGradients>(local);
    } else {
      for (const ParamTensors* param : part->params) multiply_with_aten(*param, local->grad_factor);
    }
  }
  tensors.finish_writing();
}

void ParamTable::update(const StepTensors& tensors, distributed::Group* shards) {
  for (OnDevice* part : active_) part->update(part->local(decision_), shards);
  tensors.finish_writing();
}

std::shared_ptr<const Readback> ParamTable::read_decision() const {
  return std::make_shared<Readback>(decision_.bytes());
}

at::Tensor ParamTable::skipped() const {
  return decision_.bytes()[offsetof(kernels::StepDecision, found_inf)];
}

}  // namespace ampengine::detail
