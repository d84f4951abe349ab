// Makes gradients true. The loss scale lives only inside a backward pass: it comes off where a
// gradient reaches a leaf. Every pass of the program comes through here, whoever starts it.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

namespace ampengine::detail {

class LossScale;

/// Where a pass comes from, as one of the optimizers that it reaches sees it.
enum class PassKind : std::uint8_t {
  kOwnBackward,   ///< Its wrapper's `backward`.
  kOwnScaler,     ///< A loss from its wrapper's `scaler().scale`.
  kOtherWrapper,  ///< Either of those, of another wrapper.
  kLoneScaler,    ///< A loss from a `GradScaler` that is used alone, whose scale stays on.
  kPlain,         ///< Any other `backward()`, of a loss that the user may have scaled by hand.
};

/// How a pass's gradient g joins a parameter's: `.grad` becomes keep x `.grad` + share x g.
struct Blend {
  double keep = 1;
  double share = 1;
  at::Tensor on_device = {};  ///< If defined, it holds the two factors, and those above are stale.
  bool widens = false;        ///< A 16-bit parameter's `.grad` is fp32.
};

/// The step of a wrapped optimizer, which hears of each pass that reaches one of its parameters.
class GradientOwner : public std::enable_shared_from_this<GradientOwner> {
 public:
  GradientOwner() = default;
  GradientOwner(const GradientOwner&) = delete;
  GradientOwner& operator=(const GradientOwner&) = delete;
  virtual ~GradientOwner() = default;

  [[nodiscard]] virtual const LossScale& scale() const = 0;
  [[nodiscard]] virtual const std::vector<at::Tensor>& weights() const = 0;

  virtual Blend begin_pass(PassKind kind) = 0;
  /// Whether this optimizer's own scaled backward pass has made one of its gradients overflow.
  virtual at::Tensor find_overflow() = 0;
  /// `overflowed` is one fp32 number, 0 or 1, and undefined if the pass had no loss scale.
  virtual void end_pass(PassKind kind, const at::Tensor& overflowed) = 0;

  std::recursive_mutex pass_mutex;  ///< Several threads may run passes at once.
  std::atomic<int> passes = 0;      ///< How many are running.
};

/// What `LossScale::scale` leaves on a loss.
struct LossMark {
  const LossScale* scaler = nullptr;  ///< Null for a `GradScaler` alone, whose scale stays on.
  at::Tensor scale = {};              ///< Undefined if the loss is not scaled.
  std::int64_t version = 0;           ///< Two marks of one scaler and version have the same scale.
  GradientOwner* caller = nullptr;    ///< The step whose `backward` is running, if any.
};

/// Installs our layer over the autograd engine, which sees every later backward pass.
void watch_backward_passes();

}  // namespace ampengine::detail
