#include "hooks/stock_attention.h"

#include <ATen/ops/bmm.h>

#include "hooks/dispatch.h"

namespace ampengine::detail {
namespace {

bool is_batch_of_matrices(const at::Tensor& x) {
  return x.defined() && x.layout() == at::kStrided && !x.is_nested() && x.dim() == 3;
}

/// Takes the place of LibTorch's kernel, and differs from it only inside an `Autocast` scope. At
/// our own key, which comes later, a model's `bmm` cannot be told from one inside `einsum`.
at::Tensor bmm_under_cuda_autocast(const at::Tensor& a, const at::Tensor& b) {
  const bool widens = c10::impl::tls_is_dispatch_key_included(kAutocastKey) && is_model_call() &&
                      is_stock_scores(a, b);
  const c10::impl::ExcludeDispatchKeyGuard off(c10::DispatchKey::AutocastCUDA);
  const c10::ScalarType type = at::autocast::get_autocast_dtype(at::kCUDA);
  const at::Tensor product = at::bmm(at::autocast::cached_cast(type, a, at::kCUDA),
                                     at::autocast::cached_cast(type, b, at::kCUDA));
  return widens && product.scalar_type() == type ? product.to(at::kFloat) : product;
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
TORCH_LIBRARY_IMPL(aten, AutocastCUDA, library) {
  struct Silent : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  } silent;
  const c10::WarningUtils::WarningHandlerGuard replacing_is_meant(&silent);
  library.impl("bmm", TORCH_FN(bmm_under_cuda_autocast));
}

}  // namespace

bool is_cut_into_heads(const at::Tensor& x) {
  return is_batch_of_matrices(x) &&
         x.strides() == at::IntArrayRef{x.size(2), x.size(0) * x.size(2), 1};
}

bool is_stock_scores(const at::Tensor& query, const at::Tensor& key) {
  return is_cut_into_heads(query) && is_batch_of_matrices(key) && key.stride(1) == 1;
}

}  // namespace ampengine::detail
