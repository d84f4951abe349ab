#include "ampengine/ops/dropout.h"

#include "base/require.h"
#include "ops/kernel_op.h"

namespace ampengine {
namespace detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Multiplying by a mask is its own derivative.
struct ApplyMask {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, double p,
                            std::int64_t seed) {
    context->saved_data["p"] = p;
    context->saved_data["seed"] = seed;
    const at::Tensor x = dense(input._is_zerotensor() ? input.clone() : input.to_dense());
    at::Tensor y = at::empty(x.sizes(), x.options());
    const auto& set = cpu_instruction_set();
    over_pieces(x, [&](const Piece& piece) {
      set.dropout(piece.dtype, piece.of(x), piece.of(y), piece.size,
                  {p, static_cast<std::uint64_t>(seed), piece.chunk});
    });
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    auto& saved = context->saved_data;
    return {LikeBuiltIn<ApplyMask>::apply(grads[0], saved["p"].toDouble(), saved["seed"].toInt())};
  }
};

}  // namespace
}  // namespace detail

at::Tensor dropout(const at::Tensor& x, double p, bool training) {
  detail::require(x.defined(), "dropout: the input is an undefined tensor");
  detail::require(p >= 0 && p <= 1, "dropout: p is ", p, "; it must be from 0 to 1");
  if (!training || p == 0 || p == 1 || !detail::is_ordinary_cpu_tensor(x))
    return at::dropout(x, p, training);
  return detail::LikeBuiltIn<detail::ApplyMask>::apply(x, p, detail::draw_seed());
}

}  // namespace ampengine
