#include "ampengine/ops/norm.h"

#include <cmath>

#include "hooks/direct_gradient.h"
#include "hooks/dispatch.h"
#include "ops/arguments.h"
#include "ops/kernel_op.h"
#include "ops/stock_layers.h"

namespace ampengine {
namespace detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct NormOptions {
  bool centred;  ///< Layer norm if so, and else RMS norm.
  std::int64_t width;
  double eps;
  c10::ScalarType output_type;
};

/// In the type of `x`. The parameters may be undefined.
at::Tensor plain_norm(at::Tensor x, const at::Tensor& weight, const at::Tensor& bias, bool centred,
                      double eps) {
  if (centred) x = x - x.mean(-1, /*keepdim=*/true);
  x = x * (x.square().mean(-1, /*keepdim=*/true) + eps).rsqrt();
  if (weight.defined()) x = x * weight.flatten().to(x.scalar_type());
  return bias.defined() ? x + bias.flatten().to(x.scalar_type()) : x;
}

/// How many rows add up one share of the parameters' gradients. A GPU needs a share for each of
/// many blocks. On the CPU the number must not depend on the threads.
std::int64_t rows_in_share(const at::Tensor& input, std::int64_t rows, std::int64_t width) {
  constexpr std::int64_t kSharesOnGpu = 1024;
  constexpr std::int64_t kFewestRows = 4;
  return input.is_cpu() ? rows_in_partial_sum(rows, width)
                        : std::max(kFewestRows, (rows + kSharesOnGpu - 1) / kSharesOnGpu);
}

/// Its results are the norm and, with a branch, the sum.
struct NormFunction : torch::autograd::Function<NormFunction> {
  enum Input : std::uint8_t { kInput, kWeight, kBias, kBranch, kOptions };

  static variable_list forward(AutogradContext* context, const at::Tensor& input,
                               const std::optional<at::Tensor>& maybe_weight,
                               const std::optional<at::Tensor>& maybe_bias,
                               const std::optional<at::Tensor>& branch,
                               const NormOptions& options) {
    context->set_materialize_grads(false);
    const at::Tensor weight = maybe_weight.value_or(at::Tensor());
    const at::Tensor bias = maybe_bias.value_or(at::Tensor());
    const std::int64_t rows = input.numel() / options.width;
    const at::Tensor statistics = empty_beside(input, {rows, 2}, at::kFloat);
    const at::Tensor output = empty_beside(input, input.sizes(), options.output_type);
    const at::Tensor sum =
        branch ? empty_beside(input, input.sizes(), input.scalar_type()) : at::Tensor();
    run_rows(
        kernels::NormForward{
            .rows = {.dtype = dtype_of(output), .count = rows, .width = options.width},
            .fp32_stream = input.scalar_type() == at::kFloat,
            .centred = options.centred,
            .eps = static_cast<float>(options.eps),
            .input = address_of(dense(input)),
            .branch = branch ? address_of(dense(*branch)) : nullptr,
            .sum = address_of(sum),
            .weight = address_of<float>(dense_fp32(weight)),
            .bias = address_of<float>(dense_fp32(bias)),
            .output = address_of(output),
            .statistics = address_of<kernels::RowStatistics>(statistics)},
        input.device());
    context->save_for_backward({branch ? sum : input, weight, bias, statistics});
    context->saved_data["centred"] = options.centred;
    context->saved_data["eps"] = options.eps;
    return branch ? variable_list{output, sum} : variable_list{output};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const bool has_branch = grads.size() == 2;
    const at::Tensor grad_sum = has_branch ? grads[1] : at::Tensor();
    variable_list result = {grad_sum};
    if (grads[0].defined()) {
      const variable_list saved = context->get_saved_variables();
      const bool by_kernel = !at::GradMode::is_enabled() && is_ordinary_tensor(grads[0]) &&
                             (!grad_sum.defined() || is_ordinary_tensor(grad_sum));
      result = by_kernel ? run_kernel(context, saved, grads) : run_plainly(context, saved, grads);
    }
    result.resize(kOptions + 1);
    // Autograd casts it to the branch's type.
    if (has_branch && !result[kBranch].defined()) result[kBranch] = result[kInput];
    return result;
  }

