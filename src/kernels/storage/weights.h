// The ways in which a weight is stored. Each loads and stores the value that an update works on.
#pragma once

#include <cstdint>

#include "kernels/storage/compact_codes.h"
#include "kernels/tables.h"

namespace ampengine::kernels {

AMPENGINE_INLINE bool is_aligned(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % 16 == 0;
}

/// Weights that are updated as they are stored.
template <class S>
class PlainWeights {
 public:
  AMPENGINE_INLINE PlainWeights(const Slot& slot, std::int64_t offset)
      : weight_(static_cast<S*>(slot.weight) + offset) {}

  [[nodiscard]] AMPENGINE_INLINE bool aligned() const { return is_aligned(weight_); }

  template <class Lanes>
  [[nodiscard]] AMPENGINE_INLINE auto load(int i) const {
    return Lanes::load(weight_ + i);
  }
  template <class Lanes, class V>
  AMPENGINE_INLINE void store(int i, const V& w) const {
    Lanes::store(weight_ + i, w);
  }

 private:
  S* weight_;
};

/// 16-bit weights with fp32 masters. A weight that is not its rounded master was written by the
/// user, and takes the master's place.
template <class S>
class MasteredWeights {
 public:
  AMPENGINE_INLINE MasteredWeights(const Slot& slot, std::int64_t offset)
      : weight_(static_cast<S*>(slot.weight) + offset), master_(slot.master + offset) {}

  [[nodiscard]] AMPENGINE_INLINE bool aligned() const {
    return is_aligned(weight_) && is_aligned(master_);
  }

  template <class Lanes>
  [[nodiscard]] AMPENGINE_INLINE auto load(int i) const {
    return Lanes::template refine<S>(Lanes::load(weight_ + i), Lanes::load(master_ + i));
  }
  template <class Lanes, class V>
  AMPENGINE_INLINE void store(int i, const V& w) const {
    Lanes::store(master_ + i, w);
    Lanes::store(weight_ + i, w);
  }

 private:
  S* weight_;
  float* master_;
};

/// bf16 weights with 8 more bits each. A remainder is at most half a step of bf16, so a weight that
/// the user wrote stands here too.
class SplitWeights {
 public:
  AMPENGINE_INLINE SplitWeights(const Slot& slot, std::int64_t offset)
      : weight_(static_cast<BF16*>(slot.weight) + offset), remainder_(slot.remainder + offset) {}

  [[nodiscard]] AMPENGINE_INLINE bool aligned() const {
    return is_aligned(weight_) && is_aligned(remainder_);
  }

  template <class Lanes>
  [[nodiscard]] AMPENGINE_INLINE auto load(int i) const {
    return with_remainder<Lanes>(Lanes::load(weight_ + i), Lanes::load_bytes(remainder_ + i));
  }
  template <class Lanes, class V, class Words>
  AMPENGINE_INLINE void store(int i, const V& w, const Words& dither) const {
    // Rounding adds to the bits, which would turn a GPU's NaN, 0x7fffffff, into -0. Its replacement
    // is made from bits, since any arithmetic there gives that NaN again.
    const V plain_nan = Lanes::from_bits(Words{} + 0x7fc00000U);
    const Words bits = Lanes::bits(Lanes::unless_nan(w, plain_nan)) + (dither & 0xffU);
    Lanes::template store_byte<1>(remainder_ + i, bits);
    Lanes::store_top_half(weight_ + i, bits + 0x8000U);
  }

 private:
  BF16* weight_;
  std::int8_t* remainder_;
};

}  // namespace ampengine::kernels
