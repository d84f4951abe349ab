#include "ops/convolution.h"

#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/zeros.h>

#include <numeric>

#include "hooks/direct_gradient.h"
#include "hooks/dispatch.h"
#include "ops/casts.h"
#include "ops/channel_norm.h"
#include "ops/kernel_op.h"
#include "ops/patches.h"

namespace ampengine::detail {
namespace {

Triple as_triple(at::IntArrayRef values, std::int64_t otherwise) {
  Triple triple = {otherwise, otherwise, otherwise};
  std::ranges::copy(values, triple.end() - values.size());
  return triple;
}

/// The three products of a convolution that is not transposed. In each dimension, tap k of output o
/// reads input `o * stride - padding + k * dilation`. A weight is (outputs, inputs / groups, taps).
class ConvolutionProducts {
 public:
  ConvolutionProducts(const ConvolutionOptions& options, c10::ScalarType dtype)
      : stride_(as_triple(options.stride, 1)),
        padding_(as_triple(options.padding, 0)),
        dilation_(as_triple(options.dilation, 1)),
        groups_(options.groups),
        dtype_(dtype) {}

  void forward(const Volume& x, const Volume& weight, const at::Tensor& bias,
               const Volume& y) const {
    Volume filters = weight.channels_last(dtype_);
    filters.batch.size /= groups_;
    correlate(patches(x, weight.sizes(), y), filters, filters.batch.size * filters.batch.stride,
              bias, y);
  }

  void weight_gradient(const Volume& x, const Volume& grad_y, const Volume& grad_weight) const {
    filter_gradient(patches(x, grad_weight.sizes(), grad_y), grad_y, grad_weight);
  }

  /// The inputs whose place leaves one remainder by the stride are reached by the same taps, so
  /// each such phase is a convolution of `grad_y` with a stride of 1.
  void input_gradient(const Volume& grad_y, const Volume& weight, const at::Tensor& bias,
                      const Volume& grad_x) const {
    Triple before{};
    Triple sizes{};
    for (std::size_t i = 0; i < 3; ++i) {
      const std::int64_t reach = (weight.space[i].size - 1) * dilation_[i];
      before[i] = std::max<std::int64_t>(0, (reach - padding_[i]) / stride_[i]);
      sizes[i] = before[i] + std::max(grad_y.space[i].size,
                                      (grad_x.space[i].size - 1 + padding_[i]) / stride_[i] + 1);
    }
    const Volume image = readable(grad_y, before, sizes, weight.sizes(), grad_x);
    const Volume filters = weight.channels_last(dtype_);
    if (stride_ == kOnes) return phase({}, image, before, filters, bias, grad_x);
    with_channels_last(grad_x, [&](const Volume& dense) {
      const auto phases = [&](std::size_t i) { return std::min(stride_[i], dense.space[i].size); };
      for (std::int64_t z = 0; z < phases(0); ++z) {
        for (std::int64_t y = 0; y < phases(1); ++y) {
          for (std::int64_t x = 0; x < phases(2); ++x)
            phase({z, y, x}, image, before, filters, bias, dense);
        }
      }
    });
  }

 private:
  static constexpr Triple kOnes = {1, 1, 1};

  /// The image in 16 bits, at `before` in zeros of these sizes, in an order that `Patches` can
  /// read.
  [[nodiscard]] Volume readable(const Volume& image, const Triple& before, const Triple& sizes,
                                const Triple& taps, const Volume& other_side) const {
    if (sizes != image.sizes()) return image.padded(before, sizes, dtype_);
    const bool is_plain_matmul =
        taps == kOnes && stride_ == kOnes &&
        !is_depthwise(groups_, image.channels.size, other_side.channels.size);
    return is_plain_matmul && image.memory.scalar_type() == dtype_ && image.memory.is_contiguous()
               ? image
               : image.channels_last(dtype_);
  }

  [[nodiscard]] Patches patches(const Volume& x, const Triple& taps, const Volume& y) const {
    Triple sizes{};
    for (std::size_t i = 0; i < 3; ++i) {
      sizes[i] = std::max(padding_[i] + x.space[i].size,
                          (y.space[i].size - 1) * stride_[i] + (taps[i] - 1) * dilation_[i] + 1);
    }
    const Volume image = readable(x, padding_, sizes, taps, y);
    return {image.box({}, y.sizes(), stride_), image.box({}, taps, dilation_).space, groups_};
  }