  static variable_list run_plainly(AutogradContext* context, const variable_list& saved,
                                   const variable_list& grads) {
    const at::Tensor& x = saved[kInput];
    variable_list result = differentiate(
        {x, saved[kWeight], saved[kBias]}, grads[0].to_dense(), [&](const variable_list& in) {
          return plain_norm(in[kInput].reshape({saved.back().size(0), -1}), in[kWeight], in[kBias],
                            context->saved_data["centred"].toBool(),
                            context->saved_data["eps"].toDouble())
              .view(x.sizes());
        });
    if (grads.size() == 2 && grads[1].defined()) result[kInput] = result[kInput] + grads[1];
    return result;
  }

  static variable_list run_kernel(AutogradContext* context, const variable_list& saved,
                                  const variable_list& grads) {
    const NoAutocast no_autocast;
    const at::Tensor& x = saved[kInput];
    const at::Tensor& statistics = saved.back();
    const bool has_branch = grads.size() == 2;
    const std::int64_t count = statistics.size(0);
    const kernels::Rows rows{.dtype = dtype_of(grads[0]),
                             .count = count,
                             .width = x.numel() / count,
                             .per_item = rows_in_share(x, count, x.numel() / count)};
    variable_list result(kOptions);
    if (has_branch || context->needs_input_grad(kInput))
      result[kInput] = empty_beside(x, x.sizes(), x.scalar_type());
    if (has_branch && grads[0].scalar_type() != x.scalar_type())
      result[kBranch] = empty_beside(x, x.sizes(), grads[0].scalar_type());
    for (const Input i : {kWeight, kBias}) {
      if (saved[i].defined() && saved[i].requires_grad())
        result[i] = empty_beside(x, {rows.items(), rows.width}, at::kFloat);
    }
    run_rows(kernels::NormBackward{.rows = rows,
                                   .fp32_stream = x.scalar_type() == at::kFloat,
                                   .centred = context->saved_data["centred"].toBool(),
                                   .input = address_of(dense(x)),
                                   .weight = address_of<float>(dense_fp32(saved[kWeight])),
                                   .statistics = address_of<kernels::RowStatistics>(statistics),
                                   .grad_output = address_of(dense(grads[0])),
                                   .grad_sum = has_branch ? address_of(dense(grads[1])) : nullptr,
                                   .grad_input = address_of(result[kInput]),
                                   .grad_branch = address_of(result[kBranch]),
                                   .weight_shares = address_of<float>(result[kWeight]),
                                   .bias_shares = address_of<float>(result[kBias])},
             x.device());
    for (const Input i : {kWeight, kBias}) {
      if (!result[i].defined()) continue;
      result[i] = x.is_cpu() ? sum_of_rows(result[i]) : result[i].sum(0);
      if (saved[i].dim() != 1) result[i] = result[i].view(saved[i].sizes()).clone();
    }
    return result;
  }
};

/// `NormFunction` makes both the sum and its norm, so the norm's share of the sum's gradient arises
/// inside that node, unseen. This node follows the norm. It passes its gradient on, unless someone
/// looks at the sum's: then it works out that share itself, and sends it to the sum.
struct NormOfSum {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& norm, const at::Tensor& sum,
                            const std::optional<at::Tensor>& weight,
                            const std::optional<at::Tensor>& bias, bool centred, double eps) {
    context->save_for_backward({sum, weight.value_or(at::Tensor()), bias.value_or(at::Tensor())});
    context->saved_data["centred"] = centred;
    context->saved_data["eps"] = eps;
    return norm.tensor_data();  // the input itself would become a view, which cannot be written to
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    if (!is_maker_observed(0)) return grads;
    variable_list result = differentiate(
        context->get_saved_variables(), grads[0].to_dense(), [&](const variable_list& in) {
          return plain_norm(in[0], in[1], in[2], context->saved_data["centred"].toBool(),
                            context->saved_data["eps"].toDouble());
        });
    result.emplace(result.begin());
    return result;
  }
};

struct NormCall {
  const char* name;
  bool centred;
  const at::Tensor& weight;
  const at::Tensor& bias;
  double eps;

