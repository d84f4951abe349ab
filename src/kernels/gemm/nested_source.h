// A matmul's operand whose rows, and whose K, each run through several dimensions of a tensor. The
// patches of a convolution are one: rows are (image, y, x), and K is (kernel y, kernel x, channel).
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "kernels/gemm/source.h"

namespace ampengine::kernels::cpu {

struct Axis {
  std::int64_t size = 1;
  std::int64_t stride = 0;  ///< In elements. It may be negative.
};

/// Up to four dimensions, counted through as one, with the last the fastest.
class Axes {
 public:
  /// Neighbours that follow each other in memory are joined.
  Axes(std::initializer_list<Axis> axes);

  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] const Axis& innermost() const { return axes_[0]; }
  /// How many elements from `first` on are an equal distance apart.
  [[nodiscard]] std::int64_t run_from(std::int64_t first) const {
    return innermost().size - first % innermost().size;
  }
  [[nodiscard]] std::int64_t offset(std::int64_t index) const;
  /// Writes the offsets of `count` elements from `first` on.
  void offsets(std::int64_t first, int count, std::int64_t* to) const;

 private:
  std::array<Axis, 4> axes_ = {};  ///< From the innermost.
};

class NestedSource final : public OperandSource {
 public:
  /// `dtype` has 16 bits. Reading is fast if the innermost of `rows` or of `k` has a stride of 1.
  NestedSource(void* data, Dtype dtype, const Axes& rows, const Axes& k, std::int64_t batch_stride)
      : data_(static_cast<BF16*>(data)),
        dtype_(dtype),
        rows_(rows),
        k_(k),
        batch_stride_(batch_stride) {}

  Matrix read(const InstructionSet& set, const Block& block, float* scratch) const override;
  [[nodiscard]] bool runs_along_k() const override;

 private:
  BF16* data_;  ///< Only bits are moved, so fp16 passes as bf16.
  Dtype dtype_;
  Axes rows_;
  Axes k_;
  std::int64_t batch_stride_;
};

}  // namespace ampengine::kernels::cpu
