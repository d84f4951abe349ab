// The fused optimizers, Python's own, and the step that wraps either kind.
#include <pybind11/functional.h>
#include <torch/optim/sgd.h>

#include <unordered_set>

#include "ampengine/amp/amp_optimizer.h"
#include "ampengine/detail/bindings.h"
#include "ampengine/optim/factory.h"
#include "ampengine/optim/fused.h"
#include "binding.h"

namespace ampengine::python {
namespace {

using detail::FusedOptimizer;
using torch::optim::Optimizer;
using Tensors = std::vector<at::Tensor>;

/// Calls `visit(name, field)` for each option but `adjust_lr_fn`, which Python gives as a string.
void for_each_option(OptimizerConfig& config, const auto& visit) {
  detail::number_fields(config, visit);
  visit("betas", static_cast<Betas::optional&>(config.betas));
  visit("ns_coefficients", config.ns_coefficients);
  visit("compact_state", config.compact_state);
  visit("use_muon", config.use_muon);
}

/// Other keys are the user's own, or a scheduler's.
OptimizerConfig config_of(const py::dict& group) {
  OptimizerConfig config;
  const auto read = [&]<class T>(const char* name, std::optional<T>& field) {
    if (!group.contains(name)) return;
    try {
      field = group[name].cast<std::optional<T>>();
    } catch (const py::cast_error&) {
      throw py::value_error(py::str("the option {} cannot be {!r}").format(name, group[name]));
    }
  };
  for_each_option(config, read);
  std::optional<std::string> adjust;
  read("adjust_lr_fn", adjust);
  if (adjust && adjust != "original" && adjust != "match_rms_adamw")
    throw py::value_error("adjust_lr_fn is " + *adjust + "; choose original or match_rms_adamw");
  if (adjust)
    config.adjust_lr_fn = adjust == "original" ? AdjustLr::kOriginal : AdjustLr::kMatchRmsAdamW;
  return config;
}

/// The options that are set.
py::dict dict_of(OptimizerConfig config) {
  py::dict options;
  for_each_option(config, [&](const char* name, const auto& field) {
    if (field) options[name] = *field;
  });
  if (const auto adjust = config.adjust_lr_fn)
    options["adjust_lr_fn"] = adjust == AdjustLr::kOriginal ? "original" : "match_rms_adamw";
  return options;
}

ParamGroup group_of(const py::handle& group) {
  return {.params = group["params"].cast<Tensors>(), .config = config_of(group.cast<py::dict>())};
}

/// One of Python's optimizers, with all its parameters in one group. It keeps its own state.
class StockOptimizer final : public Optimizer {
 public:
  explicit StockOptimizer(const py::handle& optimizer)
      : Optimizer(Tensors(), std::make_unique<torch::optim::SGDOptions>(0)),
        optimizer_(weak_reference(optimizer)) {}

  at::Tensor step(LossClosure /*closure*/) override {
    const py::gil_scoped_acquire acquire;
    (*optimizer_)().attr("step")();
    return {};
  }

