#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ampengine/diagnostics/devices.h"

namespace ampengine {
namespace detail {
class AllocationWatch;
}

/// The most bytes that tensors allocated since `start`, on any thread, have held at once. It
/// follows the allocator's events, and so misses no short peak. Monitors may overlap.
class MemoryMonitor {
 public:
  explicit MemoryMonitor(c10::Device device = get_current_device());

  void start();
  /// Returns the peak.
  std::int64_t finish();

 private:
  c10::Device device_;
  std::shared_ptr<detail::AllocationWatch> watch_;
};

/// A block of tensor memory that came or went.
struct TensorChange {
  bool freed = false;
  c10::Device device = c10::kCPU;
  std::int64_t bytes = 0;
  /// These three are known for the module's parameters, gradients ("NAME.grad") and buffers.
  std::string name = {};
  std::vector<std::int64_t> shape = {};
  std::optional<c10::ScalarType> dtype = std::nullopt;
};

/// Finds leaks. It sees the tensors allocated during its life, and all those of its module.
class TensorDetector {
 public:
  TensorDetector();
  /// The module must outlive it.
  explicit TensorDetector(detail::ModuleRef module);

  /// What was allocated or freed since the last call, largest first. Shared memory counts once.
  std::vector<TensorChange> detect();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// One line, such as "+ 64.0 MiB on cpu: fc.weight, Float [4096, 4096]".
std::ostream& operator<<(std::ostream& stream, const TensorChange& change);

}  // namespace ampengine
