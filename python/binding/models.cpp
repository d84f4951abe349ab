// Python's modules as the library sees them, and their checkpoints.
#include <pybind11/stl/filesystem.h>

#include "ampengine/amp/forward_scope.h"
#include "ampengine/detail/mirror_module.h"
#include "ampengine/io/checkpoint_file.h"
#include "binding.h"

namespace ampengine::python {
namespace {

void register_all(const py::handle& model, torch::nn::Module& mirror) {
  const auto for_each = [&](const char* table, const auto& use) {
    for (const py::handle item : model.attr(table).attr("items")()) {
      const auto [name, value] = item.cast<std::pair<std::string, py::object>>();
      if (!value.is_none()) use(name, value);
    }
  };
  for_each("_parameters", [&](const std::string& name, const py::object& value) {
    const auto parameter = value.cast<at::Tensor>();
    mirror.register_parameter(name, parameter, parameter.requires_grad());
  });
  const py::object unsaved = model.attr("_non_persistent_buffers_set");
  for_each("_buffers", [&](const std::string& name, const py::object& value) {
    if (!unsaved.contains(name)) mirror.register_buffer(name, value.cast<at::Tensor>());
  });
  for_each("_modules", [&](const std::string& name, const py::object& child) {
    register_all(child, *mirror.register_module(name, std::make_shared<torch::nn::Module>()));
  });
}

class PythonModule final : public detail::MirrorModule {
 public:
  explicit PythonModule(const py::handle& model) : model_(weak_reference(model)) { refresh(); }

  void refresh() override {
    const py::gil_scoped_acquire acquire;
    static_cast<Module&>(*this) = Module("PythonModule");
    if (const py::object model = (*model_)(); !model.is_none()) register_all(model, *this);
  }

  /// It is asked only by a forward, which has the GIL.
  // NOLINTNEXTLINE(bugprone-exception-escape): `getattr` with a default does not throw
  [[nodiscard]] bool is_training() const noexcept override {
    return py::getattr((*model_)(), "training", py::none()).is(py::bool_(true));
  }

 private:
  std::shared_ptr<const py::weakref> model_;
};

/// `BufferWatch` is a type that the library keeps to itself.
struct Watch {
  std::shared_ptr<detail::BufferWatch> buffers;
};

template <class Optimizer>
void bind_checkpoints(py::module_& module) {
  using Scalars = decltype(ExtraState::scalars);
  module.def("save_checkpoint",
             [](const std::filesystem::path& file, std::int64_t epoch, const py::handle& model,
                const Optimizer& optimizer, const Scalars& scalars) {
               const auto mirror = mirror_of(model);
               const py::gil_scoped_release release;
               ExtraState extra{.scalars = scalars};
               save_checkpoint(file, epoch, mirror, optimizer, {.extra = &extra});
             });
  module.def("load_checkpoint", [](const std::filesystem::path& file, const py::handle& model,
                                   const Optimizer& optimizer) {
    const auto mirror = mirror_of(model);
    const py::gil_scoped_release release;
    ExtraState extra;
    const std::int64_t epoch = load_checkpoint(file, mirror, optimizer, {.extra = &extra});
    return std::pair(epoch, extra.scalars);
  });
}

}  // namespace

std::shared_ptr<torch::nn::Module> mirror_of(const py::handle& model) {
  return std::make_shared<PythonModule>(model);
}

void bind_models(py::module_& module) {
  py::class_<Watch>(module, "BufferWatch")
      .def(py::init([](const py::handle& model, const detail::ForwardMode& mode) {
        const auto mirror = mirror_of(model);
        detail::check_mode(mode, *mirror, "initialize");
        return Watch{detail::watch_buffers(mirror)};
      }))
      .def("note_forward", [](const Watch& watch) { detail::note_forward(*watch.buffers); });
  bind_checkpoints<std::nullptr_t>(module);
  bind_checkpoints<std::shared_ptr<torch::optim::Optimizer>>(module);
  bind_checkpoints<AMPOptimizer>(module);
}

}  // namespace ampengine::python