  void check(const at::Tensor& x, const char* x_name) const {
    require_floating(name, x_name, x);
    require(x.dim() >= 1, name, ": ", x_name, " has shape []; it must be [..., width]");
    for (const auto& [which, tensor] : {std::pair{"weight", &weight}, {"bias", &bias}}) {
      if (!tensor->defined()) continue;
      require_beside(x, name, which, *tensor);
      require(tensor->dim() == 1 && tensor->size(0) == x.size(-1), name, ": ", x_name, " is ",
              x.sizes(), " and ", which, " ", tensor->sizes(), "; it must be [", x.size(-1), "]");
    }
    require(eps >= 0 && std::isfinite(eps), name, ": eps is ", eps, "; it must be at least 0");
  }

  [[nodiscard]] bool fits_kernel(const at::Tensor& x) const {
    const auto fits = [](const at::Tensor& each) {
      return !each.defined() || is_ordinary_tensor(each);
    };
    return fits(x) && fits(weight) && fits(bias) && x.numel() > 0 && x.size(-1) <= kWidestNorm;
  }

  [[nodiscard]] variable_list apply(const at::Tensor& x, const at::Tensor& branch,
                                    c10::ScalarType type) const {
    return NormFunction::apply(x, if_defined(weight), if_defined(bias), if_defined(branch),
                               NormOptions{centred, x.size(-1), eps, type});
  }

  [[nodiscard]] at::Tensor operator()(const at::Tensor& x) const {
    check(x, "x");
    const c10::ScalarType type = type_under_autocast(x);
    if (fits_kernel(x)) return apply(x.scalar_type() == type ? x : x.to(at::kFloat), {}, type)[0];
    const NoAutocast no_autocast;
    return plain_norm(x.to(moment_type(type)), weight, bias, centred, eps).to(type);
  }

  [[nodiscard]] std::tuple<at::Tensor, at::Tensor> operator()(const at::Tensor& residual,
                                                              const at::Tensor& branch) const {
    check(residual, "residual");
    require_beside(residual, name, "branch", branch);
    require(branch.sizes() == residual.sizes(), name, ": residual is ", residual.sizes(),
            " and branch ", branch.sizes(), "; they must have one shape");
    const c10::ScalarType type = type_under_autocast(residual);
    const c10::ScalarType stream = residual.scalar_type();
    if (fits_kernel(residual) && is_ordinary_tensor(branch) && branch.scalar_type() == type &&
        (stream == type || stream == at::kFloat)) {
      const variable_list results = apply(residual, branch, type);
      if (!results[0].requires_grad()) return {results[1], results[0]};
      return {results[1], LikeBuiltIn<NormOfSum>::apply(results[0], results[1], if_defined(weight),
                                                        if_defined(bias), centred, eps)};
    }
    const at::Tensor sum = (residual + branch).to(stream);
    return {sum, (*this)(sum)};
  }
};

}  // namespace

at::Tensor own_layer_norm(const at::Tensor& input, std::int64_t width, const at::Tensor& weight,
                          const at::Tensor& bias, double eps) {
  return NormFunction::apply(input, if_defined(weight), if_defined(bias),
                             std::optional<at::Tensor>(),
                             NormOptions{/*centred=*/true, width, eps, input.scalar_type()})[0];
}

}  // namespace detail

at::Tensor layer_norm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                      double eps) {
  return detail::NormCall{"layer_norm", /*centred=*/true, weight, bias, eps}(x);
}

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double eps) {
  return detail::NormCall{"rms_norm", /*centred=*/false, weight, {}, eps}(x);
}

std::tuple<at::Tensor, at::Tensor> add_layer_norm(const at::Tensor& residual,
                                                  const at::Tensor& branch,
                                                  const at::Tensor& weight, const at::Tensor& bias,
                                                  double eps) {
  return detail::NormCall{"add_layer_norm", /*centred=*/true, weight, bias, eps}(residual, branch);
}

std::tuple<at::Tensor, at::Tensor> add_rms_norm(const at::Tensor& residual,
                                                const at::Tensor& branch, const at::Tensor& weight,
                                                double eps) {
  return detail::NormCall{"add_rms_norm", /*centred=*/false, weight, {}, eps}(residual, branch);
}

}  // namespace ampengine
