// Tested on LibTorch 2.11 and 2.16.
#include "ampengine/detail/scripted_module.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/runtime/graph_iterator.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <mutex>

#include "hooks/dispatch.h"
#include "hooks/scripts.h"

namespace ampengine::detail {
namespace {

namespace jit = torch::jit;

thread_local bool channels_last_is_free = false;

std::mutex profiling_mutex;
int scopes_without_profiling = 0;
std::size_t usual_profiling_runs = 0;

bool has_node(std::shared_ptr<jit::Graph> graph, const auto& matches) {
  jit::DepthFirstGraphNodeIterator nodes(graph);
  while (const jit::Node* node = nodes.next()) {
    if (matches(*node, std::string_view(node->kind().toUnqualString()))) return true;
  }
  return false;
}

/// Whether it is, or is a part of, a result that is a view for some strides and a copy for others.
bool may_be_a_copy(const jit::Value& value) {
  const std::string_view name = value.node()->kind().toUnqualString();
  if (name == "select" || name == "slice") return may_be_a_copy(*value.node()->input(0));
  return name == "reshape" || name == "flatten" || name == "contiguous";
}

/// Whether the operator could fail, or mean something else, on a tensor with other strides.
bool depends_on_strides(const jit::Node& node, std::string_view name) {
  return !(node.kind().is_aten() || node.kind().is_prim()) || name.starts_with("Call") ||
         name == "fork" || name.starts_with("view") ||
         name.find("stride") != std::string_view::npos || name == "is_contiguous" ||
         (name.ends_with('_') && !node.inputs().empty() && may_be_a_copy(*node.input(0)));
}

const void* identity_of(const c10::IValue& slot) {
  if (slot.isTensor()) return slot.toTensor().unsafeGetTensorImpl();
  return slot.isObject() ? &slot.toObjectRef() : nullptr;
}

}  // namespace

bool may_use_channels_last() { return channels_last_is_free; }

// LibTorch settles on a plan once a script has had its profiling runs. Their number is one setting
// for all threads. Turning the optimiser off would only put the change off until a later call.
SettledScripts::SettledScripts() {
  const std::scoped_lock lock(profiling_mutex);
  if (scopes_without_profiling++ == 0) usual_profiling_runs = jit::getNumProfiledRuns().exchange(0);
}

SettledScripts::~SettledScripts() {
  const std::scoped_lock lock(profiling_mutex);
  if (--scopes_without_profiling == 0) jit::getNumProfiledRuns() = usual_profiling_runs;
}

struct ScriptedModule::State {
  explicit State(jit::Module module) : script(std::move(module)) {}

