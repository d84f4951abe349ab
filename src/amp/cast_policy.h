// Which of LibTorch's operators need their 16-bit arguments cast, beyond what its autocast
// does. cast_policy_table.cpp lists them, and cast_policy.cpp does the casts.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace ampengine::detail {

enum class CastPolicy : std::uint8_t {
  kFp32,         ///< Always in fp32.
  kFp32ForFp16,  ///< In fp32 under fp16 autocast, unless it writes to an argument.
  kPromote,      ///< In fp32 if its tensors differ in type, or as for `kScalarRange`.
  kScalarRange,  ///< In fp32 if a scalar argument is too large for the 16-bit type.
  kOut,  ///< For `out=` forms: as `kPromote`, but a wider input of no dimensions does not count.
};

/// `name` is an operator's, such as "lerp", and stands for its in-place form and all overloads too.
std::optional<CastPolicy> cast_policy_of(std::string_view name);

}  // namespace ampengine::detail
