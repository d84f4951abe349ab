// Operators that LibTorch has only for CUDA, or that do more there, composed from others. cuDNN's
// attention is left out on purpose: ampengine must not reach it.
#include "cuda/stand_in/cuda_only_operators.h"

#include <ATen/ATen.h>

namespace stand_in {
namespace {

using at::Tensor;

Tensor mm_with_dtype(const Tensor& a, const Tensor& b, c10::ScalarType type) {
  return a.to(type).mm(b.to(type));
}

Tensor& addmm_with_dtype(const Tensor& addend, const Tensor& a, const Tensor& b,
                         c10::ScalarType type, const at::Scalar& beta, const at::Scalar& alpha,
                         Tensor& out) {
  TORCH_CHECK(out.dtype() == type && addend.dtype() == type && addend.sizes() == out.sizes());
  return at::addmm_out(out, addend, a.to(type), b.to(type), beta, alpha);
}

/// `weights` are the softmax's, and `factors` those by which dropout multiplies them.
struct Attention {
  Attention(const Tensor& query, const Tensor& key, bool causal, std::optional<double> given,
            const Tensor& mask = {})
      : scale(given.value_or(1 / std::sqrt(query.size(-1)))) {
    Tensor scores = query.to(at::kFloat).matmul(key.to(at::kFloat).mT()) * scale;
    if (mask.defined()) scores += mask;
    if (causal) scores.masked_fill_(at::ones_like(scores, at::kBool).triu(1), -HUGE_VAL);
    weights = scores.softmax(-1);
  }
  double scale;
  Tensor weights;
};

/// The result, and dropout's factors, which travel to backward in the place of the random state.
std::pair<Tensor, Tensor> attend(const Tensor& query, const Tensor& key, const Tensor& value,
                                 double dropout, bool causal, std::optional<double> scale,
                                 const Tensor& mask = {}) {
  const Tensor weights = Attention(query, key, causal, scale, mask).weights;
  const Tensor factors = at::dropout(at::ones_like(weights), dropout, /*train=*/true);
  return {(weights * factors).matmul(value.to(at::kFloat)).to(query.dtype()), factors};
}

std::tuple<Tensor, Tensor, Tensor> attend_backward(const Tensor& grad, const Tensor& query,
                                                   const Tensor& key, const Tensor& value,
                                                   const Tensor& factors, const Attention& saved) {
  const Tensor wide = grad.to(at::kFloat);
  const Tensor of_weights = wide.matmul(value.to(at::kFloat).mT()) * factors;
  const Tensor of_scores =
      at::_softmax_backward_data(of_weights, saved.weights, -1, at::kFloat) * saved.scale;
  return {of_scores.matmul(key.to(at::kFloat)).to(query.dtype()),
          of_scores.mT().matmul(query.to(at::kFloat)).to(key.dtype()),
          (saved.weights * factors).mT().matmul(wide).to(value.dtype())};
}

/// Grouped keys or values, repeated for each of the query's heads.
Tensor for_each_head(const Tensor& shared, const Tensor& query) {
  return shared.to(at::kFloat).repeat_interleave(query.size(1) / shared.size(1), 1);
}

std::tuple<Tensor, Tensor, Tensor, Tensor, c10::SymInt, c10::SymInt, Tensor, Tensor, Tensor> flash(
    const Tensor& query, const Tensor& key, const Tensor& value, double dropout, bool causal,
    bool /*debug*/, std::optional<double> scale) {
  TORCH_CHECK(at::isReducedFloatingType(query.scalar_type()) && key.dtype() == query.dtype() &&
                  value.dtype() == query.dtype() && query.size(-1) % 8 == 0 &&
                  query.stride(-1) == 1,
              "flash attention takes dense rows of one 16-bit type, a multiple of 8 wide");
  TORCH_CHECK(!causal || query.size(2) == key.size(2),
              "stand-in: flash attention's causal mask for other lengths is not implemented");
  const auto [out, factors] =
      attend(query, for_each_head(key, query), for_each_head(value, query), dropout, causal, scale);
  const auto none = [&] { return query.new_empty({0}); };
  return {out, none(), Tensor(), Tensor(), query.size(2), key.size(2), factors, none(), none()};
}

std::tuple<Tensor, Tensor, Tensor> flash_backward(
    const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
    const Tensor& /*out*/, const Tensor& /*log_sums*/, const Tensor& /*query_starts*/,
    const Tensor& /*key_starts*/, std::int64_t /*queries*/, std::int64_t /*keys*/,
    double /*dropout*/, bool causal, const Tensor& factors, const Tensor& /*offset*/,
    std::optional<double> scale) {
  const Tensor keys = for_each_head(key, query);
  const auto [of_query, of_keys, of_values] = attend_backward(
      grad, query, keys, for_each_head(value, query), factors, {query, keys, causal, scale});
  const auto summed = [&](const Tensor& x) {
    return x.unflatten(1, {key.size(1), -1}).sum(2).to(key.dtype());
  };
  return {of_query, summed(of_keys), summed(of_values)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> efficient(const Tensor& query, const Tensor& key,
                                                     const Tensor& value,
                                                     const std::optional<Tensor>& bias,
                                                     bool /*log_sums*/, double dropout, bool causal,
                                                     std::optional<double> scale) {
  const Tensor mask = bias.value_or(Tensor());
  TORCH_CHECK(key.size(1) == query.size(1), "memory-efficient attention takes no grouped heads");
  TORCH_CHECK(!mask.defined() || (mask.dtype() == query.dtype() &&
                                  mask.sizes() == at::IntArrayRef({query.size(0), query.size(1),
                                                                   query.size(2), key.size(2)}) &&
                                  mask.stride(0) % 8 == 0 && mask.stride(1) % 8 == 0 &&
                                  mask.stride(2) % 8 == 0 && mask.stride(3) == 1),
              "memory-efficient attention takes an expanded, aligned mask of the query's type");
  const auto [out, factors] = attend(query, key, value, dropout, causal, scale, mask);
  return {out, query.new_empty({0}), factors, query.new_empty({0})};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> efficient_backward(
    const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
    const Tensor& mask, const Tensor& /*out*/, const Tensor& /*log_sums*/, const Tensor& factors,
    const Tensor& /*offset*/, double /*dropout*/, std::array<bool, 4> /*wanted*/, bool causal,
    std::optional<double> scale) {
  return std::tuple_cat(
      attend_backward(grad, query, key, value, factors, {query, key, causal, scale, mask}),
      std::tuple(Tensor()));
}

template <Tensor& (*Out)(Tensor&, const Tensor&, std::int64_t, bool)>
Tensor softmax(const Tensor& x, std::int64_t dim, bool half_to_float) {
  Tensor out = x.new_empty(x.sizes(), half_to_float ? at::kFloat : x.scalar_type());
  return Out(out, x.to(out.dtype()), dim, false);
}

/// CUDA's sums 16-bit terms in a wider type.
Tensor embedding_backward(const Tensor& grad, const Tensor& indices, std::int64_t rows,
                          std::int64_t padding, bool by_frequency) {
  TORCH_CHECK(!by_frequency, "stand-in: scale_grad_by_freq is not implemented");
  const Tensor sums = grad.new_zeros({rows, grad.size(-1)}, at::kDouble);
  sums.index_add_(0, indices.flatten(),
                  grad.reshape({indices.numel(), grad.size(-1)}).to(at::kDouble));
  if (padding >= 0) sums[padding].zero_();
  return sums.to(grad.dtype());
}

}  // namespace

void add_cuda_only_operators(torch::Library& library) {
  const auto add = [&](const char* name, auto* function) {
    library.impl(name, torch::dispatch(c10::DispatchKey::CUDA, function));
  };
  add("mm.dtype", mm_with_dtype);
  add("addmm.dtype_out", addmm_with_dtype);
  add("_scaled_dot_product_flash_attention", flash);
  add("_scaled_dot_product_flash_attention_backward", flash_backward);
  add("_scaled_dot_product_efficient_attention", efficient);
  add("_scaled_dot_product_efficient_attention_backward", efficient_backward);
  add("_softmax", softmax<at::_softmax_out>);
  add("_log_softmax", softmax<at::_log_softmax_out>);
  add("embedding_dense_backward", embedding_backward);
  // Without it, LibTorch composes convolutions and norms from other operators.
  at::globalContext().setUserEnabledCuDNN(false);
}

}  // namespace stand_in
