#include "kernels/gemm/repeated_gemm.h"

namespace ampengine::kernels::cpu {

RepeatedGemm::RepeatedGemm(const InstructionSet& set, const Threads& threads, Dtype dtype,
                           const Matrix& b, const Shape& shape)
    : set_(set),
      threads_(threads),
      dtype_(dtype),
      // With so few rows, int16's conversions and its guard would cost more than they save.
      format_(dtype == Dtype::kBF16 && set.bf16 != nullptr ? *set.bf16 : *set.fp32),
      b_(b),
      shape_(shape),
      slabs_(shape.units, format_.nr, kTileColumns),
      blocks_(shape.k, 64, format_.kc),
      workers_(static_cast<int>(std::min<std::int64_t>(
          slabs_.units,
          threads_for(threads, shape.most_rows * shape.gates * shape.units * shape.k)))) {
  slabs_.count = std::min(slabs_.units, round_up(slabs_.count, workers_));
  const bool packs = shape.most_rows > 2 && shape.repeats > 2;
  // The kernel writes whole register tiles. The 16 spreads the rows over the cache's sets.
  const std::int64_t gate_stride = packs ? round_up(shape.units, format_.nr) : shape.units;
  const std::int64_t row_stride = shape.gates * gate_stride + 16;
  sums_memory_ = allocate(round_up(shape.most_rows, format_.mr) * row_stride);
  sums_ = {sums_memory_.get(), Dtype::kF32, row_stride, 1, gate_stride};
  if (!packs) return;
  packed_a_ = allocate(workers_ * words_of(shape.most_rows));
  packed_b_ = allocate(shape.gates * words_of(shape.units));
  pack_b();
}

RepeatedGemm::Memory RepeatedGemm::allocate(std::int64_t words) {
  return std::make_unique_for_overwrite<CacheLine[]>(
      static_cast<std::size_t>(divide_up(words, 16)));
}

std::int64_t RepeatedGemm::words_of(std::int64_t rows) const {
  return round_up(rows, format_.nr) * divide_up(shape_.k, format_.values_per_word);
}

PackedBlock RepeatedGemm::block(float* words, std::int64_t rows, std::int64_t number) const {
  const std::int64_t k = blocks_.start(number);
  return {.words = words + round_up(rows, format_.nr) * (k / format_.values_per_word),
          .rows = static_cast<int>(rows),
          .k = k,
          .kc = blocks_.size(number),
          .scales = nullptr,
          .squares = nullptr,
          .scale_stride = 0};
}

float* RepeatedGemm::packed_b(std::int64_t slab, std::int64_t gate) const {
  return reinterpret_cast<float*>(packed_b_.get()) + shape_.gates * words_of(slabs_.start(slab)) +
         gate * words_of(slabs_.size(slab));
}

void RepeatedGemm::over_slabs(int worker, const auto& body) const {
  const std::int64_t end = slabs_.count * (worker + 1) / workers_;
  for (std::int64_t slab = slabs_.count * worker / workers_; slab < end; ++slab) body(slab);
}

void RepeatedGemm::pack_b() {
  run_kernel_on(threads_, workers_, [&](int worker) {
    over_slabs(worker, [&](std::int64_t slab) {
      for (std::int64_t gate = 0; gate < shape_.gates; ++gate) {
        for (std::int64_t number = 0; number < blocks_.count; ++number) {
          const PackedBlock to = block(packed_b(slab, gate), slabs_.size(slab), number);
          const Block from{0, gate * shape_.units + slabs_.start(slab), to.rows, to.k, to.kc};
          format_.pack_b(
              read_rounded(set_, {.source = &b_}, from, dtype_, thread_scratch<BlockScratch>()),
              to);
        }
      }
    });
  });
}

void RepeatedGemm::multiply(const Matrix& a, std::int64_t rows, const Finish& finish) {
  if (!packed_b_ || rows == 0) return multiply_unpacked(a, rows, finish);
  run_kernel_on(threads_, workers_, [&](int worker) {
    float* const own_a =
        reinterpret_cast<float*>(packed_a_.get()) + worker * words_of(shape_.most_rows);
    for (std::int64_t number = 0; number < blocks_.count; ++number)
      format_.pack_a(a.from(0, blocks_.start(number)), block(own_a, rows, number));
    over_slabs(worker, [&](std::int64_t slab) {
      for (std::int64_t gate = 0; gate < shape_.gates; ++gate) {
        const TileSums sums{
            .data = static_cast<float*>(sums_.from(0, slabs_.start(slab), gate).data),
            .stride = sums_.row_stride,
            .first_row = 0,
            .first_column = 0,
            .rows = static_cast<int>(rows),
            .columns = slabs_.size(slab)};
        for (std::int64_t number = 0; number < blocks_.count; ++number) {
          format_.multiply(block(own_a, rows, number),
                           block(packed_b(slab, gate), sums.columns, number), 0, sums, number > 0);
        }
      }
      finish(slabs_.start(slab), slabs_.size(slab));
    });
  });
}

void RepeatedGemm::multiply_unpacked(const Matrix& a, std::int64_t rows,
                                     const Finish& finish) const {
  const StridedSource source(a);
  if (rows > 0) {
    gemm(set_, threads_, format_,
         {.m = rows,
          .n = shape_.gates * shape_.units,
          .terms = {Term{.a = {.source = &source}, .b = {.source = &b_}, .k = shape_.k}},
          .dtype = dtype_,
          .epilogue = {.out = sums_}});
  }
  constexpr std::int64_t kCostOfFinishing = 128;  // one unit of one row, in multiply-adds
  const int workers =
      std::min(workers_, threads_for(threads_, shape_.most_rows * shape_.units * kCostOfFinishing));
  for_each_on(threads_, workers, slabs_.count, /*may_steal=*/false,
              [&](std::int64_t slab) { finish(slabs_.start(slab), slabs_.size(slab)); });
}

}  // namespace ampengine::kernels::cpu
