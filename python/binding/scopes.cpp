// Autocast scopes, and the backward passes that Python starts.
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/autograd/python_variable.h>

#include <list>

#include "ampengine/amp/forward_scope.h"
#include "ampengine/detail/bindings.h"
#include "binding.h"

namespace ampengine::python {
namespace {

using detail::ForwardMode;
using torch::autograd::Edge;

const std::vector<c10::DeviceType>& gpus() {
  static const auto kTypes =
      at::hasCUDA() ? std::vector{c10::kCUDA} : std::vector<c10::DeviceType>();
  return kTypes;
}

/// A Python scope names no device, so it covers the CPU and CUDA.
struct Scope {
  explicit Scope(const ForwardMode& its_mode)
      : mode(its_mode), on_gpus(gpus(), {.dtype = mode.dtype}), on_cpu({c10::kCPU}, mode) {}

  ForwardMode mode;
  detail::AutocastScopes on_gpus, on_cpu;
};

thread_local std::list<Scope> open_scopes;

/// Enters the scope, but leaves it to the caller to turn autocast on, as a replay does by itself.
void resume_scope(const ForwardMode& mode) {
  const bool on_cpu = at::autocast::is_autocast_enabled(c10::kCPU);
  const bool on_cuda = at::autocast::is_autocast_enabled(c10::kCUDA);
  open_scopes.emplace_back(mode);
  at::autocast::set_autocast_enabled(c10::kCPU, on_cpu);
  at::autocast::set_autocast_enabled(c10::kCUDA, on_cuda);
}

void leave_scope() {
  if (open_scopes.empty())
    throw std::logic_error("autocast: a scope must end on the thread that entered it");
  open_scopes.pop_back();
}

/// Whether a Python function holds its node weakly differs between versions of PyTorch.
auto held(const auto& pointer) {
  if constexpr (requires { pointer.lock(); }) {
    return pointer.lock();
  } else {
    return pointer;
  }
}

/// `items` are tensors or `GradientEdge`s. Anything else is left for PyTorch to refuse.
std::vector<Edge> edges_of(const py::handle& items) {
  std::vector<Edge> edges;
  for (const py::handle item : items) {
    if (THPVariable_Check(item.ptr())) {
      edges.push_back(torch::autograd::impl::gradient_edge(THPVariable_Unpack(item.ptr())));
    } else if (py::hasattr(item, "output_nr")) {
      const py::object node = item.attr("node");
      const auto output = item.attr("output_nr").cast<std::uint32_t>();
      if (THPFunction_Check(node.ptr())) {
        edges.emplace_back(held(reinterpret_cast<THPFunction*>(node.ptr())->cdata), output);
      } else if (torch::autograd::THPCppFunction_Check(node.ptr())) {
        edges.emplace_back(reinterpret_cast<torch::autograd::THPCppFunction*>(node.ptr())->cdata,
                           output);
      }
    }
  }
  return edges;
}

/// Calls `run`, which is PyTorch's `run_backward`, inside the library's own backward pass.
py::object run_backward(const py::object& run, const py::args& args, const py::kwargs& kwargs) {
  const auto argument = [&](std::size_t place, const char* name, const py::object& otherwise) {
    return place < args.size() ? py::object(args[place]) : kwargs.attr("get")(name, otherwise);
  };
  const std::vector<Edge> roots = edges_of(argument(0, "tensors", py::tuple()));
  const std::vector<Edge> inputs = edges_of(argument(4, "inputs", py::tuple()));
  const bool accumulates = argument(6, "accumulate_grad", py::bool_(false)).cast<bool>();
  std::optional<Scope> no_autocast;  // backward follows the forward's types, not an open scope's
  if (!open_scopes.empty()) no_autocast.emplace(ForwardMode());
  py::object result;
  {
    const py::gil_scoped_release release;
    detail::run_backward_pass(roots, accumulates, inputs, [&] {
      const py::gil_scoped_acquire acquire;
      result = run(*args, **kwargs);
    });
  }
  return result;
}

ForwardMode checked_mode(std::optional<c10::ScalarType> dtype,
                         std::optional<c10::ScalarType> matmul_dtype, const std::string& call) {
  detail::check_matmul_dtype(matmul_dtype, dtype, c10::kCPU, call.c_str());
  return {.dtype = detail::checked_precision(dtype, call.c_str()), .matmul_dtype = matmul_dtype};
}

}  // namespace

void bind_scopes(py::module_& module) {
  py::class_<ForwardMode>(module, "Mode")
      .def(py::init(&checked_mode))
      .def("enter", [](const ForwardMode& mode) { open_scopes.emplace_back(mode); })
      .def("resume", &resume_scope);
  module.def("leave_scope", &leave_scope);
  module.def("current_mode", [] {
    return open_scopes.empty() ? std::nullopt : std::optional(open_scopes.back().mode);
  });
  module.def("run_backward", &run_backward);
}

}  // namespace ampengine::python
