#include "kernels/gemm/packed_operand.h"

namespace ampengine::kernels::cpu {

const PackedPart* PackedOperand::get(const InstructionSet& set, const Key& key,
                                     const GemmProblem& panel, const Stage& stage,
                                     const Partition& parts, std::int64_t part, bool writes_cast) {
  const GemmFormat& format = *key.format;
  const auto operand_of = [&](int term) {
    return key.side == Side::kA ? panel.terms[term].a : panel.terms[term].b;
  };
  if (key != key_) is_packed_.reset();
  key_ = key;
  // With one place for all parts, the key's first row tells which of them is there.
  const std::int64_t place = key.parts == 1 ? 0 : part;
  PackedPart& packed = parts_[place];
  writes_cast = writes_cast && (operand_of(0).cast.data || operand_of(1).cast.data);
  if (is_packed_[place] && !writes_cast) return &packed;
  is_packed_[place] = false;

  const auto words_of = [&](const Stage::KBlock& block) {
    return divide_up(round_up(block.kc, format.k_unit), format.values_per_word);
  };
  std::int64_t row_words = 0;
  packed.groups = 0;
  for (const Stage::KBlock& block : stage.blocks) {
    row_words += words_of(block);
    if (format.group > 0) packed.groups += static_cast<int>(divide_up(block.kc, format.group));
  }
  const int strip = key.side == Side::kA ? format.nr / 2 : format.nr;
  const std::int64_t pitch = round_up(divide_up(parts.units, parts.count) * parts.unit, strip);
  float* words = words_ + place * pitch * row_words;
  float* scales = scales_ + place * pitch * 2 * packed.groups;

  const int rows = parts.size(part);
  for (std::size_t i = 0; i < stage.blocks.size(); ++i) {
    const Stage::KBlock& block = stage.blocks[i];
    packed.blocks[i] = {.words = words,
                        .rows = rows,
                        .k = block.k,
                        .kc = block.kc,
                        .scales = scales,
                        .squares = scales + pitch * packed.groups,
                        .scale_stride = pitch};
    Operand operand = operand_of(block.term);
    if (!writes_cast) operand.cast = {};
    const Matrix values =
        read_rounded(set, operand, {0, parts.start(part), rows, block.k, block.kc}, panel.dtype,
                     thread_scratch<BlockScratch>());
    if (!(key.side == Side::kA ? format.pack_a : format.pack_b)(values, packed.blocks[i]))
      return nullptr;
    words += pitch * words_of(block);
    if (format.group > 0) scales += pitch * divide_up(block.kc, format.group);
  }
  is_packed_[place] = true;
  return &packed;
}

}  // namespace ampengine::kernels::cpu
