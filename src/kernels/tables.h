// What the kernels read and write besides the tensors. All of it lives in the memory of the
// device that runs them. The tables have no hidden padding, so they can be compared as bytes.
#pragma once

#include <cstdint>

#include "kernels/number_formats.h"

namespace ampengine::kernels {

/// Elements in a chunk: the work of one CUDA block or one CPU call. It is fixed, and sums are
/// formed per chunk and then in order, so that no result depends on the thread count.
inline constexpr std::int64_t kChunkSize = 8192;

/// What a slot's state is. LAMB's is Adam's.
enum class Method : std::uint8_t { kAdam, kCompactAdam, kMuon };

/// One parameter. Its arrays are dense and in the same order. Scan and multiply need only `grad`.
struct Slot {
  void* grad = nullptr;
  void* weight = nullptr;
  void* exp_avg = nullptr;     ///< Or its int8 codes, or Muon's momentum.
  void* exp_avg_sq = nullptr;  ///< Or the uint8 codes of its root.
  std::int64_t* step = nullptr;
  float* master = nullptr;           ///< Of a 16-bit weight, or null.
  std::int8_t* remainder = nullptr;  ///< In place of a bf16 weight's master, with compact state.
  std::uint32_t* scales = nullptr;   ///< Compact state: a word for each group.
  BF16* direction = nullptr;         ///< Muon: written by its first pass, and read by its second.
  double lr_scale = 1;               ///< Muon: the factor for the matrix's shape.
  std::int64_t size = 0;
  std::int64_t first_chunk = 0;
  std::int64_t parameter = 0;  ///< Its place in `Batch::blame`.
  double norm_share = 1;       ///< Below 1 where other ranks add the same gradient to the norm.
  std::int32_t group = 0;
  Dtype dtype = Dtype::kF32;  ///< Of `grad`; the moments are `Real` of it.
  /// Differs only where `grad` is fp32 and there is a master or remainder.
  Dtype weight_dtype = dtype;
  Method method = Method::kAdam;
  std::uint8_t padding[1] = {};
};

/// One parameter group's options.
struct Hyper {
  double lr = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  double momentum = 0;
  bool bias_correction = true;
  bool adamw_mode = true;
  bool grad_averaging = true;
  bool use_nvlamb = false;
  bool nesterov = true;
  std::uint8_t padding[3] = {};
};

/// What a pass learned about some elements.
struct Partial {
  double squares = 0;            ///< Sum of g^2 in a scan, of w^2 in LAMB. NaN if any is NaN.
  double peak = 0;               ///< Largest |g|, as a share of the slot's `gradient_limit`.
  double direction_squares = 0;  ///< Sum of u^2 in LAMB.
};

/// Worked out once a step for each slot.
struct SlotFactors {
  double first_correction = 1;   ///< 1 / (1 - beta1^t)
  double second_correction = 1;  ///< 1 / sqrt(1 - beta2^t)
  double trust = 1;              ///< LAMB's |w| / |u|
  double root_decay = 1;         ///< sqrt(beta2)
  std::int64_t step = 0;         ///< t
};

/// The decision on one step.
struct Verdict {
  double norm = 0;        ///< Unscaled, before clipping.
  double inv_scale = 1;   ///< What unscales the gradients that were scanned.
  double multiplier = 1;  ///< Unscales and clips.
  double lr_factor = 1;
  std::int64_t skip_number = 0;  ///< From 1, in the verdict that first decides to skip a step.
  bool skip = false;
};

/// One parameter's part in the skipped steps so far.
struct Blame {
  std::int64_t skips = 0;
  std::int64_t last_skip = 0;  ///< That step's `Verdict::skip_number`.
};

/// All the tensors of one step on one device.
struct Batch {
  const Slot* slots = nullptr;
  const std::int32_t* chunk_slots = nullptr;  ///< For each chunk, the slot it is part of.
  const Hyper* groups = nullptr;
  SlotFactors* factors = nullptr;  ///< One for each slot.
  Partial* partials = nullptr;     ///< One for each chunk.
  Partial* total = nullptr;
  Blame* blame = nullptr;  ///< One for each parameter, with a slot or not.
  std::int64_t slot_count = 0;
  std::int64_t chunk_count = 0;
  bool any_full = true;      ///< Whether any slot has `Method::kAdam`,
  bool any_compact = false;  ///< and any `Method::kCompactAdam`.
};

AMPENGINE_INLINE std::int64_t chunks_in(std::int64_t size) {
  return (size + kChunkSize - 1) / kChunkSize;
}

/// The largest unscaled gradient that does not overflow. With a master it is only ever fp32.
AMPENGINE_INLINE double gradient_limit(const Slot& slot) {
  return largest(slot.master != nullptr || slot.remainder != nullptr ? Dtype::kF32 : slot.dtype);
}

/// The elements of a slot that one chunk covers.
struct Span {
  std::int64_t offset;
  int length;
};

AMPENGINE_INLINE Span span_of(const Slot& slot, std::int64_t chunk) {
  const std::int64_t offset = (chunk - slot.first_chunk) * kChunkSize;
  const std::int64_t left = slot.size - offset;
  return {.offset = offset, .length = static_cast<int>(left < kChunkSize ? left : kChunkSize)};
}

AMPENGINE_INLINE Partial merge(const Partial& a, const Partial& b) {
  return {.squares = a.squares + b.squares,
          .peak = a.peak > b.peak ? a.peak : b.peak,
          .direction_squares = a.direction_squares + b.direction_squares};
}

}  // namespace ampengine::kernels
