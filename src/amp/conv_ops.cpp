// LibTorch's convolutions under 16-bit autocast on the CPU. See serve.h.
#include <span>

#include "amp/serve.h"
#include "hooks/scripts.h"
#include "ops/convolution.h"
#include "ops/patches.h"
#include "runtime/gemm.h"

namespace ampengine::detail {
namespace {

/// Reads the settings of any of the operators below, by their names. Unset if a list has a wrong
/// length, or if "same" would pad the two sides differently.
std::optional<ConvolutionOptions> options_of_call(const c10::FunctionSchema& schema,
                                                  std::span<const c10::IValue> arguments,
                                                  at::IntArrayRef taps) {
  ConvolutionOptions options{.stride = {},
                             .padding = {0},
                             .dilation = {},
                             .transposed = schema.name().starts_with("aten::conv_transpose"),
                             .output_padding = {0}};
  std::string_view named_padding = "valid";
  for (std::size_t i = 3; i < arguments.size(); ++i) {
    const std::string_view name = schema.arguments()[i].name();
    const c10::IValue& value = arguments[i];
    if (name == "stride") options.stride = value.toDimVector();
    if (name == "padding" && value.isString()) named_padding = value.toStringView();
    if (name == "padding" && !value.isString()) options.padding = value.toDimVector();
    if (name == "dilation") options.dilation = value.toDimVector();
    if (name == "transposed") options.transposed = value.toBool();
    if (name == "output_padding") options.output_padding = value.toDimVector();
    if (name == "groups") options.groups = value.toInt();
  }
  for (at::DimVector* list :
       {&options.stride, &options.padding, &options.dilation, &options.output_padding}) {
    if (list->size() == 1) list->assign(taps.size(), std::int64_t{list->front()});
    if (list->size() != taps.size()) return std::nullopt;
  }
  for (std::size_t i = 0; named_padding != "valid" && i < taps.size(); ++i) {
    const std::int64_t both_sides = (taps[i] - 1) * options.dilation[i];
    if (named_padding != "same" || options.stride[i] != 1 || both_sides % 2 != 0)
      return std::nullopt;
    options.padding[i] = both_sides / 2;
  }
  return options;
}

/// `Dimensions` are those of an image, or 0 for an operator that takes any number and needs a
/// batch.
template <std::int64_t Dimensions>
at::Tensor serve_convolution(c10::ScalarType type, const c10::FunctionSchema& schema,
                             std::span<const c10::IValue> arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const at::Tensor& weight = arguments[1].toTensor();
  const at::Tensor bias = arguments[2].isTensor() ? arguments[2].toTensor() : at::Tensor();
  if (!has_own_matmul(type) || !is_served(input) || !is_served(weight) || weight.dim() < 3 ||
      weight.dim() > 5 || (Dimensions > 0 && weight.dim() != Dimensions + 2)) {
    return {};
  }
  const bool is_single = Dimensions > 0 && input.dim() == Dimensions + 1;
  const at::Tensor batch = is_single ? input.unsqueeze(0) : input;
  // Here the strides of LibTorch's result depend on which of its back ends it picks.
  const auto is_last_in_3d = [](const at::Tensor& tensor) {
    return tensor.suggest_memory_format() == at::MemoryFormat::ChannelsLast3d;
  };
  if ((weight.dim() == 3 && !weight.is_contiguous()) || is_last_in_3d(batch) ||
      is_last_in_3d(weight))
    return {};
  const auto options = options_of_call(schema, arguments, weight.sizes().slice(2));
  if (!options) return {};
  const auto sizes = convolution_sizes(batch.sizes(), weight.sizes(), *options);
  if (!sizes || !is_absent_or(bias, (*sizes)[1])) return {};
  // A narrow group fills little of a register tile.
  constexpr std::int64_t kNarrowestGroup = 16;
  const std::int64_t groups = options->groups;
  if (groups > 1 && std::min(batch.size(1), (*sizes)[1]) < kNarrowestGroup * groups &&
      !is_depthwise(groups, batch.size(1), (*sizes)[1])) {
    return {};
  }
  const at::Tensor result = own_convolution(batch, weight, bias, *options, type);
  return is_single ? result.squeeze(0) : result;
}

template <std::int64_t Dimensions>
void convolve(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (const auto type = autocast_type_of_model_call()) {
    const std::span arguments = std::span(*stack).last(op.schema().arguments().size());
    // With channels last, no layer has to reorder its image. The layers that follow keep that
    // order.
    if (const at::Tensor& input = arguments[0].toTensor();
        Dimensions == 2 && op.schema().name() == "aten::conv2d" && may_use_channels_last() &&
        is_served(input) && input.dim() == 4) {
      arguments[0] = input.contiguous(at::MemoryFormat::ChannelsLast);
    }
    if (at::Tensor result = serve_convolution<Dimensions>(*type, op.schema(), arguments);
        result.defined()) {
      torch::jit::drop(*stack, arguments.size());
      stack->emplace_back(std::move(result));
      return;
    }
    // Autocast does not list these two operators.
    for (c10::IValue& operand : arguments.first(Dimensions == 0 ? 3 : 0)) {
      if (!operand.isTensor()) continue;
      const at::Tensor& tensor = operand.toTensor();
      if (tensor.defined() && tensor.is_cpu() && tensor.is_floating_point() &&
          tensor.scalar_type() != at::kDouble &&
          !(is_served(tensor) && tensor.scalar_type() == at::kFloat))
        operand = tensor.to(*type);
    }
  }
  share_weight_casts(op, keys, stack);
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
AMPENGINE_BEFORE_AUTOCAST(library) {
  using torch::CppFunction;
  for (const char* name : {"conv1d", "conv1d.padding", "conv_transpose1d"})
    library.impl(name, CppFunction::makeFromBoxedFunction<convolve<1>>());
  for (const char* name : {"conv2d", "conv2d.padding", "conv_transpose2d.input"})
    library.impl(name, CppFunction::makeFromBoxedFunction<convolve<2>>());
  for (const char* name : {"conv3d", "conv3d.padding", "conv_transpose3d.input"})
    library.impl(name, CppFunction::makeFromBoxedFunction<convolve<3>>());
  for (const char* name : {"convolution", "_convolution"})  // a trace has the second
    library.impl(name, CppFunction::makeFromBoxedFunction<convolve<0>>());
}

}  // namespace
}  // namespace ampengine::detail
