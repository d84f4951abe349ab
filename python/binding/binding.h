// The compiled half of the Python module, `ampengine._C`. It converts arguments and passes calls on
// to the C++ library. ampengine/_C.pyi lists what it exports.
#pragma once

#include <torch/csrc/utils/pybind.h>
#include <torch/nn/module.h>

#include <memory>

namespace ampengine::python {

namespace py = pybind11;

/// For every call that computes or waits. Other Python threads run meanwhile, and so can the hooks
/// that autograd calls from its own threads.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

/// Refers to a Python object without keeping it alive. The library may drop it without the GIL.
inline std::shared_ptr<const py::weakref> weak_reference(const py::handle& object) {
  return {new py::weakref(object), [](const py::weakref* reference) {
            const py::gil_scoped_acquire acquire;
            delete reference;
          }};
}

/// A C++ module with the parameters and buffers of a Python one, under the same names. It does not
/// keep the Python module alive.
std::shared_ptr<torch::nn::Module> mirror_of(const py::handle& model);

void bind_layers(py::module_& module);
void bind_models(py::module_& module);
void bind_optimizers(py::module_& module);
void bind_scopes(py::module_& module);

}  // namespace ampengine::python
