#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <concepts>
#include <optional>

#include "ampengine/detail/thread_state.h"

namespace ampengine {
namespace detail {

/// Returns `dtype` if it has 16 bits, and `std::nullopt` for fp32. Throws for other types.
std::optional<c10::ScalarType> checked_precision(std::optional<c10::ScalarType> dtype,
                                                 const char* call);
/// Throws unless `matmul_dtype` is unset, or is kInt8 beside a 16-bit `dtype` on the CPU.
void check_matmul_dtype(std::optional<c10::ScalarType> matmul_dtype,
                        std::optional<c10::ScalarType> dtype, c10::DeviceType device,
                        const char* call);

}  // namespace detail

struct AutocastOptions {
  /// `kInt8`: linear layers multiply in 8 bits, forward and backward. It is for the CPU, and needs
  /// a 16-bit `dtype`. An inner scope without it goes back to 16 bits.
  std::optional<c10::ScalarType> matmul_dtype = std::nullopt;
};

/// Runs this thread's operators on one type of device in mixed precision, until the end of the
/// scope, which restores the earlier state. `kFloat32`, `std::nullopt` or `enabled = false`
/// switches autocast off instead. Operators always see the current weights.
class Autocast {
 public:
  [[nodiscard]] Autocast(c10::Device device, std::optional<c10::ScalarType> dtype,
                         const AutocastOptions& options = {});
  /// A template, so that `{}` means the default options and not `false`.
  template <std::convertible_to<bool> Flag>
  [[nodiscard]] Autocast(c10::Device device, std::optional<c10::ScalarType> dtype, Flag enabled)
      : Autocast(device,
                 detail::checked_precision(dtype, "Autocast") && enabled ? dtype : std::nullopt) {}
  ~Autocast();
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;

 private:
  c10::DeviceType device_;
  bool was_enabled_ = false;
  bool was_caching_ = false;
  detail::KeyState old_key_;
  c10::ScalarType old_dtype_ = c10::ScalarType::Undefined;
  c10::ScalarType old_matmul_type_ = c10::ScalarType::Undefined;
  detail::WideningScope old_widening_;
};

}  // namespace ampengine
