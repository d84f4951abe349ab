// The interface between the library and the optimizer's CPU and CUDA kernels.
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

  /// `pass` is a `kPassId` of passes.h.
  virtual void run(int pass, const PassInputs& inputs, Stream stream) const = 0;
  virtual void decide(const DecisionInputs& inputs, Stream stream) const = 0;
  virtual void update_scale(LossScaleState* state, const LossScaleOptions* options,
                            Stream stream) const = 0;
};

}  // namespace ampengine::kernels
