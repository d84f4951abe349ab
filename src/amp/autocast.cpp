#include "ampengine/amp/autocast.h"

#include <ATen/autocast_mode.h>

#include "base/require.h"
#include "hooks/dispatch.h"
#include "hooks/widening_scope.h"
#include "step/backward_pass.h"

namespace ampengine {

std::optional<c10::ScalarType> detail::checked_precision(std::optional<c10::ScalarType> dtype,
                                                         const char* call) {
  if (!dtype || *dtype == at::kFloat) return std::nullopt;
  require(*dtype == at::kHalf || *dtype == at::kBFloat16, call, ": dtype is ", *dtype,
          "; choose torch::kFloat16, torch::kBFloat16, or torch::kFloat32 for no autocast");
  return dtype;
}

void detail::check_matmul_dtype(std::optional<c10::ScalarType> matmul_dtype,
                                std::optional<c10::ScalarType> dtype, c10::DeviceType device,
                                const char* call) {
  if (!matmul_dtype) return;
  require(*matmul_dtype == at::kChar, call, ": matmul_dtype is ", *matmul_dtype,
          "; it must be torch::kInt8, or unset");
  require(checked_precision(dtype, call).has_value(), call,
          ": matmul_dtype needs the dtype torch::kBFloat16 or torch::kFloat16");
  require(device == at::kCPU, call, ": matmul_dtype is for the CPU, and the device is ", device,
          "; leave it unset");
}

Autocast::Autocast(c10::Device device, std::optional<c10::ScalarType> dtype,
                   const AutocastOptions& options)
    : device_(device.type()) {
  dtype = detail::checked_precision(dtype, "Autocast");
  detail::check_matmul_dtype(options.matmul_dtype, dtype, device_, "Autocast");
  detail::require(at::autocast::is_autocast_available(device_), "Autocast: the device is ", device_,
                  ", for which LibTorch has no autocast; use the CPU or CUDA");
  const bool on = dtype.has_value();
  if (on) detail::watch_backward_passes();  // for the sums of 16-bit gradients
  if (device.is_cpu()) {
    old_widening_ = detail::enter_widening(on);
    old_matmul_type_ = detail::exchange_matmul_type(options.matmul_dtype.value_or(at::kFloat));
  }
  old_key_ = detail::exchange_autocast_key({.included = true, .excluded = false});

  was_enabled_ = at::autocast::is_autocast_enabled(device_);
  old_dtype_ = at::autocast::get_autocast_dtype(device_);
  was_caching_ = at::autocast::is_autocast_cache_enabled();
  at::autocast::set_autocast_enabled(device_, on);
  if (on) {
    at::autocast::set_autocast_dtype(device_, *dtype);
    // LibTorch's cast cache is keyed by the tensor alone. It could return a cast made before an
    // update, in another type, on another thread, or under no-grad, which passes no gradient.
    at::autocast::set_autocast_cache_enabled(false);
  }
}

Autocast::~Autocast() {
  at::autocast::set_autocast_cache_enabled(was_caching_);
  at::autocast::set_autocast_dtype(device_, old_dtype_);
  at::autocast::set_autocast_enabled(device_, was_enabled_);
  detail::exchange_autocast_key(old_key_);
  if (device_ != c10::kCPU) return;
  detail::exchange_matmul_type(old_matmul_type_);
  detail::leave_widening(old_widening_);
}

}  // namespace ampengine
