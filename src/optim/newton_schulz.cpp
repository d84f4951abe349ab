#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "hooks/dispatch.h"
#include "optim/aten_update.h"
#include "optim/param_state.h"
#include "runtime/gemm.h"

namespace ampengine::detail {
namespace {

/// Matrices of one shape are worked on together, up to this many elements.
constexpr std::int64_t kStackElements = std::int64_t{1} << 24;

/// alpha a b + beta addend, for stacks of bf16 matrices. The addend may be undefined.
at::Tensor multiply_stacks(const at::Tensor& a, const at::Tensor& b, const at::Tensor& addend = {},
                           double beta = 1, double alpha = 1) {
  at::Tensor out = a.new_empty({a.size(0), a.size(1), b.size(2)});
  gemm({.a = a, .b = b, .dtype = at::kBFloat16, .addend = addend, .alpha = alpha, .beta = beta},
       out);
  return out;
}

/// The matrices of `x` have no more rows than columns.
at::Tensor newton_schulz(at::Tensor x, const kernels::Muon::Options& options) {
  // fp64 keeps the CPU's order of summation, which follows the thread count, out of the result.
  const at::Tensor norms = at::linalg_vector_norm(x, 2, at::IntArrayRef{1, 2}, /*keepdim=*/true,
                                                  x.is_cpu() ? at::kDouble : at::kFloat);
  // Also with eps 0, a direction of zeros must stay one.
  x.div_(norms.clamp_min_(std::max(options.eps, 0x1p-126)).to(at::kBFloat16));
  for (std::int64_t step = 0; step < options.ns_steps; ++step) {
    const at::Tensor gram = multiply_stacks(x, x.transpose(1, 2));
    const at::Tensor polynomial = multiply_stacks(gram, gram, gram, options.ns_b, options.ns_c);
    x = multiply_stacks(polynomial, x, x, options.ns_a);
  }
  return x;
}

}  // namespace

void orthogonalise(const std::vector<const ParamTensors*>& params) {
  // An optimizer on its own may be called under the user's autocast.
  const NoAutocast no_autocast;
  struct Alike {
    const kernels::Muon::Options* options = nullptr;
    std::vector<at::Tensor> matrices;
  };
  std::map<std::tuple<std::int32_t, std::int64_t, std::int64_t>, Alike> sets;
  for (const ParamTensors* param : params) {
    if (param->ready != nullptr || param->state->rule != kMuon) continue;
    const at::Tensor& direction = param->state->scratch;
    if (direction.numel() == 0) continue;
    const at::Tensor wide = direction.size(0) > direction.size(1) ? direction.t() : direction;
    Alike& set = sets[{param->group, wide.size(0), wide.size(1)}];
    set.options = &param->options->values().as<kernels::Muon::Options>();
    set.matrices.push_back(wide);
  }
  for (const auto& [key, set] : sets) {
    const auto most = static_cast<std::size_t>(
        std::max<std::int64_t>(1, kStackElements / set.matrices[0].numel()));
    for (at::TensorList left = set.matrices; !left.empty();) {
      const at::TensorList some = left.slice(0, std::min(most, left.size()));
      const std::vector<at::Tensor> results = newton_schulz(at::stack(some), *set.options).unbind();
      for (std::size_t i = 0; i < some.size(); ++i) some[i].copy_(results[i]);
      left = left.slice(some.size());
    }
  }
}

}  // namespace ampengine::detail
