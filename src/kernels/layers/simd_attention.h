// One head of attention, a block of queries at a time.
//
// The scores are held transposed, with a row for each key and a vector lane for each query. The
// softmax then needs no sums across lanes, and its results are already in the order in which the
// next matmul reads them. Keys and values are packed once for all of the head's blocks.
#pragma once

#include <cmath>

#include "kernels/gemm/bf16_format.h"
#include "kernels/gemm/fp32_format.h"
#include "kernels/layers/attention.h"
#include "kernels/layers/dropout_mask.h"
#include "kernels/simd/simd_lanes.h"

namespace ampengine::kernels::cpu {

template <class Format>
class HeadAttention {
 public:
  HeadAttention(const Attention& attention, std::int64_t head, const AttentionScratch& scratch)
      : in_(attention),
        scratch_(scratch),
        head_(head),
        all_keys_(static_cast<int>(attention.keys)),
        seen_keys_(
            static_cast<int>(attention.causal && attention.past + attention.queries < attention.keys
                                 ? attention.past + attention.queries
                                 : attention.keys)),
        width_(static_cast<int>(attention.width)),
        width_words_(Pack::words(width_)),
        padded_width_(round_up(width_, kQueries)) {}

  /// For the queries from `begin`, a multiple of `kAttentionBlock`, up to `end`.
  __attribute__((flatten)) void forward(std::int64_t begin, std::int64_t end, const Heads& out) {
    pack_as_rows(in_.key, scratch_.key_rows);
    pack_by_feature(in_.value, 0, seen_keys_, scratch_.by_feature);
    for (first_ = begin; first_ < end; first_ += kQueries) {
      score();
      // The weights are not yet divided by their sum, and take the place of the scores.
      Floats sums[2] = {};
      for (int key = first_key_; key < keys_; key += kPerWord) {
        each_half([&](int half, int lane) {
          Floats weights[kPerWord];
          for (int i = 0; i < kPerWord; ++i) {
            const Floats term = exp_of_score(key + i, half);
            sums[half] += term;
            weights[i] = in_.dropout > 0 ? term * dropout_factors(key + i, half) : term;
          }
          Lanes::store(row(scratch_.scores, key / kPerWord) + lane, Format::join(weights));
        });
      }
      const Floats factors[2] = {reciprocal(sums[0]), reciprocal(sums[1])};
      mix(scratch_.scores, factors, out);
    }
  }

  /// For this head and those after it that share its keys.
  __attribute__((flatten)) void backward(const Heads& grad_out,
                                         const AttentionGradients& gradients) {
    pack_as_rows(in_.key, scratch_.key_rows);
    pack_as_rows(in_.value, scratch_.value_rows);
    pack_by_feature(in_.key, 0, seen_keys_, scratch_.by_feature);
    const std::size_t bytes = sizeof(float) * padded_width_ * round_up(all_keys_, kRows);
    memset(scratch_.key_sums, 0, bytes);
    memset(scratch_.value_sums, 0, bytes);
    const std::int64_t first_head = head_;
    for (std::int64_t i = 0; i < in_.key.shared_by; ++i) {
      head_ = first_head + i;
      for (first_ = 0; first_ < in_.queries; first_ += kQueries)
        backward_block(grad_out, gradients);
    }
    write_sums(scratch_.key_sums, gradients.key);
    write_sums(scratch_.value_sums, gradients.value);
  }

 private:
  using Isa = typename Format::Isa;
  using Lanes = typename Format::Lanes;
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using Pack = Packing<Format>;
  static constexpr int kWidth = Lanes::kWidth;
  static constexpr int kPerWord = Format::kPerWord;
  /// Divides the usual widths and lengths, which the matmul's 6 or 12 would not.
  static constexpr int kRows = kWidth > 8 ? 8 : 4;
  using Registers = RegisterTile<Format, kRows>;
  static constexpr int kQueries = Registers::kNr;
  static_assert(kAttentionBlock % kQueries == 0 && kQueries % kRows == 0);

  static int round_up(int size, int unit) { return (size + unit - 1) / unit * unit; }
  static float* row(float* buffer, std::ptrdiff_t index) { return buffer + index * kQueries; }
  /// The block's queries fill two vectors: `use(which, its first lane)`.
  static void each_half(const auto& use) {
    use(0, 0);
    use(1, kWidth);
  }

