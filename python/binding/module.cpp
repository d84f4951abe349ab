#include "ampengine/runtime/kernel_info.h"
#include "binding.h"

// NOLINTNEXTLINE(bugprone-reserved-identifier,misc-use-anonymous-namespace): PyTorch's usual name
PYBIND11_MODULE(_C, module) {
  using namespace ampengine::python;
  bind_scopes(module);
  bind_optimizers(module);
  bind_models(module);
  bind_layers(module);
  module.def("describe_kernels", &ampengine::describe_kernels, py::arg("device"), py::arg("dtype"),
             py::arg("matmul_dtype") = py::none());
}