  jit::Module script;
  std::vector<c10::IValue> registered;  ///< The script's attributes, when they were last taken in.
  std::vector<std::shared_ptr<ScriptedModule>> children;
  std::once_flag compiled;
  jit::Code code;
  bool keeps_strides = false;
};

ScriptedModule::ScriptedModule(const jit::Module& script)
    : state_(std::make_unique<State>(script)) {
  refresh();
}

ScriptedModule::~ScriptedModule() = default;

void ScriptedModule::refresh() {
  const jit::Module& script = state_->script;
  const std::vector<c10::IValue>& slots = script._ivalue()->slots();
  if (!slots.empty() &&
      std::ranges::equal(slots, state_->registered, {}, identity_of, identity_of)) {
    for (const auto& child : state_->children) child->refresh();
    return;
  }
  state_->registered = slots;
  const auto& type_name = script.type()->name();
  // A module has no other way to drop what it has registered.
  static_cast<Module&>(*this) = Module(type_name ? type_name->name() : "ScriptModule");
  for (const auto& item : script.named_parameters(/*recurse=*/false))
    parameters_.insert(item.name, item.value);
  for (const auto& item : script.named_buffers(/*recurse=*/false))
    register_buffer(item.name, item.value);
  const auto earlier = std::exchange(state_->children, {});
  for (const auto& item : script.named_children()) {
    const auto same = std::ranges::find(earlier, item.value._ivalue(), [](const auto& child) {
      return child->state_->script._ivalue();
    });
    state_->children.push_back(register_module(
        item.name, same != earlier.end() ? *same : std::make_shared<ScriptedModule>(item.value)));
    state_->children.back()->refresh();
  }
}

c10::IValue ScriptedModule::forward(Arguments arguments) {
  const std::optional<jit::Method> method = state_->script.find_method("forward");
  if (!method)
    throw std::invalid_argument("forward: the TorchScript module " + name() + " has no forward");
  std::call_once(state_->compiled, [&] {
    const NoAutocast no_autocast;  // or the casts of this call's autocast would be built in
    // The method with all that it calls inlined, and nothing fused.
    const auto graph = jit::toGraphFunction(method->function()).optimized_graph()->copy();
    const auto convolves = [](const jit::Node& /*node*/, std::string_view name) {
      return name == "conv2d";
    };
    state_->keeps_strides = !has_node(graph, convolves) || has_node(graph, depends_on_strides);
    honour_autocast_regions(*graph);
    state_->code = jit::Code(graph, "forward");
  });
  arguments.insert(arguments.begin(), state_->script._ivalue());
  method->function().getSchema().checkAndNormalizeInputs(arguments);
  const AutocastState autocast;  // an exception may leave one of the script's regions open
  const auto tidy = c10::make_scope_exit([&, outer = channels_last_is_free] {
    autocast.restore();
    channels_last_is_free = outer;
    refresh();
  });
  channels_last_is_free = !state_->keeps_strides;
  jit::InterpreterState(state_->code).run(arguments);
  if (state_->keeps_strides || !autocast_type_of_model_call()) return arguments.back();
  // The caller's own code may need the usual strides.
  return with_each_tensor(arguments.back(), [](at::Tensor& result) {
    if (result.defined() && result.is_cpu() && result.layout() == at::kStrided)
      result = result.contiguous();
  });
}

std::function<void()> ScriptedModule::save_attributes() {
  std::vector<std::pair<jit::ObjectPtr, std::vector<c10::IValue>>> values;
  for (const jit::Module& module : state_->script.modules())
    values.emplace_back(module._ivalue(), module._ivalue()->slots());
  return [this, values] {
    for (const auto& [object, slots] : values) {
      for (std::size_t i = 0; i < slots.size(); ++i) object->setSlot(i, slots[i]);
    }
    refresh();
  };
}

void ScriptedModule::train(bool on) {
  if (state_->script.hasattr("training")) state_->script.setattr("training", on);
  for (const auto& child : state_->children) child->train(on);
}

bool ScriptedModule::is_training() const noexcept {
  const std::optional<std::size_t> slot = state_->script.type()->findAttributeSlot("training");
  return slot && state_->script._ivalue()->getSlot(*slot).toBool();
}

c10::IValue with_each_tensor(const c10::IValue& value,
                             const std::function<void(at::Tensor&)>& use) {
  if (value.isTensor()) {
    at::Tensor tensor = value.toTensor();
    use(tensor);
    return tensor;
  }
  if (value.isTuple()) {
    std::vector<c10::IValue> items;
    for (const c10::IValue& item : value.toTupleRef().elements())
      items.push_back(with_each_tensor(item, use));
    return c10::ivalue::Tuple::createNamed(std::move(items), value.toTupleRef().type());
  }
  if (value.isList()) {
    const auto list = value.toList().copy();
    for (std::size_t i = 0; i < list.size(); ++i) list.set(i, with_each_tensor(list.get(i), use));
    return list;
  }
  if (!value.isGenericDict()) return value;
  const auto dict = value.toGenericDict().copy();
  for (const auto& item : dict) item.setValue(with_each_tensor(item.value(), use));
  return dict;
}

}  // namespace ampengine::detail
