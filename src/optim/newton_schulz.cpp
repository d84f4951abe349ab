#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <map>

#include "hooks/dispatch.h"
#include "optim/aten_update.h"
#include "optim/param_state.h"
#include "runtime/gemm.h"

namespace ampengine::detail {
namespace {

/// Matrices of one shape are worked on together, up to this many elements. That saves a GPU
/// launches, but on the CPU a stack should stay in the cache.
std::int64_t most_in_stack(const at::Tensor& matrix) { return matrix.is_cpu() ? 1 << 21 : 1 << 24; }

/// alpha a b + beta addend, for stacks of square bf16 matrices whose product is symmetric.
at::Tensor symmetric_product(const MatrixRef& a, const MatrixRef& b, const at::Tensor& addend = {},
                             double beta = 1, double alpha = 1) {
  at::Tensor out = a.base().new_empty({a.batches(), a.rows(), a.rows()});
  gemm({.a = a,
        .b = b,
        .dtype = at::kBFloat16,
        .addend = addend,
        .alpha = alpha,
        .beta = beta,
        .is_symmetric = true},
       out);
  return out;
}

/// A step takes X to P X, where P = a + b G + c G^2, and G = X X^T is the Gram matrix of the
/// shorter side. All those commute, so their products are symmetric too.
at::Tensor newton_schulz(at::Tensor x, const kernels::Muon::Options& options) {
  // fp64 keeps the CPU's order of summation, which follows the thread count, out of the result.
  const at::Tensor norms = at::linalg_vector_norm(x, 2, at::IntArrayRef{1, 2}, /*keepdim=*/true,
                                                  x.is_cpu() ? at::kDouble : at::kFloat);
  // Also with eps 0, a direction of zeros must stay one.
  x.div_(norms.clamp_min_(std::max(options.eps, 0x1p-126)).to(at::kBFloat16));

  const auto wide = [is_tall = x.size(1) > x.size(2)](const MatrixRef& matrices) {
    return is_tall ? matrices.t() : matrices;
  };
  const auto without_a = [&](const at::Tensor& gram) {
    return symmetric_product(gram, gram, gram, options.ns_b, options.ns_c);
  };
  // The next Gram matrix is P G P, so two steps need only one pair of products with the long side.
  // More steps at once would lose digits in bf16. Small or nearly square matrices gain nothing.
  constexpr std::int64_t kFewestRows = 256;
  const bool in_pairs = wide(x).rows() >= kFewestRows && wide(x).columns() >= 2 * wide(x).rows();
  at::Tensor next = x.new_empty(x.sizes());
  for (std::int64_t step = 0; step < options.ns_steps; ++step, std::swap(x, next)) {
    const at::Tensor gram = symmetric_product(wide(x), wide(x).t());
    const at::Tensor first = without_a(gram);
    Gemm product{
        .a = first, .b = wide(x), .dtype = at::kBFloat16, .addend = wide(x), .beta = options.ns_a};
    if (in_pairs && ++step < options.ns_steps) {
      const at::Tensor half = symmetric_product(gram, first, gram, options.ns_a);
      const at::Tensor second = without_a(symmetric_product(first, half, half, options.ns_a));
      first.diagonal(0, 1, 2).add_(options.ns_a);
      product.a = symmetric_product(first, second, first, options.ns_a);
      product.addend = {};
    }
    gemm(product, wide(next));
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
  std::map<std::pair<std::int32_t, std::vector<std::int64_t>>, Alike> sets;
  for (const ParamTensors* param : params) {
    if (param->ready != nullptr || param->state->rule != kMuon) continue;
    const at::Tensor& direction = param->state->scratch;
    if (direction.numel() == 0) continue;
    Alike& set = sets[{param->group, direction.sizes().vec()}];
    set.options = &param->options->values().as<kernels::Muon::Options>();
    set.matrices.push_back(direction);
  }
  for (const auto& [key, set] : sets) {
    const auto most = static_cast<std::size_t>(
        std::max<std::int64_t>(1, most_in_stack(set.matrices[0]) / set.matrices[0].numel()));
    for (at::TensorList left = set.matrices; !left.empty();) {
      const at::TensorList some = left.slice(0, std::min(most, left.size()));
      const at::Tensor stack = at::stack(some).flatten(2).contiguous();
      const std::vector<at::Tensor> results = newton_schulz(stack, *set.options).unbind();
      for (std::size_t i = 0; i < some.size(); ++i) some[i].copy_(results[i].view(some[i].sizes()));
      left = left.slice(some.size());
    }
  }
}

}  // namespace ampengine::detail