  void backward_block(const Heads& grad_out, const AttentionGradients& gradients) {
    score();
    against_keys(scratch_.value_rows, grad_out, [&](int key, Registers& block) {
      block.each([to = row(scratch_.grads, key)](auto i, int lane, Floats x) {
        Lanes::store(to + i * kQueries + lane, x);
      });
    });
    softmax_backward();
    const Floats ones[2] = {Floats{} + 1, Floats{} + 1};
    mix(kPerWord == 1 ? scratch_.grads : scratch_.grad_pairs, ones, gradients.query);
    add_for_keys(scratch_.grads, in_.query, scratch_.key_sums);
    add_for_keys(scratch_.scores, grad_out, scratch_.value_sums);
  }

  /// Where this head's row `time` starts.
  [[nodiscard]] std::int64_t offset(const Heads& heads, std::int64_t time) const {
    return head_ / in_.heads * heads.matrix.batch_stride +
           head_ % in_.heads / heads.shared_by * heads.head_stride + time * heads.matrix.row_stride;
  }

  [[nodiscard]] Matrix rows_from(const Heads& heads, std::int64_t time) const {
    Matrix rows = heads.matrix;
    with_type(rows.data, rows.dtype, [&](auto* data) { rows.data = data + offset(heads, time); });
    return rows;
  }

  /// Packs all keys or values, for a matmul that sums over the features.
  void pack_as_rows(const Heads& heads, float* to) const {
    Pack::template pack_rows<kRows>(rows_from(heads, 0), seen_keys_, width_, to);
  }

  /// Packs `count` rows, for a matmul that sums over them.
  void pack_by_feature(const Heads& heads, std::int64_t first, int count, float* to) const {
    Pack::template pack_strips<kQueries>(rows_from(heads, first).t(), width_, count, to);
  }

  /// Multiplies packed keys or values by the block's rows of `by_query`: `use(first key, sums)`.
  void against_keys(const float* key_rows, const Heads& by_query, const auto& use) const {
    Pack::template pack_strips<kQueries>(rows_from(by_query, first_), queries_, width_,
                                         scratch_.block);
    for (int key = first_key_; key < keys_; key += kRows) {
      Registers block(key_rows + std::ptrdiff_t{key} * width_words_, width_words_, 1,
                      scratch_.block, width_words_);
      use(key, block);
    }
  }

  /// Starts the block at `first_`: works out its masked scores, and each query's largest.
  void score() {
    queries_ = static_cast<int>(in_.queries - first_ < kQueries ? in_.queries - first_ : kQueries);
    const std::int64_t place = in_.past + first_;  // of the block's first query among the keys
    keys_ =
        in_.causal && place + queries_ < all_keys_ ? static_cast<int>(place) + queries_ : all_keys_;
    const std::uint32_t* labels =
        in_.labels == nullptr ? nullptr
                              : in_.labels + head_ / in_.heads * (in_.keys + kAttentionBlock);
    if (labels != nullptr) first_key_ = first_key_of(labels + place);
    if (in_.dropout > 0) draw_dropout_keys();
    const bool masked = in_.mask.matrix.data != nullptr;
    if (masked) load_mask();
    Floats peaks[2] = {Floats{} - INFINITY, Floats{} - INFINITY};
    against_keys(scratch_.key_rows, in_.query, [&](int key, Registers& block) {
      float* const to = row(scratch_.scores, key);
      block.each([scale = in_.scale](auto /*i*/, int /*lane*/, Floats& x) { x *= scale; });
      if (masked)
        block.each([&](auto i, int lane, Floats& x) { x += Lanes::load(row(to, i) + lane); });
      if (key + kRows > (in_.causal && place < keys_ ? place : keys_)) hide_unseen(key, block);
      if (labels != nullptr) hide_other_documents(labels + key, labels + place, block);
      block.each([&](auto i, int lane, Floats x) {
        peaks[lane / kWidth] = Isa::max(x, peaks[lane / kWidth]);  // the sum will notice a NaN
        Lanes::store(row(to, i) + lane, x);
      });
    });
    // A query whose keys are all masked gets weights of 0, as in LibTorch.
    each_half([&](int half, int /*lane*/) {
      peaks_[half] = masked || labels != nullptr
                         ? (peaks[half] == -INFINITY ? Floats{} : peaks[half])
                         : peaks[half];
    });
  }

  /// Puts the block's part of the additive mask where its scores will be.
  void load_mask() const {
    Packing<Fp32Format<Isa>>::template pack_strips<kQueries>(rows_from(in_.mask, first_), queries_,
                                                             keys_, scratch_.scores);
    memset(row(scratch_.scores, keys_), 0,
           sizeof(float) * kQueries * (round_up(keys_, kRows) - keys_));
  }

