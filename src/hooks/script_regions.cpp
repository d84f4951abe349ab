#include <torch/csrc/jit/ir/ir.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/library.h>

#include "hooks/dispatch.h"
#include "hooks/scripts.h"

namespace ampengine::detail {
namespace {

/// Returns whether autocast was on.
bool enter_region(std::string_view device_name, bool is_enabled) {
  const c10::DeviceType device = c10::Device(std::string(device_name)).type();
  const bool was_on = at::autocast::is_autocast_enabled(device);
  if (!is_enabled) at::autocast::set_autocast_enabled(device, false);
  return was_on;
}

void leave_region(std::string_view device_name, bool was_on) {
  at::autocast::set_autocast_enabled(c10::Device(std::string(device_name)).type(), was_on);
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
TORCH_LIBRARY_FRAGMENT(ampengine, library) {
  // A conservative operator counts as having side effects, so that no pass removes or moves it.
  constexpr auto kHasEffects = c10::AliasAnalysisKind::CONSERVATIVE;
  library.def(torch::schema("enter_region(str device, bool enabled) -> bool", kHasEffects),
              enter_region);
  library.def(torch::schema("leave_region(str device, bool was_on) -> ()", kHasEffects),
              leave_region);
}

bool is_autocast_object(const torch::jit::Value& value) {
  const auto type = value.type()->cast<c10::ClassType>();
  const std::optional<c10::QualifiedName> name = type ? type->name() : std::nullopt;
  return name && name->name() == "autocast" && type->hasAttribute("_enabled") &&
         type->hasAttribute("device");
}

void honour_regions_in(torch::jit::Block& block) {
  torch::jit::Graph& graph = *block.owningGraph();
  std::vector<std::vector<torch::jit::Value*>> open;  // the arguments of `leave_region`
  for (torch::jit::Node* node : block.nodes()) {
    for (torch::jit::Block* inner : node->blocks()) honour_regions_in(*inner);
    if (node->hasAttribute(c10::attr::Subgraph)) {
      torch::jit::Graph& forked = *node->g(c10::attr::Subgraph);
      torch::jit::Inline(forked);  // the outer graph's inlining left it out
      honour_autocast_regions(forked);
    }
    const bool enters = node->kind() == c10::prim::Enter;
    if ((!enters && node->kind() != c10::prim::Exit) || !is_autocast_object(*node->input(0)))
      continue;
    const torch::jit::WithInsertPoint before(node);
    if (enters) {
      torch::jit::Value* device = graph.insertGetAttr(node->input(0), "device");
      torch::jit::Value* is_enabled = graph.insertGetAttr(node->input(0), "_enabled");
      torch::jit::Node* enter = graph.insertNode(graph.create(
          c10::Symbol::fromQualString("ampengine::enter_region"), {device, is_enabled}));
      open.push_back({device, enter->output()->setType(c10::BoolType::get())});
    } else if (!open.empty()) {
      graph.insertNode(graph.create(c10::Symbol::fromQualString("ampengine::leave_region"),
                                    open.back(), /*num_outputs=*/0));
      open.pop_back();
    }
  }
}

}  // namespace

void honour_autocast_regions(torch::jit::Graph& graph) { honour_regions_in(*graph.block()); }

}  // namespace ampengine::detail
