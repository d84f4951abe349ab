#include "ampengine/diagnostics/memory_monitor.h"

#include <algorithm>
#include <map>

#include "base/require.h"
#include "diagnostics/host_memory.h"
#include "hooks/allocations.h"

namespace ampengine {

MemoryMonitor::MemoryMonitor(c10::Device device) : device_(device) {
  detail::require(device.is_cpu() || (device.is_cuda() && get_current_device().is_cuda()),
                  "MemoryMonitor: the device is ", device,
                  "; choose the CPU, or a GPU that this host has");
  if (device.is_cpu() || !device.has_index())
    device_ = device.is_cpu() ? c10::kCPU : get_current_device();
}

void MemoryMonitor::start() { watch_ = std::make_shared<detail::AllocationWatch>(device_); }

std::int64_t MemoryMonitor::finish() {
  detail::require<std::logic_error>(watch_ != nullptr,
                                    "MemoryMonitor: finish() was called before start()");
  return std::exchange(watch_, nullptr)->peak();
}

struct TensorDetector::State {
  /// By address and serial number, which is 0 for a block older than the watch.
  using Blocks = std::map<std::pair<std::uintptr_t, std::uint64_t>, TensorChange>;

  static void add_name(const std::string& name, const at::Tensor& tensor, Blocks& blocks) {
    if (!tensor.defined() || !tensor.has_storage() || tensor.is_meta() ||
        tensor.storage().nbytes() == 0)
      return;
    const auto address = reinterpret_cast<std::uintptr_t>(tensor.storage().data());
    auto found = blocks.lower_bound({address, 0});
    if (found == blocks.end() || found->first.first != address) {
      found =
          blocks
              .emplace(std::pair(address, 0),
                       TensorChange{.device = tensor.device(),
                                    .bytes = static_cast<std::int64_t>(tensor.storage().nbytes())})
              .first;
    }
    TensorChange& block = found->second;
    if (block.dtype) return;
    block.name = name;
    block.shape = tensor.sizes().vec();
    block.dtype = tensor.scalar_type();
  }

  [[nodiscard]] Blocks present() const {
    Blocks blocks;
    for (const detail::Allocation& block : watch.live())
      blocks[{block.address, block.serial}] = {.device = block.device, .bytes = block.bytes};
    if (module == nullptr) return blocks;
    for (const auto& item : module->named_parameters()) {
      add_name(item.key(), item.value(), blocks);
      add_name(item.key() + ".grad", item.value().grad(), blocks);
    }
    for (const auto& item : module->named_buffers()) add_name(item.key(), item.value(), blocks);
    return blocks;
  }

  const torch::nn::Module* module = nullptr;
  std::shared_ptr<const torch::nn::Module> owned;
  detail::AllocationWatch watch{get_current_device()};
  Blocks last;
};

TensorDetector::TensorDetector() : state_(std::make_shared<State>()) {}
TensorDetector::TensorDetector(detail::ModuleRef module) : TensorDetector() {
  state_->module = module.module;
  state_->owned = module.owned;
}

std::vector<TensorChange> TensorDetector::detect() {
  const State::Blocks before = std::exchange(state_->last, state_->present());
  std::vector<TensorChange> changes;
  for (const auto& [key, block] : state_->last) {
    if (!before.contains(key)) changes.push_back(block);
  }
  for (const auto& [key, block] : before) {
    if (!state_->last.contains(key)) changes.emplace_back(block).freed = true;
  }
  std::ranges::stable_sort(changes, std::greater(), &TensorChange::bytes);
  return changes;
}

std::ostream& operator<<(std::ostream& stream, const TensorChange& change) {
  stream << (change.freed ? "- " : "+ ") << detail::in_units(static_cast<double>(change.bytes))
         << " on " << change.device;
  if (change.dtype)
    stream << ": " << change.name << ", " << *change.dtype << ' ' << at::IntArrayRef(change.shape);
  return stream;
}

}  // namespace ampengine
