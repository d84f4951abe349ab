#include "hooks/direct_gradient.h"
#include "hooks/dispatch.h"
#include "ops/kernel_op.h"
#include "ops/stock_layers.h"

namespace ampengine::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct EmbeddingFunction {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& weight,
                            const at::Tensor& indices, std::int64_t padding_index) {
    context->save_for_backward({indices});
    context->saved_data["rows"] = weight.size(0);
    context->saved_data["padding"] = padding_index;
    // The lookup's result may be a view, which a custom function's caller could not write to.
    return at::embedding(weight, indices, padding_index).variable_data();
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const at::Tensor indices = context->get_saved_variables()[0];
    const std::int64_t padding = context->saved_data["padding"].toInt();
    const auto sum_by_row = [](const at::Tensor& grad, const at::Tensor& rows, std::int64_t count,
                               std::int64_t skipped) {
      return at::embedding_dense_backward(grad, rows, count, skipped, /*scale_grad_by_freq=*/false);
    };
    const DirectGradient direct(0);
    at::Tensor table = is_ordinary_cpu_tensor(grads[0]) ? direct.to_add_to() : at::Tensor();
    if (!table.defined())
      return {sum_by_row(grads[0], indices, context->saved_data["rows"].toInt(), padding)};

    const auto [rows, places] = at::_unique(indices.to(at::kLong), /*sorted=*/true,
                                            /*return_inverse=*/true);
    const at::Tensor sums = sum_by_row(grads[0].to(at::kFloat), places, rows.size(0), -1);
    sums.masked_fill_(rows.eq(padding).unsqueeze(1), 0);
    table.index_copy_(
        0, rows, table.index_select(0, rows).add(sums, direct.factor()).to(table.scalar_type()));
    return {};
  }
};

}  // namespace

at::Tensor own_embedding(const at::Tensor& weight, const at::Tensor& indices,
                         std::int64_t padding_index) {
  const NoAutocast no_autocast;
  return LikeBuiltIn<EmbeddingFunction>::apply(weight, indices, padding_index);
}

}  // namespace ampengine::detail