  /// Masks the keys past the last and, in causal attention, those after their query.
  void hide_unseen(int key, Registers& block) const {
    const auto last_key = static_cast<std::uint32_t>(keys_ - 1);
    Words last_seen[2] = {Words{} + last_key, Words{} + last_key};
    if (in_.causal) {
      each_half([&](int half, int lane) {
        const Words own =
            Lanes::lane_numbers() + static_cast<std::uint32_t>(in_.past + first_ + lane);
        last_seen[half] = own < last_key ? own : last_seen[half];
      });
    }
    block.each([&](auto i, int lane, Floats& x) {
      x = last_seen[lane / kWidth] >= static_cast<std::uint32_t>(key + i) ? x : Floats{} - INFINITY;
    });
  }

  /// The keys before the earliest document of the block's queries are skipped.
  [[nodiscard]] int first_key_of(const std::uint32_t* of_queries) const {
    std::uint32_t first = of_queries[0];
    for (int i = 1; i < queries_; ++i) first = of_queries[i] < first ? of_queries[i] : first;
    return static_cast<int>(first) / kRows * kRows;
  }

  static void hide_other_documents(const std::uint32_t* of_keys, const std::uint32_t* of_queries,
                                   Registers& block) {
    Words own[2];
    memcpy(own, of_queries, sizeof(own));
    block.each([&](auto i, int lane, Floats& x) {
      x = own[lane / kWidth] == of_keys[i] ? x : Floats{} - INFINITY;
    });
  }

  [[nodiscard]] Floats exp_of_score(int key, int half) const {
    return exp_of_negative<Isa>(
        Lanes::load(row(scratch_.scores, key) + std::int64_t{half} * kWidth) - peaks_[half]);
  }
  static Floats reciprocal(Floats sums) { return sums == 0 ? Floats{} : 1.0F / sums; }

  /// Each query has a dropout mask of its own.
  void draw_dropout_keys() {
    for (int lane = 0; lane < kQueries; ++lane) {
      const DropoutMask mask = dropout_.for_run(in_.seed, head_ * in_.queries + first_ + lane);
      first_keys_[lane / kWidth][lane % kWidth] = mask.first_key;
      second_keys_[lane / kWidth][lane % kWidth] = mask.second_key;
    }
  }
  [[nodiscard]] Floats dropout_factors(int key, int half) const {
    return dropout_.template factors_at<Floats>(first_keys_[half] + static_cast<std::uint32_t>(key),
                                                second_keys_[half]);
  }

  /// Turns the scores into the weights after dropout, and the gradients of those weights into the
  /// gradients of the unscaled scores. Both come out in the operands' format.
  void softmax_backward() {
    const int keys = round_up(keys_, kRows);
    Floats sums[2] = {};
    Floats products[2] = {};
    for (int key = first_key_; key < keys; ++key) {
      each_half([&](int half, int lane) {
        const Floats term = exp_of_score(key, half);
        const Floats factors = in_.dropout > 0 ? dropout_factors(key, half) : Floats{} + 1;
        const Floats product = term * factors * Lanes::load(row(scratch_.grads, key) + lane);
        sums[half] += term;
        products[half] += product;
        // The sign remembers what was dropped, which is cheaper than hashing again.
        Lanes::store(row(scratch_.scores, key) + lane, factors == 0 ? -term : term);
        Lanes::store(row(scratch_.grads, key) + lane, product);
      });
    }
    Floats means[2];
    Floats to_grad[2];
    Floats to_weight[2];
    each_half([&](int half, int /*lane*/) {
      const Floats factor = reciprocal(sums[half]);
      means[half] = products[half] * factor;
      to_grad[half] = factor * in_.scale;
      to_weight[half] = factor * dropout_.scale;
    });
    for (int key = first_key_; key < keys; key += kPerWord) {
      each_half([&](int half, int lane) {
        Floats grads[kPerWord];
        for (int i = 0; i < kPerWord; ++i) {
          float* const scores = row(scratch_.scores, key + i);
          float* const products_then_grads = row(scratch_.grads, key + i);
          const Floats term = Lanes::load(scores + lane);
          const Floats product = Lanes::load(products_then_grads + lane);
          grads[i] = (product - Lanes::magnitude(term) * means[half]) * to_grad[half];
          Format::store_along_k(products_then_grads, lane, grads[i]);
          Format::store_along_k(scores, lane, Lanes::at_least(term, 0) * to_weight[half]);
        }
        if (kPerWord > 1)
          Lanes::store(row(scratch_.grad_pairs, key / kPerWord) + lane, Format::join(grads));
      });
    }
  }

