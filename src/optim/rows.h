// Changing the number of a parameter's rows. Each part first makes its new tensors, and returns
// the function that puts them in place, so that an error leaves nothing half changed.
#pragma once

#include <torch/optim/optimizer.h>

#include "optim/state_reader.h"

namespace ampengine::detail {

/// One of the two tensors is defined.
struct RowChange {
  /// These check their arguments.
  static RowChange keeping(const at::Tensor& parameter, const at::Tensor& rows);
  static RowChange appending(const at::Tensor& parameter, const at::Tensor& values);

  /// A tensor with the parameter's rows, after the change. Undefined `new_rows` are zeros.
  [[nodiscard]] at::Tensor of(const at::Tensor& tensor, const at::Tensor& new_rows = {}) const;

  at::Tensor kept = {};  ///< int64 indices.
  at::Tensor added = {};
};

/// For the parameter, its gradient, and its state in the optimizer.
Commit prepare_rows(torch::optim::Optimizer& optimizer, const at::Tensor& parameter,
                    const RowChange& change, const char* call);

}  // namespace ampengine::detail
