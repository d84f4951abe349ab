#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <optional>

#include "ampengine/detail/thread_state.h"

namespace ampengine {
namespace detail {

/// kFloat16 or kBFloat16 as they are, and nothing for kFloat32. Throws for other types.
std::optional<c10::ScalarType> checked_precision(std::optional<c10::ScalarType> dtype,
                                                 const char* call);

}  // namespace detail

/// Runs this thread's operators on one type of device in mixed precision, until the end of the
/// scope, which restores the earlier state. `kFloat32`, `std::nullopt` or `enabled = false`
/// switches autocast off instead. Operators always see the current weights.
class Autocast {
 public:
  [[nodiscard]] Autocast(c10::Device device, std::optional<c10::ScalarType> dtype,
                         bool enabled = true);
  ~Autocast();
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;

 private:
  c10::DeviceType device_;
  bool was_enabled_ = false;
  bool was_caching_ = false;
  detail::KeyState old_key_;
  c10::ScalarType old_dtype_ = c10::ScalarType::Undefined;
  detail::WideningScope old_widening_;
};

}  // namespace ampengine
