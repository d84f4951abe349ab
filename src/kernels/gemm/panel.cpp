#include "kernels/gemm/panel.h"

namespace ampengine::kernels::cpu {
namespace {

constexpr int kTileStride = kTileColumns + 16;  // spreads the rows over the cache's sets

struct TileScratch {
  PackedOperand kept;
  PackedOperand streamed;
  alignas(64) float sums[kTileRows * kTileStride];
};

/// The time of a panel's stage, counted in multiply-adds. Packing and the epilogue take some too.
std::int64_t work_of(const GemmProblem& problem) {
  const std::int64_t k = std::min<std::int64_t>(problem.k(), kStageWords);
  return problem.m * problem.n * (k + kCostOfValue) + (problem.m + problem.n) * k * kCostOfValue;
}

/// Asks for the memory that the epilogue will write, while the multiply-adds run. With few of
/// those, it would only wait twice.
constexpr std::int64_t kLeastKToPrefetch = 64;
void prefetch(const Epilogue& epilogue, const TileSums& sums) {
  const Matrix& out = epilogue.out;
  if (out.column_stride != 1 || epilogue.row_numbers != nullptr) return;
  const int bytes = sums.columns * (out.dtype == Dtype::kF32 ? 4 : 2);
  for (int i = 0; i < sums.rows; ++i) {
    const auto* row = static_cast<char*>(out.from(sums.first_row + i, sums.first_column).data);
    for (int byte = 0; byte < bytes; byte += 64) __builtin_prefetch(row + byte, 1, /*level 2*/ 2);
  }
}

}  // namespace

Panel::Panel(const Call& call, const GemmFormat& format, const GemmProblem& problem)
    : call_(call),
      format_(format),
      problem_(problem),
      rows_(problem.m, format.mr, kTileRows),
      columns_(problem.n, format.nr, kTileColumns) {
  // More parts of the streamed operand cost no more packing, as long as they fill their strips.
  Partition& parts = call.kept == Side::kA ? columns_ : rows_;
  const std::int64_t least_size = call.kept == Side::kA ? 64 : 24;
  const std::int64_t wanted = std::min<std::int64_t>(kEnoughTiles, work_of(problem) / kLeastWork);
  while (rows_.count * columns_.count < wanted && 2 * parts.count <= parts.units &&
         parts.length >= (parts.count == 1 ? 32 : 2 * parts.count * least_size)) {
    parts.count *= 2;
  }
  if (format.is_guarded()) guard_.emplace(format, rows_, columns_, scratch_.guard);
}

bool Panel::multiply() {
  // Blocks and stages are of equal length, so that no short last one pays for a pass over the sums.
  const int unit = format_.is_guarded() ? 64 : std::max(64, format_.group);
  const Partition terms[2] = {{problem_.terms[0].k, unit, format_.kc},
                              {problem_.terms[1].k, unit, format_.kc}};
  const Partition stages(terms[0].count + terms[1].count, 1,
                         kStageWords * format_.values_per_word / format_.kc);
  const std::int64_t tiles = rows_.count * columns_.count;
  const int workers =
      std::min(static_cast<int>(tiles), threads_for(call_.threads, work_of(problem_)));
  const bool may_steal = problem_.k() >= 32 && work_of(problem_) >= 32 * kLeastWork * workers;
  for (std::int64_t number = 0; number < stages.count && !has_given_up_; ++number) {
    std::array<Stage::KBlock, kMostStageBlocks> blocks{};
    for (int i = 0; i < stages.size(number); ++i) {
      const std::int64_t block = stages.start(number) + i;
      const int term = block < terms[0].count ? 0 : 1;
      const std::int64_t part = block - term * terms[0].count;
      blocks[i] = {.term = term, .k = terms[term].start(part), .kc = terms[term].size(part)};
    }
    const Stage stage{.blocks = std::span(blocks).first(stages.size(number)),
                      .number = number,
                      .last = number + 1 == stages.count};
    if (const Epilogue& epilogue = problem_.epilogue;
        guard_ && stage.last && epilogue.addend.data == epilogue.out.data) {
      saved_addend_ = {scratch_.addend, epilogue.out.dtype, problem_.n, 1};
    }
    hopeless_probes_ = 0;
    for_each_on(call_.threads, workers, tiles, may_steal,
                [&](std::int64_t i) { run_tile(stage, i / kept().count, i % kept().count); });
  }
  return !has_given_up_;
}

GemmProblem Panel::to_repeat() const {
  GemmProblem again = problem_;
  if (saved_addend_.data != nullptr) again.epilogue.addend = saved_addend_;
  return again;
}

void Panel::run_tile(const Stage& stage, std::int64_t streamed_part, std::int64_t kept_part) {
  const Guard::Tile tile = call_.kept == Side::kA ? Guard::Tile{kept_part, streamed_part}
                                                  : Guard::Tile{streamed_part, kept_part};
  const Epilogue& epilogue = problem_.epilogue;
  const TileSums sums = sums_of(stage, tile);
  if (saved_addend_.data != nullptr) {
    call_.set.copy_matrix(epilogue.out.from(sums.first_row, sums.first_column),
                          saved_addend_.from(sums.first_row, sums.first_column), sums.rows,
                          sums.columns);
  }
  if (has_given_up_) return;
  const PackedPart* a = pack(Side::kA, stage, tile);
  const PackedPart* b = pack(Side::kB, stage, tile);
  if (a == nullptr || b == nullptr) {
    has_given_up_ = true;
    return;
  }
  if (!guard_) return multiply_tile(stage, *a, *b, sums, {});

  const SquaredNorms norms = guard_->add_stage(tile, stage, *a, *b);
  multiply_tile(stage, *a, *b, sums, norms);
  // The tiles of the first and of the middle streamed part, where two threads start, are probes. If
  // half of them mostly fail, the rest is skipped, so that little is lost on operands that need
  // fp32 anyway. Whether that happens does not depend on the threads' timing; only how much is
  // skipped.
  const bool is_probe = streamed_part == 0 || streamed_part == streamed().count / 2;
  if (!is_probe && !stage.last) return;
  if (!stage.last) call_.set.run_epilogue({}, sums, norms);
  constexpr double kHopelessShare = 0.4;  // doing that much again loses all that was gained
  const bool is_hopeless = guard_->judge(tile, stage.last ? epilogue.alpha : 1) > kHopelessShare;
  if (is_probe && is_hopeless && ++hopeless_probes_ >= kept().count) has_given_up_ = true;
}

const PackedPart* Panel::pack(Side side, const Stage& stage, Guard::Tile tile) const {
  const bool is_a = side == Side::kA;
  const Partition& parts = is_a ? rows_ : columns_;
  const std::int64_t part = tile[is_a ? 0 : 1];
  const bool is_kept = side == call_.kept;
  const Operand& operand = is_a ? problem_.terms[0].a : problem_.terms[0].b;
  const PackedOperand::Key key{.call = call_.number,
                               .format = &format_,
                               .side = side,
                               .first_row = operand.first_row + (is_kept ? 0 : parts.start(part)),
                               .rows = is_kept ? parts.length : parts.size(part),
                               .stage = stage.number,
                               .parts = is_kept ? parts.count : 1};
  auto& scratch = thread_scratch<TileScratch>();
  return (is_kept ? scratch.kept : scratch.streamed)
      .get(call_.set, key, problem_, stage, parts, part, /*writes_cast=*/tile[is_a ? 1 : 0] == 0);
}

TileSums Panel::sums_of(const Stage& stage, Guard::Tile tile) const {
  TileSums sums{.data = thread_scratch<TileScratch>().sums,
                .stride = kTileStride,
                .first_row = rows_.start(tile[0]),
                .first_column = columns_.start(tile[1]),
                .rows = rows_.size(tile[0]),
                .columns = columns_.size(tile[1])};
  if (stage.number > 0 || !stage.last) {
    sums.stride = round_up(problem_.n, 32) + 16;
    sums.data = scratch_.sums + sums.first_row * sums.stride + sums.first_column;
  }
  return sums;
}

void Panel::multiply_tile(const Stage& stage, const PackedPart& a, const PackedPart& b,
                          const TileSums& sums, const SquaredNorms& norms) const {
  // With all of K in one block, each run of rows can use the same memory, in the level 1 cache.
  const bool in_one_go = stage.number == 0 && stage.last && stage.blocks.size() == 1;
  // The epilogue follows the last block a run of rows at a time, while their sums are in that
  // cache.
  const int run_rows = format_.mr * std::min(4, kTileColumns / sums.columns);
  for (std::size_t block = 0; block < stage.blocks.size(); ++block) {
    const bool finishes = stage.last && block + 1 == stage.blocks.size();
    for (int row = 0; row < sums.rows; row += run_rows) {
      TileSums run = sums;
      run.data += in_one_go ? 0 : row * sums.stride;
      run.first_row += row;
      run.rows = std::min(run_rows, sums.rows - row);
      if (finishes && problem_.k() >= kLeastKToPrefetch) prefetch(problem_.epilogue, run);
      format_.multiply(a.blocks[block], b.blocks[block], row, run, stage.number > 0 || block > 0);
      if (finishes) {
        call_.set.run_epilogue(problem_.epilogue, run,
                               {norms.rows != nullptr ? norms.rows + row : nullptr, norms.columns});
      }
    }
  }
}

}  // namespace ampengine::kernels::cpu
