#include "optim/batch_set.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <mutex>
#include <set>

#include "base/log.h"
#include "distributed/group.h"
#include "kernels/cpu/cpu_backend.h"
#include "runtime/devices.h"

namespace ampengine::detail {
namespace {

void warn_of_twin(c10::DeviceType type) {
  static std::mutex mutex;
  static std::set<c10::DeviceType> warned;
  {
    const std::scoped_lock lock(mutex);
    if (!warned.insert(type).second) return;
  }
  log(LogLevel::kWarning,
      c10::str(
          "no fused kernels for ", type, " tensors, so the optimizer runs plain ATen operators ",
          "and waits for the device on every step",
          type == c10::kCUDA ? "; build ampengine with nvcc, for this GPU and its driver" : ""));
}

}  // namespace

const kernels::Backend& scalar_backend(c10::Device home) {
  static const kernels::cpu::CpuBackend host(kernels::cpu::kPortable, libtorch_threads());
  const kernels::Backend* backend = backend_for(home);
  return backend != nullptr ? *backend : host;
}

BatchSet::Part& BatchSet::part_for(c10::Device device) {
  for (Part* part : active_) {
    if (part->device == device) return *part;
  }
  const kernels::Backend* backend = backend_for(device);
  auto found = std::ranges::find_if(
      parts_, [&](const auto& part) { return part->device == device && part->backend == backend; });
  if (found == parts_.end()) {
    if (backend == nullptr) warn_of_twin(device.type());
    auto batch = backend != nullptr ? make_kernel_batch(device, *backend) : make_aten_batch();
    found = parts_.insert(
        found,
        std::make_unique<Part>(
            Part{.device = device, .backend = backend, .batch = std::move(batch), .entries = {}}));
  }
  (*found)->entries.clear();
  return *active_.emplace_back(found->get());
}

void BatchSet::load(const Entries& entries) {
  active_.clear();
  for (const Entry& entry : entries.entries)
    part_for(entry.grad.device()).entries.push_back(&entry);
  for (Part* part : active_) part->batch->load(part->entries, entries.groups);
}

c10::Device BatchSet::home() const {
  for (const Part* part : active_) {
    if (part->device.is_cuda() && part->backend != nullptr) return part->device;
  }
  return c10::kCPU;
}

void BatchSet::decide(kernels::Decision decision, c10::Device home, bool across_ranks) {
  c10::SmallVector<const at::Tensor*, 8> totals;
  for (Part* part : active_) totals.push_back(&part->batch->scan());
  std::vector<at::Tensor> ranks_totals;
  if (across_ranks) {
    kernels::Partial own;
    for (const at::Tensor* total : totals)
      own = kernels::merge(own, Readback(*total).get<kernels::Partial>());
    distributed::Group& everyone = distributed::World::get().group(ParallelMode::GLOBAL);
    everyone.meet("step", " for the gradient norm");
    ranks_totals = everyone.all_gather(DeviceValue(own).bytes(), "step").unbind();
    totals.clear();
    for (const at::Tensor& total : ranks_totals) totals.push_back(&total);
  }
  decision.total_count = std::ssize(totals);
  if (totals.size() == 1 && totals[0]->device() == home) {
    decision.totals = static_cast<const kernels::Partial*>(totals[0]->const_data_ptr());
  } else {
    if (!totals_ || !totals_->bytes().defined() || totals_->bytes().device() != home) {
      totals_.emplace(home);
    }
    decision.totals = totals_->reserve<kernels::Partial>(totals.size());
    constexpr std::int64_t kSize = sizeof(kernels::Partial);
    std::int64_t offset = 0;
    for (const at::Tensor* total : totals) {
      totals_->bytes().narrow(0, offset, kSize).copy_(*total);
      offset += kSize;
    }
  }
  const c10::DeviceGuard guard(home);
  scalar_backend(home).decide(decision, current_stream(home));
}

void BatchSet::multiply(DeviceVerdict& verdict) {
  for (Part* part : active_) part->batch->multiply(verdict);
}

void BatchSet::update(Algorithm algorithm, DeviceVerdict& verdict) {
  for (Part* part : active_) part->batch->update(algorithm, verdict);
}

void BatchSet::assign_blame(DeviceVerdict& verdict) {
  for (Part* part : active_) part->batch->assign_blame(verdict);
}

void BatchSet::forget_blame() {
  for (const auto& part : parts_) part->batch->forget_blame();
}

void BatchSet::add_blame(std::vector<kernels::Blame>& sum) const {
  for (const auto& part : parts_) {
    const std::vector<kernels::Blame> own = part->batch->blame();
    sum.resize(std::max(sum.size(), own.size()));
    for (std::size_t i = 0; i < own.size(); ++i) {
      sum[i] = {.skips = sum[i].skips + own[i].skips,
                .last_skip = std::max(sum[i].last_skip, own[i].last_skip)};
    }
  }
}

}  // namespace ampengine::detail
