// To add an operator, put its name in one list. tests/peers/operator_test.py finds those that need
// it, by running PyTorch's own samples of each.
#include <algorithm>
#include <span>

#include "amp/cast_policy.h"

namespace ampengine::detail {
namespace {

// A name that ends in * stands for all that start so.
// clang-format off

/// They have no 16-bit kernel, in forward or in backward, or one that gives wrong results.
constexpr std::string_view kWithoutKernel[] = {
    "special_*", "fft_*", "linalg_chol*", "linalg_cond", "linalg_det", "linalg_eig*",
    "linalg_householder_product", "linalg_inv*", "linalg_ldl*", "linalg_lstsq", "linalg_lu*",
    "linalg_matrix_exp", "linalg_matrix_norm", "linalg_matrix_power", "linalg_matrix_rank",
    "linalg_norm", "linalg_pinv", "linalg_qr", "linalg_slogdet", "linalg_solve*", "linalg_svd*",
    "linalg_tensor*", "linalg_vander", "det", "logdet", "slogdet", "lu_unpack", "matrix_exp",
    "matrix_power", "nuclear_norm", "pdist", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa",
    "complex", "cumprod", "rrelu", "histc", "histogram", "histogramdd", "sparse_sampled_addmm"};

/// fp16 ends at 65,504, so the square of 300 is infinite. CUDA's autocast runs these in fp32. The
/// CPU's, which was made for bf16, does not.
constexpr std::string_view kCanOverflow[] = {
    "pow", "exp", "expm1", "cosh", "sinh", "tan", "reciprocal", "rsqrt", "sum", "cumsum",
    "logsumexp", "norm", "linalg_vector_norm", "frobenius_norm", "dist", "renorm",
    "cosine_similarity"};

/// Their tensors must have one type.
constexpr std::string_view kOfOneType[] = {
    "index_put", "index_add", "index_copy", "index_reduce", "scatter", "scatter_add",
    "scatter_reduce", "masked_scatter", "put", "lerp", "dot", "vdot", "inner", "mv", "addmv",
    "tensordot", "bilinear", "cross", "linalg_cross", "embedding_bag", "heaviside", "isclose",
    "allclose", "meshgrid", "cartesian_prod", "addr", "_sparse_mm",
    "_unsafe_masked_index_put_accumulate"};

/// They throw if a scalar, such as a mask's -1e9, does not fit the tensor's type.
constexpr std::string_view kTakeScalars[] = {
    "masked_fill", "index_fill", "where", "clamp", "clamp_min", "clamp_max", "clip", "hardtanh",
    "threshold", "constant_pad_nd", "full_like"};

// clang-format on

bool lists(std::span<const std::string_view> patterns, std::string_view name) {
  return std::ranges::any_of(patterns, [&](std::string_view pattern) {
    return pattern.ends_with('*') ? name.starts_with(pattern.substr(0, pattern.size() - 1))
                                  : name == pattern;
  });
}

}  // namespace

std::optional<CastPolicy> cast_policy_of(std::string_view name) {
  // Autocast itself casts for their other forms.
  if (name == "addmm_" || name == "addbmm_" || name == "baddbmm_") return CastPolicy::kPromote;
  if (name == "cumsum_") return CastPolicy::kFp32;  // its `dtype` must be the tensor's
  if (name.ends_with('_')) name.remove_suffix(1);
  if (lists(kWithoutKernel, name)) return CastPolicy::kFp32;
  if (lists(kCanOverflow, name)) return CastPolicy::kFp32ForFp16;
  if (lists(kOfOneType, name)) return CastPolicy::kPromote;
  if (lists(kTakeScalars, name)) return CastPolicy::kScalarRange;
  return std::nullopt;
}

}  // namespace ampengine::detail
