// Warns when the cast of a 16-bit model's fp32 argument changes what that argument means.
#include <atomic>

#include "ampengine/amp/naive_amp.h"
#include "base/log.h"
#include "hooks/dispatch.h"
#include "hooks/thread_modes.h"
#include "runtime/devices.h"
#include "runtime/layout.h"

namespace ampengine::detail {

class ArgumentWatch {
 public:
  void check(const at::Tensor& argument, const at::Tensor& cast) {
    if (warned_ || argument.layout() != at::kStrided || argument.is_nested() || argument.is_meta())
      return;
    // Reading a GPU tensor's values synchronises, so only the first few arguments are checked.
    constexpr std::int64_t kGpuChecks = 16;
    if (!argument.is_cpu() && (is_capturing(argument.device()) || gpu_checks_++ >= kGpuChecks))
      return;
    const NoAutocast no_autocast;
    const OrdinaryThread ordinary;
    const char* change = change_of_meaning(argument.detach(), cast.detach());
    if (change == nullptr || warned_.exchange(true)) return;
    log(LogLevel::kWarning,
        c10::str("forward: the cast to ", cast.scalar_type(), " changed an fp32 argument of shape ",
                 argument.sizes(), ": ", change,
                 "; pass it as int64 or fp64, which are not cast, or turn cast_inputs off"));
  }

 private:
  /// Rounding is harmless for ordinary features, but not for time steps, positions or ids.
  static const char* change_of_meaning(const at::Tensor& argument, const at::Tensor& cast) {
    // bf16 holds every whole number up to here, and fp16 more.
    constexpr double kAlwaysExact = 256;
    // Large negative values are as a rule additive masks, which mean the same when they are
    // rounded.
    if (argument.numel() == 0 || argument.max().item<double>() <= kAlwaysExact) return nullptr;
    if (!stays_finite(argument, cast.scalar_type()))
      return "a value is too large, and became infinite";
    return argument.round().equal(argument) && !cast.to(at::kFloat).equal(argument)
               ? "it holds whole numbers, such as time steps or ids, and some became others"
               : nullptr;
  }

  std::atomic<bool> warned_ = false;
  std::atomic<std::int64_t> gpu_checks_ = 0;
};

std::shared_ptr<ArgumentWatch> watch_arguments() { return std::make_shared<ArgumentWatch>(); }

void note_cast(ArgumentWatch& watch, const at::Tensor& argument, const at::Tensor& cast) {
  watch.check(argument, cast);
}

}  // namespace ampengine::detail