  void phase(const Triple& remainder, const Volume& image, const Triple& before,
             const Volume& weight, const at::Tensor& bias, const Volume& grad_x) const {
    // The taps go backwards, so that the image is read forwards.
    Triple pixels{}, last_tap{}, taps{}, tap_step{}, corner{}, image_step{};
    for (std::size_t i = 0; i < 3; ++i) {
      const auto distance = [&] { return remainder[i] + padding_[i] - last_tap[i] * dilation_[i]; };
      last_tap[i] = weight.space[i].size - 1;
      while (last_tap[i] >= 0 && distance() % stride_[i] != 0) --last_tap[i];
      const std::int64_t common = std::gcd(stride_[i], dilation_[i]);
      pixels[i] = (grad_x.space[i].size - remainder[i] + stride_[i] - 1) / stride_[i];
      taps[i] = last_tap[i] < 0 ? 0 : last_tap[i] / (stride_[i] / common) + 1;
      tap_step[i] = -stride_[i] / common;
      corner[i] = before[i] + distance() / stride_[i];
      image_step[i] = dilation_[i] / common;
    }
    const Volume out = grad_x.box(remainder, pixels, stride_);
    if (std::ranges::count(taps, 0) > 0) {
      const at::Tensor row = bias.defined() ? bias : at::zeros({out.channels.size}, at::kFloat);
      return Volume{row, address_of<std::byte>(row), {}, {}, {out.channels.size, 1}}.copy_to(out);
    }
    Volume filters = weight.box(last_tap, taps, tap_step);
    filters.batch.size /= groups_;
    const std::int64_t group_stride = filters.batch.size * filters.batch.stride;
    std::swap(filters.batch, filters.channels);
    correlate({image.box(corner, pixels), image.box({}, taps, image_step).space, groups_}, filters,
              group_stride, bias, out);
  }

  Triple stride_, padding_, dilation_;
  std::int64_t groups_;
  c10::ScalarType dtype_;
};

/// What a call and its backward know besides the tensors. A transposed convolution is the other's
/// backward, so its input and output change places.
struct ConvolutionLayer : torch::CustomClassHolder {
  ConvolutionLayer(const at::Tensor& input, const at::Tensor& weight, ConvolutionOptions given,
                   c10::ScalarType type)
      : options(std::move(given)),
        dtype(type),
        input_sizes(input.sizes()),
        weight_sizes(weight.sizes()),
        weight_format(weight.suggest_memory_format()),
        format(weight_format == at::MemoryFormat::Contiguous ? input.suggest_memory_format()
                                                             : weight_format) {}

  [[nodiscard]] at::Tensor forward(const at::Tensor& input, const at::Tensor& weight,
                                   const at::Tensor& bias) const {
    const at::Tensor rounded_bias =
        bias.defined() ? cast_operand(cast_operand(dense(bias), dtype), at::kFloat) : bias;
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the caller has checked
    const at::DimVector sizes = convolution_sizes(input_sizes, weight_sizes, options).value();
    return carry(input, weight, rounded_bias, sizes, options.transposed);
  }

  [[nodiscard]] at::Tensor input_gradient(const at::Tensor& grad, const at::Tensor& weight) const {
    return carry(grad, weight, {}, input_sizes, !options.transposed);
  }

  [[nodiscard]] at::Tensor weight_gradient(const at::Tensor& grad, const at::Tensor& input,
                                           c10::ScalarType type) const {
    at::Tensor out = empty_output(weight_sizes, type, weight_format);
    ConvolutionProducts(options, dtype)
        .weight_gradient(Volume::of(options.transposed ? grad : input),
                         Volume::of(options.transposed ? input : grad), Volume::of(out));
    return out;
  }

  ConvolutionOptions options;
  c10::ScalarType dtype;
  at::DimVector input_sizes, weight_sizes;
  at::MemoryFormat weight_format;
  at::MemoryFormat format;  ///< Of the result, and of the input's gradient.

