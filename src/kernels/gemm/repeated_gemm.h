// Many small products by one B, each of which needs the result of the last, as in a recurrent
// layer.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "kernels/gemm/driver.h"

namespace ampengine::kernels::cpu {

/// B's rows are `gates` runs of `units`. Each thread packs all gates of some units once, and keeps
/// them in its cache. It can then finish those units without waiting for the others.
class RepeatedGemm {
 public:
  struct Shape {
    std::int64_t most_rows;  ///< Of any A.
    std::int64_t gates;
    std::int64_t units;
    std::int64_t k;
    std::int64_t repeats;
  };
  /// Operands are rounded to `dtype`, which has 16 bits.
  RepeatedGemm(const InstructionSet& set, const Threads& threads, Dtype dtype, const Matrix& b,
               const Shape& shape);

  /// Puts a b^T into the sums, and calls `finish(first, count)` once for each range of units, on
  /// the thread that has them. `a` has the product's type, and may have no rows.
  using Finish = std::function<void(std::int64_t, std::int64_t)>;
  void multiply(const Matrix& a, std::int64_t rows, const Finish& finish);

  /// (rows, units) in fp32, for a batch of gates.
  [[nodiscard]] const Matrix& sums() const { return sums_; }

 private:
  struct alignas(64) CacheLine {
    float words[16];
  };
  using Memory = std::unique_ptr<CacheLine[]>;
  static Memory allocate(std::int64_t words);

  /// The words of `rows` rows, for all of K.
  [[nodiscard]] std::int64_t words_of(std::int64_t rows) const;
  /// Block `number` along K of the rows that are packed at `words`.
  [[nodiscard]] PackedBlock block(float* words, std::int64_t rows, std::int64_t number) const;
  [[nodiscard]] float* packed_b(std::int64_t slab, std::int64_t gate) const;
  void over_slabs(int worker, const auto& body) const;
  void pack_b();
  void multiply_unpacked(const Matrix& a, std::int64_t rows, const Finish& finish) const;

  const InstructionSet& set_;
  Threads threads_;
  Dtype dtype_;
  const GemmFormat& format_;
  StridedSource b_;
  Shape shape_;
  Partition slabs_;   ///< Of the units.
  Partition blocks_;  ///< Of K.
  int workers_;
  Memory sums_memory_, packed_a_, packed_b_;  ///< The last two are null if packing does not pay.
  Matrix sums_;
};

}  // namespace ampengine::kernels::cpu
