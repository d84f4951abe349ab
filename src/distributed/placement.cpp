#include "distributed/placement.h"

#include <algorithm>

#include "ampengine/distributed/replicas.h"
#include "base/require.h"
#include "hooks/leaves.h"

namespace ampengine {
namespace distributed {
namespace {

Marks& marks_to_change(const at::Tensor& parameter, const char* call) {
  detail::require(parameter.defined(), call, ": the parameter is an undefined tensor");
  return detail::attach<Marks>(parameter);
}

}  // namespace

Marks marks_of(const at::Tensor& parameter) {
  const Marks* found =
      World::get().launch().size > 1 ? detail::attached<Marks>(parameter) : nullptr;
  if (found == nullptr) return {};
  const Marks marks = *found;
  const int ranks = get_world_size(ParallelMode::DATA);
  detail::require(ranks % marks.experts == 0, "mark_expert: group_size is ", marks.experts,
                  "; it must divide the ", ranks, " DATA ranks");
  return marks;
}

Ranks holders(const at::Tensor& parameter, ParallelMode mode) {
  const Marks marks = marks_of(parameter);
  const World& world = World::get();
  Ranks ranks = world.ranks(mode, marks.experts);
  const int parts = marks.split ? world.options().tensor_size : 1;
  std::erase_if(ranks, [&](int rank) { return rank % parts != world.launch().rank % parts; });
  return ranks;
}

bool is_spread(const std::vector<at::Tensor>& parameters) {
  return World::get().launch().size > 1 &&
         (get_world_size(ParallelMode::MODEL) > 1 ||
          std::ranges::any_of(parameters,
                              [](const at::Tensor& p) { return marks_of(p).experts > 1; }));
}

double share_of(const at::Tensor& parameter) {
  const Marks marks = marks_of(parameter);
  const DistributedOptions& options = World::get().options();
  return static_cast<double>(options.pipeline_size * marks.experts *
                             (marks.split ? options.tensor_size : 1)) /
         World::get().launch().size;
}

}  // namespace distributed

void mark_split(const at::Tensor& parameter) {
  distributed::marks_to_change(parameter, "mark_split").split = true;
}

void mark_expert(const at::Tensor& parameter, int group_size) {
  detail::require(group_size >= 1, "mark_expert: group_size is ", group_size,
                  "; it must be at least 1");
  distributed::marks_to_change(parameter, "mark_expert").experts = group_size;
}

}  // namespace ampengine
