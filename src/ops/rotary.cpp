#include "ampengine/ops/rotary.h"

#include "ops/arguments.h"
#include "ops/kernel_op.h"

namespace ampengine {
namespace detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor plain_rotary(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  const std::int64_t half = x.size(3) / 2;
  const at::Tensor first = x.narrow(3, 0, half).to(moment_type(x.scalar_type()));
  const at::Tensor second = x.narrow(3, half, half).to(first.scalar_type());
  return at::cat({first * cos - second * sin, second * cos + first * sin}, 3).to(x.scalar_type());
}

struct RotaryFunction {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& cos, const at::Tensor& sin, double direction) {
    context->save_for_backward({cos, sin});
    context->saved_data["direction"] = direction;
    const at::Tensor x = with_dense_rows(input);
    // The result has the input's order, so that heads which were split for free are joined for
    // free.
    const bool time_is_outer = x.stride(2) > x.stride(1);
    const std::int64_t outer = time_is_outer ? 2 : 1;
    const std::int64_t inner = time_is_outer ? 1 : 2;
    const std::int64_t width = x.size(3);
    at::DimVector strides = {x.numel() / x.size(0), width, width, 1};
    strides[outer] = x.size(inner) * width;
    at::Tensor output = x.is_cpu() ? empty_output(x.sizes(), strides, x.scalar_type())
                                   : at::empty_strided(x.sizes(), strides, x.options());
    run_rows(
        kernels::Rotary{
            .rows = {.dtype = dtype_of(x), .count = x.numel() / width, .width = width / 2},
            .outer_size = static_cast<std::uint32_t>(x.size(outer)),
            .inner_size = static_cast<std::uint32_t>(x.size(inner)),
            .time_is_outer = time_is_outer,
            .direction = static_cast<float>(direction),
            .input = address_of(x),
            .batch_stride = x.stride(0),
            .outer_stride = x.stride(outer),
            .inner_stride = x.stride(inner),
            .cos = address_of<float>(dense(cos)),
            .sin = address_of<float>(dense(sin)),
            .output = address_of(output)},
        x.device());
    return output;
  }

  /// The gradient is the same layer turned the other way, which can be differentiated again.
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list tables = context->get_saved_variables();
    const double back = -context->saved_data["direction"].toDouble();
    if (!is_ordinary_tensor(grads[0]))
      return {plain_rotary(grads[0].to_dense(), tables[0], tables[1] * back)};
    return {LikeBuiltIn<RotaryFunction>::apply(grads[0], tables[0], tables[1], back)};
  }
};

}  // namespace
}  // namespace detail

at::Tensor rotary(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  using detail::require;
  constexpr const char* kCall = "rotary";
  detail::require_floating(kCall, "x", x);
  require(x.dim() == 4 && x.size(3) % 2 == 0, kCall, ": x is ", x.sizes(),
          "; it must be [batch, heads, time, width], with an even width");
  const std::array shape = {x.size(2), x.size(3) / 2};
  bool fits_kernel = detail::is_ordinary_tensor(x) && x.numel() > 0;
  for (const auto& [name, table] : {std::pair{"cos", &cos}, {"sin", &sin}}) {
    detail::require_beside(x, kCall, name, *table);
    require(table->sizes() == at::IntArrayRef(shape), kCall, ": x is ", x.sizes(), " and ", name,
            " ", table->sizes(), "; it must be [time, width / 2], ", at::IntArrayRef(shape));
    require(table->scalar_type() == at::kFloat ||
                table->scalar_type() == detail::moment_type(x.scalar_type()),
            kCall, ": ", name, " has type ", table->scalar_type(), "; it must be fp32");
    fits_kernel = fits_kernel && detail::is_ordinary_tensor(*table) && !table->requires_grad();
  }
  return fits_kernel ? detail::LikeBuiltIn<detail::RotaryFunction>::apply(x, cos, sin, 1.0)
                     : detail::plain_rotary(x, cos, sin);
}

}  // namespace ampengine
