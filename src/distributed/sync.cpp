#include "distributed/sync.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>

#include <sstream>
#include <unordered_set>

#include "ampengine/distributed/collectives.h"
#include "ampengine/distributed/replicas.h"
#include "base/require.h"
#include "distributed/placement.h"
#include "hooks/leaves.h"
#include "runtime/layout.h"

namespace ampengine {
namespace distributed {
namespace {

Named without_repeats(const torch::OrderedDict<std::string, at::Tensor>& dict) {
  std::unordered_set<const void*> seen;
  Named tensors;
  for (const auto& item : dict) {
    if (seen.insert(item.value().unsafeGetTensorImpl()).second)
      tensors.emplace_back(item.key(), item.value());
  }
  return tensors;
}

/// Small tensors travel together.
void broadcast_together(Group& group, std::vector<at::Tensor>& tensors, const char* call,
                        bool* changed) {
  if (tensors.empty()) return;
  const at::Tensor own =
      at::cat(c10::fmap(tensors, [](const at::Tensor& tensor) { return tensor.flatten(); }));
  at::Tensor flat = own.is_cuda() ? own.clone() : own;
  group.broadcast(flat, 0, call);
  if (own.is_cuda()) {
    const at::Tensor completed = group.all_completed(own.device(), call);
    flat = as_bytes(flat).where(completed, as_bytes(own)).view(own.scalar_type());
  }
  std::int64_t offset = 0;
  for (const at::Tensor& tensor : std::exchange(tensors, {})) {
    if (group.rank() == 0) break;
    const at::Tensor first =
        flat.narrow(0, std::exchange(offset, offset + tensor.numel()), tensor.numel())
            .view(tensor.sizes());
    if (changed != nullptr) *changed = *changed || !tensor.equal(first);
    tensor.copy_(first);
  }
}

}  // namespace

Named parameters_of(const torch::nn::Module& model) {
  return without_repeats(model.named_parameters());
}
Named buffers_of(const torch::nn::Module& model) { return without_repeats(model.named_buffers()); }

std::string describe(const Named& tensors, ParallelMode mode) {
  std::string lines;
  for (const auto& [name, tensor] : tensors) {
    const Marks marks = marks_of(tensor);
    // The parts of a split parameter may differ in size.
    const bool same_shape =
        !marks.split || mode == ParallelMode::DATA || mode == ParallelMode::PIPELINE;
    lines +=
        c10::str(name, " (", tensor.scalar_type(), " ",
                 same_shape ? c10::str(tensor.sizes()) : "split", " on ", tensor.device().type(),
                 marks.experts > 1 ? c10::str(", one of ", marks.experts, " experts") : "", ")\n");
  }
  return lines;
}

void require_same(Group& group, const std::string& lines, const char* call) {
  std::istringstream first(group.broadcast_text(lines, 0, call));
  std::istringstream own(lines);
  group.agree(call, [&] {
    while (first || own) {
      std::string theirs;
      std::string ours;
      std::getline(first, theirs);
      std::getline(own, ours);
      detail::require<std::runtime_error>(
          ours == theirs, call, ": the ranks have different models or options: rank ",
          group.ranks().front(), " has ", theirs.empty() ? "nothing more" : theirs, " where rank ",
          World::get().launch().rank, " has ", ours.empty() ? "nothing more" : ours);
    }
  });
}

void broadcast_tensors(const Named& tensors, ParallelMode mode, const char* call, bool* changed) {
  constexpr std::size_t kTogetherBytes = std::size_t{16} << 20U;
  std::vector<at::Tensor> waiting;
  Group* group = nullptr;
  std::size_t bytes = 0;
  for (const auto& [name, tensor] : tensors) {
    detail::require(tensor.layout() == at::kStrided, call, ": \"", name,
                    "\" is sparse; ranks can exchange only dense tensors");
    Group& own = World::get().group(holders(tensor, mode));
    if (own.size() == 1) continue;
    if (!waiting.empty() &&
        (&own != group || bytes + tensor.nbytes() > kTogetherBytes ||
         tensor.dtype() != waiting[0].dtype() || tensor.device() != waiting[0].device())) {
      broadcast_together(*group, waiting, call, changed);
      bytes = 0;
    }
    group = &own;
    bytes += tensor.nbytes();
    waiting.push_back(detail::without_expansion(tensor.variable_data(), tensor));
  }
  if (group != nullptr) broadcast_together(*group, waiting, call, changed);
}

void broadcast_weights(const Named& weights, ParallelMode mode, const char* call) {
  const auto for_each_with_copies = [&](const auto& use) {
    for (const auto& [name, weight] : weights) {
      if (const WeightCopies* copies = detail::attached<WeightCopies>(weight)) use(*copies, weight);
    }
  };
  World::get().group(mode).agree(call, [&] {
    for_each_with_copies(
        [&](const WeightCopies& copies, auto& weight) { copies.check(weight, call); });
  });
  bool changed_here = false;
  broadcast_tensors(weights, mode, call, &changed_here);
  const at::Tensor changed = at::full({}, changed_here ? 1 : 0, at::kLong);
  all_reduce(changed, mode, ReduceOp::kMax);
  if (changed.item<std::int64_t>() == 0) return;
  for_each_with_copies([](const WeightCopies& copies, auto& weight) { copies.restart(weight); });
}

}  // namespace distributed

void sync_model_param(detail::ModuleRef model, ParallelMode mode) {
  constexpr const char* kCall = "sync_model_param";
  distributed::Group& group = distributed::World::get().group(mode);
  if (group.size() == 1) return;
  const distributed::Named parameters = distributed::parameters_of(*model.module);
  const distributed::Named buffers = distributed::buffers_of(*model.module);
  group.meet(kCall);
  distributed::require_same(
      group, distributed::describe(parameters, mode) + distributed::describe(buffers, mode), kCall);
  distributed::broadcast_weights(parameters, mode, kCall);
  distributed::broadcast_tensors(buffers, mode, kCall);
}

void check_equal_weights(detail::ModuleRef model, ParallelMode mode) {
  constexpr const char* kCall = "check_equal_weights";
  distributed::World& world = distributed::World::get();
  distributed::Group& group = world.group(mode);
  if (group.size() == 1) return;
  const distributed::Named parameters = distributed::parameters_of(*model.module);
  group.meet(kCall);
  distributed::require_same(group, distributed::describe(parameters, mode), kCall);
  std::string difference;
  for (const auto& [name, parameter] : parameters) {
    distributed::Group& same = world.group(distributed::holders(parameter, mode));
    if (same.size() == 1) continue;
    const at::Tensor own = distributed::as_bytes(parameter.detach().contiguous());
    const at::Tensor first = own.clone();
    same.broadcast(first, 0, kCall);
    if (difference.empty() && !first.equal(own)) {
      difference = c10::str(kCall, ": \"", name, "\" differs between ranks ", same.ranks().front(),
                            " and ", world.launch().rank);
    }
  }
  group.agree(kCall, [&] { detail::require<std::runtime_error>(difference.empty(), difference); });
}

}  // namespace ampengine