 private:
  std::shared_ptr<const py::weakref> optimizer_;
};

/// Python programs edit `param_groups` freely, so it is read again before each call.
void follow(Optimizer& optimizer, const py::list& groups, bool with_options) {
  auto& own = optimizer.param_groups();
  auto* fused = dynamic_cast<FusedOptimizer*>(&optimizer);
  if (fused == nullptr) {
    Tensors& all = own[0].params();
    all.clear();
    for (const py::handle group : groups) {
      for (const py::handle each : group["params"]) all.push_back(each.cast<at::Tensor>());
    }
    return;
  }
  bool has_changed = own.size() > groups.size();
  while (own.size() > groups.size()) own.pop_back();
  for (std::size_t i = 0; i < own.size(); ++i) {
    auto params = groups[i]["params"].cast<Tensors>();
    has_changed = has_changed || !std::ranges::equal(params, own[i].params(), &at::Tensor::is_same);
    own[i].params() = std::move(params);
    if (with_options) fused->configure(i, config_of(groups[i]));
  }
  while (own.size() < groups.size()) add_param_group(optimizer, group_of(groups[own.size()]));
  if (!has_changed) return;
  // State is kept by address, which a later tensor could take over from one that has left.
  std::unordered_set<void*> listed;
  for (const auto& group : own) {
    for (const at::Tensor& each : group.params()) listed.insert(each.unsafeGetTensorImpl());
  }
  auto& state = optimizer.state();
  for (auto each = state.begin(); each != state.end();)
    each = listed.contains(each->first) ? std::next(each) : state.erase(each);
}

void bind_inner_optimizers(py::module_& module) {
  py::class_<StateDict>(module, "StateDict")
      .def(py::init<decltype(StateDict::tensors), decltype(StateDict::scalars)>())
      .def_readonly("tensors", &StateDict::tensors)
      .def_readonly("scalars", &StateDict::scalars);

  py::class_<Optimizer, std::shared_ptr<Optimizer>>(module, "Optimizer", py::module_local())
      .def("follow", &follow)
      .def("options",
           [](Optimizer& self, std::size_t group) {
             return dict_of(dynamic_cast<FusedOptimizer&>(self).config(group));
           })
      .def(
          "step", [](Optimizer& self) { self.step(); }, WithoutGil())
      .def("state_dict", py::overload_cast<Optimizer&>(&detail::live_state_dict), WithoutGil())
      .def("load_state_dict", &detail::load_state_dict, WithoutGil());

  module.def("stock_optimizer", [](const py::handle& optimizer) -> std::shared_ptr<Optimizer> {
    return std::make_shared<StockOptimizer>(optimizer);
  });
  module.def("fused_optimizer", [](const std::string& name, const py::list& groups, double lr,
                                   const py::dict& options) {
    const OptimizerConfig config = config_of(options);
    for (const auto& [key, value] : options) {
      if (!value.is_none() && !dict_of(config).contains(key))
        throw py::value_error(py::str("get_optimizer: there is no option {!r}").format(key));
    }
    std::vector<ParamGroup> all;
    for (const py::handle group : groups) all.push_back(group_of(group));
    return get_optimizer(name, all, lr, config);
  });
}

void bind_step(py::module_& module) {
  py::class_<StepResult>(module, "StepResult")
      .def("stepped", &StepResult::stepped, WithoutGil())
      .def("skipped", &StepResult::skipped, WithoutGil())
      .def("grad_norm", &StepResult::grad_norm, WithoutGil())
      .def("loss", &StepResult::loss);

  py::class_<GradScaler>(module, "GradScaler")
      .def("scale", &GradScaler::scale, py::arg("loss"), WithoutGil())
      .def("get_scale", &GradScaler::get_scale, WithoutGil())
      .def("is_enabled", &GradScaler::is_enabled);

  const auto make = [](const std::shared_ptr<Optimizer>& optimizer, const py::handle& model,
                       std::optional<c10::ScalarType> dtype, std::optional<double> max_norm,
                       std::int64_t accumulation_steps) {
    return AMPOptimizer(optimizer, dtype,
                        {.max_norm = max_norm, .accumulation_steps = accumulation_steps},
                        mirror_of(model));
  };
  const auto backward = [](AMPOptimizer& self, const at::Tensor& loss, std::optional<double> weight,
                           bool retain_graph) {
    weight ? self.backward(loss, *weight, retain_graph) : self.backward(loss, retain_graph);
  };
  using Closure = std::function<at::Tensor()>;
  py::class_<AMPOptimizer>(module, "AMPOptimizer")
      .def(py::init(make))
      .def("zero_grad", &AMPOptimizer::zero_grad, WithoutGil())
      .def("backward", backward, WithoutGil())
      .def("unscale_", &AMPOptimizer::unscale_, WithoutGil())
      .def("step", py::overload_cast<const Closure&>(&AMPOptimizer::step), WithoutGil())
      .def("flush", &AMPOptimizer::flush, WithoutGil())
      .def("state_dict", py::overload_cast<const AMPOptimizer&>(&detail::live_state_dict),
           WithoutGil())
      .def("load_state_dict", &AMPOptimizer::load_state_dict, WithoutGil())
      .def("skipped_steps", &AMPOptimizer::skipped_steps, WithoutGil())
      .def("last_overflow", &AMPOptimizer::last_overflow, WithoutGil())
      .def("scaler", [](const AMPOptimizer& self) { return self.scaler(); });
}

}  // namespace

void bind_optimizers(py::module_& module) {
  bind_inner_optimizers(module);
  bind_step(module);
}

}  // namespace ampengine::python
