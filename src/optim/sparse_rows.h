#pragma once

#include "optim/param_state.h"
#include "optim/param_tensors.h"

namespace ampengine::detail {

/// Dense copies of the rows of a weight, its master and its state for which a sparse gradient has
/// values. An update runs on those as on any parameter, and so costs by their number.
class SparseRows {
 public:
  /// `whole` has all but its gradient.
  SparseRows(const at::Tensor& sparse_grad, const ParamTensors& whole);

  [[nodiscard]] std::size_t parameter() const { return whole_.parameter; }
  /// Gives the parameter the copies, which live as long as this does. It loses its average, which
  /// moves in all rows.
  void stand_in_for(ParamTensors& param) const;
  void write_back() const;

 private:
  [[nodiscard]] at::Tensor rows_of(const at::Tensor& tensor) const;
  void write_rows(const at::Tensor& tensor, const at::Tensor& rows) const;

  ParamTensors whole_;
  at::Tensor indices_;  ///< (sparse dimensions, rows), without repeats.
  at::Tensor grad_, weight_, master_;
  FusedParamState state_;
};

}  // namespace ampengine::detail