  /// For each query, the rows in `by_feature` weighted, summed, and times its factor.
  void mix(float* weights, const Floats (&factors)[2], const Heads& out) const {
    const std::ptrdiff_t all_words = Pack::words(seen_keys_);
    const int skipped = first_key_ / kPerWord;
    for (int feature = 0; feature < round_up(width_, kWidth); feature += kRows) {
      Registers block(
          row(scratch_.by_feature, feature / kQueries * all_words + skipped) + feature % kQueries,
          1, kQueries, row(weights, skipped), Pack::words(keys_) - skipped);
      block.each([&, to = row(scratch_.block, feature)](auto i, int lane, Floats x) {
        Lanes::store(row(to, i) + lane, x * factors[lane / kWidth]);
      });
    }
    with_type(out.matrix.data, out.matrix.dtype, [&](auto* data) {
      write_transposed(data + offset(out, first_), out.matrix.row_stride);
    });
  }

  template <class S>
  __attribute__((noinline)) void write_transposed(S* to, std::int64_t row_stride) const {
    for (int lane = 0; lane < queries_; lane += kWidth) {
      const int rows = queries_ - lane < kWidth ? queries_ - lane : kWidth;
      Lanes::over_vectors(width_, [&](std::int64_t feature, auto count) {
        Floats square[kWidth];
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i)
          square[i] = Lanes::load(row(scratch_.block, feature + i) + lane);
        Lanes::transpose(square);
        for (int i = 0; i < rows; ++i)
          Lanes::store(to + (lane + i) * row_stride + feature, count, square[i]);
      });
    }
  }

  /// For each key, the block's rows of `by_query` weighted and added to its fp32 sums.
  void add_for_keys(float* weights, const Heads& by_query, float* sums) const {
    pack_by_feature(by_query, first_, queries_, scratch_.block);
    const int words = Pack::words(queries_);
    const std::ptrdiff_t pitch = padded_width_;
    for (int key = first_key_; key < keys_; key += kRows) {
      for (std::ptrdiff_t feature = 0; feature < width_; feature += kQueries) {
        Registers block(row(weights, key), kQueries, 1, scratch_.block + feature * words, words);
        block.each([&, to = sums + key * pitch + feature](auto i, int lane, Floats x) {
          Lanes::store(to + i * pitch + lane, Lanes::load(to + i * pitch + lane) + x);
        });
      }
    }
  }

  void write_sums(const float* sums, const Heads& out) const {
    with_type(out.matrix.data, out.matrix.dtype, [&](auto* data) {
      data += offset(out, 0);
      for (int key = 0; key < all_keys_; ++key) {
        Lanes::over_vectors(width_, [&](std::int64_t i, auto count) {
          Lanes::store(data + i, count, Lanes::load(sums + i));
        });
        data += out.matrix.row_stride;
        sums += padded_width_;
      }
    });
  }

  Floats peaks_[2] = {};
  Words first_keys_[2] = {};
  Words second_keys_[2] = {};
  const Attention in_;
  const AttentionScratch scratch_;
  const DropoutMask dropout_{in_.dropout, in_.seed, 0};
  std::int64_t head_;
  const int all_keys_;
  const int seen_keys_;  ///< By any query. The others are never read.
  const int width_;
  const int width_words_;
  const int padded_width_;
  // The present block: its first query, the number of its queries, and the keys that they see,
  // which are those from `first_key_` up to `keys_`.
  std::int64_t first_ = 0;
  int queries_ = 0;
  int first_key_ = 0;
  int keys_ = 0;
};

/// Calls `use(format)` with the fastest format for this type. int16 is not among them: with a K of
/// 64 and blocks of 32 queries, these products are below the size at which the matmul gains from
/// it.
template <class Isa>
AMPENGINE_INLINE void with_format(Dtype dtype, const auto& use) {
  if constexpr (HasBf16Unit<Isa>) {
    if (dtype == Dtype::kBF16) return use(Bf16Format<Isa>{});
  }
  return use(Fp32Format<Isa>{});
}

template <class Isa>
void attend_head(const Attention& attention, std::int64_t head, std::int64_t begin,
                 std::int64_t end, const Heads& out, const AttentionScratch& scratch) {
  with_format<Isa>(attention.query.matrix.dtype, [&]<class Format>(Format) {
    HeadAttention<Format>(attention, head, scratch).forward(begin, end, out);
  });
}

template <class Isa>
void attend_head_backward(const Attention& attention, std::int64_t head, const Heads& grad_out,
                          const AttentionGradients& gradients, const AttentionScratch& scratch) {
  with_format<Isa>(attention.query.matrix.dtype, [&]<class Format>(Format) {
    HeadAttention<Format>(attention, head * attention.key.shared_by, scratch)
        .backward(grad_out, gradients);
  });
}

}  // namespace ampengine::kernels::cpu