 private:
  /// Takes an image through the weight, from its inputs to its outputs or `backwards`.
  [[nodiscard]] at::Tensor carry(const at::Tensor& image, const at::Tensor& weight,
                                 const at::Tensor& bias, at::IntArrayRef sizes,
                                 bool backwards) const {
    at::Tensor out = empty_output(sizes, dtype, format);
    const ConvolutionProducts products(options, dtype);
    backwards
        ? products.input_gradient(Volume::of(image), Volume::of(weight), bias, Volume::of(out))
        : products.forward(Volume::of(image), Volume::of(weight), bias, Volume::of(out));
    return out;
  }
};

struct ConvolutionFunction {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const c10::intrusive_ptr<ConvolutionLayer>& layer) {
    // Each is needed for the other's gradient.
    const at::Tensor x = weight.requires_grad() ? cast_operand(input, layer->dtype) : at::Tensor();
    const at::Tensor w = input.requires_grad() ? cast_to_save(weight, layer->dtype) : at::Tensor();
    context->save_for_backward({x, w});
    context->saved_data["layer"] = c10::IValue::make_capsule(layer);
    context->saved_data["has_bias"] = bias.has_value();
    return layer->forward(x.defined() ? x : input, w.defined() ? w : weight,
                          bias.value_or(at::Tensor()));
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& grads) {
    const NoAutocast no_autocast;
    const auto layer = c10::static_intrusive_pointer_cast<ConvolutionLayer>(
        context->saved_data["layer"].toCapsule());
    const std::vector<at::Tensor> saved = context->get_saved_variables();
    const std::array wants = {
        context->needs_input_grad(0), context->needs_input_grad(1),
        context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)};
    const at::Tensor grad = grads[0].to_dense();
    if (at::GradMode::is_enabled() || !is_ordinary_cpu_tensor(grad))
      return by_operators(*layer, grad, saved, wants);
    const at::Tensor plain = as_plain(grad);
    return {
        wants[0] ? layer->input_gradient(plain, saved[1]) : at::Tensor(),
        wants[1] ? layer->weight_gradient(plain, saved[0], gradient_type(1)) : at::Tensor(),
        wants[2] ? as_product_gradient(sum_of_each_channel(plain), layer->dtype) : at::Tensor()};
  }

  /// The same gradients through LibTorch's operator, for `create_graph`.
  static std::vector<at::Tensor> by_operators(const ConvolutionLayer& layer, const at::Tensor& grad,
                                              const std::vector<at::Tensor>& saved,
                                              const std::array<bool, 3>& wants) {
    // Of one that was not saved, only the sizes count.
    const auto operand = [&](std::size_t i, at::IntArrayRef sizes) {
      return saved[i].defined() ? with_history_of(i, saved[i]) : grad.new_zeros(sizes);
    };
    const ConvolutionOptions& options = layer.options;
    const auto [grad_input, grad_weight, grad_bias] = at::convolution_backward(
        grad, operand(0, layer.input_sizes), operand(1, layer.weight_sizes),
        grad.sizes().slice(1, 1), options.stride, options.padding, options.dilation,
        options.transposed, options.output_padding, options.groups, wants);
    return {grad_input, grad_weight, wants[2] ? grad_bias : at::Tensor()};
  }
};

}  // namespace

std::optional<at::DimVector> convolution_sizes(at::IntArrayRef input, at::IntArrayRef weight,
                                               const ConvolutionOptions& options) {
  const std::int64_t groups = options.groups;
  if (groups < 1 || input.size() != weight.size() || weight[0] % groups != 0 ||
      input[1] != (options.transposed ? weight[0] : weight[1] * groups)) {
    return std::nullopt;
  }
  at::DimVector sizes = {input[0], options.transposed ? weight[1] * groups : weight[0]};
  for (std::size_t i = 0; i + 2 < input.size(); ++i) {
    const std::int64_t stride = options.stride[i];
    const std::int64_t padding = options.padding[i];
    const std::int64_t dilation = options.dilation[i];
    const std::int64_t extra = options.output_padding[i];
    constexpr std::int64_t kLargest = 1 << 20;  // so that nothing below overflows
    if (std::min(stride, dilation) < 1 || std::min(padding, extra) < 0 ||
        extra >= std::max(stride, dilation) || std::max({stride, padding, dilation}) > kLargest) {
      return std::nullopt;
    }
    const std::int64_t reach = (weight[i + 2] - 1) * dilation + 1;
    const std::int64_t slack = input[i + 2] + 2 * padding - reach;
    sizes.push_back(options.transposed ? (input[i + 2] - 1) * stride - 2 * padding + reach + extra
                    : slack < 0        ? 0
                                       : slack / stride + 1);
    if (sizes.back() < 1) return std::nullopt;
  }
  return sizes;
}

at::Tensor own_convolution(const at::Tensor& input, const at::Tensor& weight,
                           const at::Tensor& bias, const ConvolutionOptions& options,
                           c10::ScalarType dtype) {
  const NoAutocast no_autocast;
  const auto layer = c10::make_intrusive<ConvolutionLayer>(input, weight, options, dtype);
  if (needs_history(input, weight, bias))
    return LikeBuiltIn<ConvolutionFunction>::apply(input, weight, if_defined(bias), layer);
  note_reads(input, weight, bias);
  return layer->forward(input, weight, bias);
}

}  // namespace ampengine::detail
