#include "distributed/placement.h"

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "ampengine/distributed/replicas.h"
#include "base/require.h"

namespace ampengine {
namespace distributed {
namespace {

struct Registry {
  struct Marked {
    /// Keeps the address from going to another tensor.
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    Marks marks;
  };
  std::mutex mutex;
  std::unordered_map<const void*, Marked> marked;
};

Registry& registry() {
  static auto* instance = new Registry;  // never destroyed: it refers to LibTorch's objects
  return *instance;
}

void mark(const at::Tensor& parameter, const char* call,
          const std::function<void(Marks&)>& change) {
  detail::require(parameter.defined(), call, ": the parameter is an undefined tensor");
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().marked, [](const auto& item) { return item.second.tensor.expired(); });
  using Weak = decltype(Registry::Marked::tensor);
  const Registry::Marked fresh{.tensor = Weak(parameter.getIntrusivePtr()), .marks = {}};
  change(registry().marked.emplace(parameter.unsafeGetTensorImpl(), fresh).first->second.marks);
}

}  // namespace

Marks marks_of(const at::Tensor& parameter) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().marked.find(parameter.unsafeGetTensorImpl());
  if (found == registry().marked.end() || World::get().launch().size == 1) return {};
  const Marks marks = found->second.marks;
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
  distributed::mark(parameter, "mark_split", [](distributed::Marks& marks) { marks.split = true; });
}

void mark_expert(const at::Tensor& parameter, int group_size) {
  detail::require(group_size >= 1, "mark_expert: group_size is ", group_size,
                  "; it must be at least 1");
  distributed::mark(parameter, "mark_expert",
                    [&](distributed::Marks& marks) { marks.experts = group_size; });
}

}  // namespace ampengine
