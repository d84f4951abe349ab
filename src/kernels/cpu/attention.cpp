#include "kernels/cpu/attention.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

namespace ampengine::kernels::cpu {
namespace {

constexpr Threads kThisThread{.count = [] { return 1; }, .run = nullptr};

Matrix transposed(Matrix matrix) {
  std::swap(matrix.row_stride, matrix.column_stride);
  return matrix;
}

/// Works through one head after another on the calling thread.
class HeadWorker {
 public:
  HeadWorker(const InstructionSet& set, const Attention& attention)
      : set_(set),
        in_(attention),
        block_(block_rows(attention)),
        pitch_((attention.time + kRowMultiple - 1) / kRowMultiple * kRowMultiple + kRowMultiple),
        scale_(1 / std::sqrt(static_cast<float>(attention.width))),
        chances_(static_cast<std::size_t>(block_ * pitch_)) {}

  /// Shorter blocks skip more of the masked half; longer ones pack the keys less often.
  static std::int64_t block_rows(const Attention& attention) {
    return attention.time > 256 ? 96 : 48;
  }

  void forward(std::int64_t head, std::int64_t first, const Heads& out) {
    begin_block(head, first);
    for (std::int64_t row = 0; row < rows_; ++row) {
      set_.softmax_dropout(masked(chances_, row, -INFINITY), padded_keys(), mask(row));
    }
    mix(scores(chances_), in_.value, out, 1);
  }

  void backward(std::int64_t head, const Heads& grad_out, const AttentionGradients& gradients) {
    grad_chances_.resize(chances_.size());
    key_sums_.assign(static_cast<std::size_t>(in_.time * in_.width), 0);
    value_sums_.assign(key_sums_.size(), 0);
    for (std::int64_t first = 0; first < in_.time; first += block_) {
      begin_block(head, first);
      score(grad_out, in_.value, grad_chances_, 1);
      for (std::int64_t row = 0; row < rows_; ++row) {
        set_.softmax_dropout_backward(masked(chances_, row, -INFINITY),
                                      masked(grad_chances_, row, 0), padded_keys(), mask(row));
      }
      mix(scores(grad_chances_), in_.key, gradients.query, scale_);
      gather(scores(grad_chances_), in_.query, key_sums_, gradients.key, scale_);
      gather(scores(chances_), grad_out, value_sums_, gradients.value, 1);
    }
  }

 private:
  [[nodiscard]] std::int64_t keys() const { return first_ + rows_; }
  [[nodiscard]] std::int64_t padded_keys() const {
    return (keys() + kRowMultiple - 1) / kRowMultiple * kRowMultiple;
  }
  [[nodiscard]] DropoutMask mask(std::int64_t row) const {
    return {in_.dropout, in_.seed, head_ * in_.time + first_ + row};
  }
  [[nodiscard]] Matrix scores(std::vector<float>& buffer) const {
    return {.data = buffer.data(), .row_stride = pitch_, .column_stride = 1};
  }

  /// The present head, from a given time on.
  [[nodiscard]] Matrix part(const Heads& heads, std::int64_t time) const {
    Matrix matrix = heads.matrix;
    const std::int64_t offset = head_ / in_.heads * matrix.batch_stride +
                                head_ % in_.heads * heads.head_stride + time * matrix.row_stride;
    matrix.data =
        static_cast<std::byte*>(matrix.data) + offset * (matrix.dtype == Dtype::kF32 ? 4 : 2);
    return matrix;
  }

  /// A row of a buffer, with `filler` at the keys that come after its query.
  float* masked(std::vector<float>& buffer, std::int64_t row, float filler) const {
    float* start = buffer.data() + row * pitch_;
    std::fill(start + first_ + row + 1, start + padded_keys(), filler);
    return start;
  }

  void begin_block(std::int64_t head, std::int64_t first) {
    head_ = head;
    first_ = first;
    rows_ = std::min(block_, in_.time - first);
    score(in_.query, in_.key, chances_, scale_);
  }

  /// The block's rows of `by_query` against every row of `by_key` up to the block's end.
  void score(const Heads& by_query, const Heads& by_key, std::vector<float>& to,
             float alpha) const {
    matmul(set_, kThisThread,
           {.a = part(by_query, first_),
            .b = transposed(part(by_key, 0)),
            .out = scores(to),
            .rows = rows_,
            .columns = keys(),
            .depth = in_.width,
            .alpha = alpha});
  }

  /// For each query, the rows of `by_key` weighted and summed.
  void mix(const Matrix& weights, const Heads& by_key, const Heads& out, float alpha) const {
    matmul(set_, kThisThread,
           {.a = weights,
            .b = part(by_key, 0),
            .out = part(out, first_),
            .rows = rows_,
            .columns = in_.width,
            .depth = keys(),
            .alpha = alpha});
  }

  /// For each key, the block's rows of `by_query` weighted and added to its fp32 sum. The last
  /// block reaches every key, and writes the result.
  void gather(const Matrix& weights, const Heads& by_query, std::vector<float>& sums,
              const Heads& out, float alpha) const {
    const Matrix sum{.data = sums.data(), .row_stride = in_.width, .column_stride = 1};
    matmul(set_, kThisThread,
           {.a = transposed(weights),
            .b = part(by_query, first_),
            .addend = first_ > 0 ? sum : Matrix{},
            .out = keys() == in_.time ? part(out, 0) : sum,
            .rows = keys(),
            .columns = in_.width,
            .depth = rows_,
            .alpha = alpha});
  }

  const InstructionSet& set_;
  const Attention& in_;
  std::int64_t block_;
  std::int64_t pitch_;  ///< Padded once more, to keep it off a power of two.
  float scale_;
  std::vector<float> chances_;
  std::vector<float> grad_chances_;
  std::vector<float> key_sums_;
  std::vector<float> value_sums_;
  std::int64_t head_ = 0;
  std::int64_t first_ = 0;
  std::int64_t rows_ = 0;
};

}  // namespace

void attend(const InstructionSet& set, const Threads& threads, const Attention& attention,
            const Heads& out) {
  const std::int64_t block = HeadWorker::block_rows(attention);
  const std::int64_t blocks = (attention.time + block - 1) / block;
  share_out(threads, attention.batches * attention.heads * blocks, 2,
            [&](std::int64_t begin, std::int64_t end) {
              HeadWorker worker(set, attention);
              for (std::int64_t i = begin; i < end; ++i)
                worker.forward(i / blocks, i % blocks * block, out);
            });
}

void attend_backward(const InstructionSet& set, const Threads& threads, const Attention& attention,
                     const Heads& grad_out, const AttentionGradients& gradients) {
  share_out(threads, attention.batches * attention.heads, 1,
            [&](std::int64_t begin, std::int64_t end) {
              HeadWorker worker(set, attention);
              for (std::int64_t head = begin; head < end; ++head)
                worker.backward(head, grad_out, gradients);
            });
}

}  // namespace ampengine::kernels::cpu
