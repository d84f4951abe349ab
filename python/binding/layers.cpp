// The fused layers, with the names and arguments that they have in C++.
#include "ampengine/ops/attention.h"
#include "ampengine/ops/dropout.h"
#include "ampengine/ops/gelu.h"
#include "ampengine/ops/linear_cross_entropy.h"
#include "ampengine/ops/lora.h"
#include "ampengine/ops/norm.h"
#include "ampengine/ops/rotary.h"
#include "ampengine/ops/swiglu.h"
#include "binding.h"

namespace ampengine::python {
namespace {

using at::Tensor;
using namespace pybind11::literals;

/// Where C++ takes an undefined tensor, Python takes None.
template <class Argument>
using Nullable = std::conditional_t<std::is_same_v<Argument, const Tensor&>,
                                    const std::optional<Tensor>&, Argument>;
Tensor from_nullable(const std::optional<Tensor>& tensor) { return tensor.value_or(Tensor()); }
const auto& from_nullable(const auto& other) { return other; }  // NOLINT(bugprone-return-const-*)

template <class Result, class... Arguments>
void def_layer(py::module_& module, const char* name, Result (*layer)(Arguments...),
               const auto&... names) {
  module.def(
      name, [layer](Nullable<Arguments>... given) { return layer(from_nullable(given)...); },
      names..., WithoutGil());
}

template <class Weight>
Tensor cross_entropy(const Tensor& input, const Weight& weight, const Tensor& target,
                     const Tensor& bias, std::int64_t ignore_index, const std::string& reduction,
                     double label_smoothing) {
  static const std::map<std::string, Reduction> kNames = {
      {"mean", Reduction::kMean}, {"sum", Reduction::kSum}, {"none", Reduction::kNone}};
  if (!kNames.contains(reduction))
    throw py::value_error("linear_cross_entropy: reduction is \"" + reduction +
                          "\"; choose mean, sum or none");
  return linear_cross_entropy(input, weight, target,
                              {bias, ignore_index, kNames.at(reduction), label_smoothing});
}

template <class Weight>
void bind_layers_of(py::module_& module) {
  Tensor (*const lora)(const Tensor&, const Weight&, const Tensor&, const Tensor&, const Tensor&,
                       double) = &lora_linear;
  def_layer(module, "lora_linear", lora, "x"_a, "weight"_a, "bias"_a, "a"_a, "b"_a, "scale"_a);
  def_layer(module, "linear_cross_entropy", &cross_entropy<Weight>, "input"_a, "weight"_a,
            "target"_a, "bias"_a = py::none(), "ignore_index"_a = -100, "reduction"_a = "mean",
            "label_smoothing"_a = 0.0);
}

}  // namespace

void bind_layers(py::module_& module) {
  const auto bias = "bias"_a = py::none();
  def_layer(module, "layer_norm", &ampengine::layer_norm, "x"_a, "weight"_a, bias, "eps"_a = 1e-5);
  def_layer(module, "rms_norm", &ampengine::rms_norm, "x"_a, "weight"_a, "eps"_a = 1e-6);
  def_layer(module, "add_layer_norm", &add_layer_norm, "residual"_a, "branch"_a, "weight"_a, bias,
            "eps"_a = 1e-5);
  def_layer(module, "add_rms_norm", &add_rms_norm, "residual"_a, "branch"_a, "weight"_a,
            "eps"_a = 1e-6);
  def_layer(module, "swiglu", &swiglu, "gate"_a, "up"_a);
  def_layer(module, "rotary", &rotary, "x"_a, "cos"_a, "sin"_a);
  def_layer(module, "causal_attention", &causal_attention, "query"_a, "key"_a, "value"_a,
            "dropout_p"_a = 0.0, "documents"_a = py::none());
  def_layer(module, "gelu_tanh", &gelu_tanh, "x"_a);
  def_layer(module, "linear_gelu", &linear_gelu, "x"_a, "weight"_a, bias);
  def_layer(module, "dropout", &ampengine::dropout, "x"_a, "p"_a, "training"_a);

  py::class_<QuantizedWeight>(module, "QuantizedWeight")
      .def(py::init<Tensor, std::int64_t>(), "data"_a, "columns"_a)
      .def("data", &QuantizedWeight::data)
      .def("rows", &QuantizedWeight::rows)
      .def("columns", &QuantizedWeight::columns)
      .def("bits", &QuantizedWeight::bits)
      .def("nbytes", &QuantizedWeight::nbytes)
      .def("dequantize", &QuantizedWeight::dequantize, WithoutGil())
      .def("to", &QuantizedWeight::to, "device"_a, WithoutGil());
  def_layer(module, "quantize", &quantize, "weight"_a, "bits"_a);
  def_layer(module, "linear", &ampengine::linear, "x"_a, "weight"_a, bias);
  def_layer(module, "embedding", &ampengine::embedding, "weight"_a, "indices"_a);
  bind_layers_of<Tensor>(module);
  bind_layers_of<QuantizedWeight>(module);
}

}  // namespace ampengine::python
