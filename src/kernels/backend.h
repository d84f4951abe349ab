// The one seam between the library and the CPU and CUDA kernels.
#pragma once

#include "kernels/decide.h"
#include "kernels/tables.h"

namespace ampengine::kernels {

/// A `cudaStream_t`; null on the CPU.
using Stream = void*;

/// Every pointer given to a back end is in its device's memory. No call waits for a GPU.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual const char* name() const = 0;

  /// Fills `batch.partials` and `batch.total` from the gradients.
  virtual void scan(const Batch& batch, Stream stream) const = 0;
  virtual void decide(const Decision& decision, Stream stream) const = 0;
  virtual void blame(const Batch& batch, const Verdict* verdict, Stream stream) const = 0;
  virtual void update_scale(ScalerState* state, const ScalerRule* rule, Stream stream) const = 0;

  /// Multiplies the gradients in place, also where the verdict is to skip.
  virtual void multiply(const Batch& batch, const Verdict* verdict, Stream stream) const = 0;

  // These write nothing where the verdict is to skip.
  virtual void adam(const Batch& batch, const Verdict* verdict, Stream stream) const = 0;
  virtual void lamb(const Batch& batch, const Verdict* verdict, Stream stream) const = 0;
  /// `adam` leaves Muon's slots to these. Between them, the caller orthogonalises each `direction`.
  virtual void muon_momentum(const Batch& batch, const Verdict* verdict, Stream stream) const = 0;
  virtual void muon_apply(const Batch& batch, const Verdict* verdict, Stream stream) const = 0;
};

}  // namespace ampengine::kernels
