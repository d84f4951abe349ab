// Shows which tensors a thread's operators read and write, through LibTorch's profiler callbacks.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <functional>
#include <vector>

namespace ampengine::detail {

/// Watches this thread while it lives. Watches nest, and each sees all that the inner ones do.
class OperatorWatch {
 public:
  /// Called before the operator runs. It must not throw, and its own operators are not seen.
  using See = std::function<void(const at::Tensor& tensor, bool is_written)>;

  explicit OperatorWatch(See see);
  ~OperatorWatch();
  OperatorWatch(const OperatorWatch&) = delete;
  OperatorWatch& operator=(const OperatorWatch&) = delete;

  /// For what our own kernels read, in no operator.
  static void note_read(const at::Tensor& tensor);

  /// Whether a tensor that is being saved for backward would hold the same bits in another run on
  /// the same values. A workspace does not, as part of it is never written. Nor does anything after
  /// an operator whose threads add in no fixed order.
  [[nodiscard]] bool is_repeatable(const at::Tensor& saved) const;
  [[nodiscard]] bool has_unordered_sums() const { return has_unordered_sums_; }

 private:
  struct RunningOperator {
    c10::SmallVector<const void*, 6> read;
    bool is_ours = false;
    bool skips_elements = false;
    bool fills_indices = true;  ///< It writes all of any indices that it returns.
  };
  static std::unique_ptr<at::ObserverContext> begin(const at::RecordFunction& call);
  static void end(const at::RecordFunction& call, at::ObserverContext* context);
  static void tell_all(const at::Tensor& tensor, bool is_written);

  See see_;
  OperatorWatch* outer_;
  at::RecordFunctionGuard enabled_;
  at::CallbackHandle callback_ = at::INVALID_CALLBACK_HANDLE;
  std::vector<RunningOperator> running_;  ///< An operator may call others.
  bool has_unordered_sums_ = false;
};

}  // namespace ampengine::detail
