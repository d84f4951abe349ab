// The list of row kernels. Each launcher compiles all of them, for each type.
#pragma once

#include <type_traits>
#include <variant>

#include "kernels/rows/cross_entropy.h"
#include "kernels/rows/norm.h"
#include "kernels/rows/rotary.h"
#include "kernels/rows/swiglu.h"

namespace ampengine::kernels {

using AnyRowKernel = std::variant<NormForward, NormBackward, Swiglu, Rotary, CrossEntropy>;

/// A kernel with the element types chosen for which it runs.
template <class Kernel, class... Types>
struct TypedKernel : Kernel {
  template <class Team>
  AMPENGINE_INLINE void operator()(const Team& team, std::int64_t item) const {
    Kernel::template run<Types...>(team, item);
  }
};

template <class Stored, class Kernel, class Use>
void visit_as(const Kernel& kernel, const Use& use) {
  if constexpr (std::is_same_v<Kernel, NormForward> || std::is_same_v<Kernel, NormBackward>) {
    if (kernel.fp32_stream) return use(TypedKernel<Kernel, Stored, float>{kernel});
    return use(TypedKernel<Kernel, Stored, Stored>{kernel});
  } else {
    return use(TypedKernel<Kernel, Stored>{kernel});
  }
}

/// Calls `use` with the `TypedKernel`.
template <class Use>
void visit_typed(const AnyRowKernel& any, const Use& use) {
  const auto choose_types = [&](const auto& kernel) {
    switch (kernel.rows.dtype) {  // no default, so that a new type is a compile error
      case Dtype::kF32:
        return visit_as<float>(kernel, use);
      case Dtype::kF16:
        return visit_as<F16>(kernel, use);
      case Dtype::kBF16:
        return visit_as<BF16>(kernel, use);
      case Dtype::kF64:
        return;  // `run_rows` refuses it
    }
  };
  std::visit(choose_types, any);
}

}  // namespace ampengine::kernels
