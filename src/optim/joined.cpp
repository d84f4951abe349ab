#include "optim/joined.h"

#include <algorithm>

#include "ampengine/optim/factory.h"
#include "hooks/thread_modes.h"
#include "optim/gather_for_update.h"
#include "optim/group_options.h"
#include "optim/optimizer_fields.h"
#include "optim/optimizer_state.h"
#include "optim/param_groups.h"

namespace ampengine::detail {
namespace {

using torch::optim::Optimizer;
using torch::optim::OptimizerParamGroup;

constexpr const char* kJoin = "join_optimizers";

struct OptionValues {
  void operator()(const char* /*name*/, const auto& value) {
    all.push_back(static_cast<double>(value));
  }
  void with_sign(const char* name, double value) { (*this)(name, value); }

  std::vector<double> all;
};

/// What can change in a group of `member`'s kind.
struct GroupContents {
  GroupContents(const Optimizer& member, const OptimizerParamGroup& group)
      : parameters(c10::fmap(group.params(),
                             [](const at::Tensor& x) { return x.unsafeGetTensorImpl(); })) {
    with_known_types(member, [&]<class Options, class State>() {
      Options copy = options_of<Options>(group, kJoin);
      OptionValues values;
      fields(values, copy);
      options = values.all;
    });
  }

  std::vector<c10::TensorImpl*> parameters;
  std::vector<double> options;
};

struct OptionSetter {
  template <class T>
  void operator()(const char* /*name*/, T& value) {
    value = static_cast<T>(*next++);
  }
  void with_sign(const char* name, double& value) { (*this)(name, value); }

  const double* next;
};

/// In place: callers may hold a reference to the options.
void set_options(const Optimizer& member, const std::vector<double>& values,
                 OptimizerParamGroup& group) {
  with_known_types(member, [&]<class Options, class State>() {
    Options options = options_of<Options>(group, kJoin);
    OptionSetter setter{values.data()};
    fields(setter, options);
    if constexpr (std::is_same_v<Options, FusedOptions>) {
      assign_options(group.options(), options);
    } else {
      dynamic_cast<Options&>(group.options()) = options;
    }
  });
}

/// Throws what the member's own `step()` would, before another member has changed any weight.
void require_ready(Optimizer& member) {
  if (is_fused(member)) {
    ParamStore store(member, /*makes_masters=*/true, "step");
    return static_cast<void>(gather_for_update(store, fused_groups(member, "step"), "step"));
  }
  const bool takes_sparse = typeid(member) == typeid(torch::optim::SGD) ||
                            typeid(member) == typeid(torch::optim::Adagrad);
  for (const at::Tensor& parameter : all_parameters(member)) {
    require(takes_sparse || !parameter.grad().defined() || !parameter.grad().is_sparse(),
            "step: a parameter of shape ", parameter.sizes(),
            " has a sparse gradient, which its "
            "optimizer cannot take; use get_optimizer's \"sparse_adam\" for it");
  }
}

class JoinedOptimizer final : public Optimizer {
 public:
  explicit JoinedOptimizer(std::vector<OptimizerRef> all)
      : Optimizer(std::vector<OptimizerParamGroup>(), all.back()->defaults().clone()),
        members(std::move(all)),
        agreed_(members.size()) {
    sync();
  }

  at::Tensor step(LossClosure closure) override {
    const TrainingCall call("step", *this);
    const c10::AutoGradMode enable_grad(true);
    at::Tensor loss = closure ? closure() : at::Tensor();
    sync();
    const c10::NoGradGuard no_grad;
    for (const OptimizerRef& member : members) require_ready(*member);
    for (const OptimizerRef& member : members) member->step();
    return loss;
  }

  void save(torch::serialize::OutputArchive& archive) const override { save_state(*this, archive); }
  void load(torch::serialize::InputArchive& archive) override { load_state(*this, archive); }

  /// `only_new`: it adopts the groups that members have gained, and leaves the others as they are.
  void sync(bool only_new = false) {
    std::size_t known = 0;
    for (const auto& groups : agreed_) known += groups.size();
    require<std::logic_error>(known == param_groups_.size(),
                              "step: a group was added to a joined optimizer by LibTorch's method; "
                              "use ampengine::add_param_group, or add it to a member");
    auto own = param_groups_.begin();
    for (std::size_t m = 0; m < members.size(); ++m) {
      auto& groups = members[m]->param_groups();
      require<std::logic_error>(
          groups.size() >= agreed_[m].size(),
          "step: a member of a joined optimizer has lost a group; join them again");
      const std::size_t first = only_new ? agreed_[m].size() : 0;
      own += static_cast<std::ptrdiff_t>(first);
      for (std::size_t g = first; g < groups.size(); ++g, ++own) {
        if (g == agreed_[m].size()) {
          own = param_groups_.insert(own, OptimizerParamGroup(groups[g]));
          agreed_[m].emplace_back(*members[m], *own);
        }
        reconcile(*members[m], groups[g], *own, agreed_[m][g]);
      }
    }
  }

  std::vector<OptimizerRef> members;

 private:
  static void reconcile(const Optimizer& member, OptimizerParamGroup& theirs,
                        OptimizerParamGroup& own, GroupContents& agreed) {
    const GroupContents here(member, own);
    GroupContents next(member, theirs);
    const std::vector<double> there = next.options;
    for (std::size_t i = 0; i < there.size(); ++i) {
      if (here.options[i] != agreed.options[i]) next.options[i] = here.options[i];
    }
    if (next.options != there) set_options(member, next.options, theirs);
    if (next.options != here.options) set_options(member, next.options, own);
    if (here.parameters != agreed.parameters) {
      theirs.params() = own.params();
      next.parameters = here.parameters;
    } else if (next.parameters != agreed.parameters) {
      own.params() = theirs.params();
    }
    agreed = std::move(next);
  }

  std::vector<std::vector<GroupContents>> agreed_;  ///< For each member, at the last `sync`.
};

JoinedOptimizer* as_joined(const Optimizer& optimizer) {
  return dynamic_cast<JoinedOptimizer*>(const_cast<Optimizer*>(&optimizer));
}

}  // namespace

std::vector<Optimizer*> members_of(const Optimizer& optimizer) {
  const JoinedOptimizer* joined = as_joined(optimizer);
  if (joined == nullptr) return {const_cast<Optimizer*>(&optimizer)};
  return c10::fmap(joined->members, [](const OptimizerRef& member) { return &*member; });
}

void sync_groups(const Optimizer& optimizer, bool only_new) {
  if (JoinedOptimizer* joined = as_joined(optimizer)) joined->sync(only_new);
}

bool updates_in_one_pass(const Optimizer& optimizer) {
  if (as_joined(optimizer) == nullptr) return is_fused(optimizer);
  return std::ranges::all_of(members_of(optimizer), [](const Optimizer* member) {
    return is_fused(*member) &&
           fused_options(member->defaults(), "step").max_grad_norm() == HUGE_VAL;
  });
}

std::shared_ptr<Optimizer> join(const std::vector<OptimizerRef>& optimizers) {
  require(!optimizers.empty(), kJoin, ": no optimizer was given");
  std::vector<OptimizerRef> members;
  std::unordered_set<const void*> seen;
  for (std::size_t i = 0; i < optimizers.size(); ++i) {
    sync_groups(*optimizers[i]);
    const JoinedOptimizer* joined = as_joined(*optimizers[i]);
    require(
        joined != nullptr || with_known_types(*optimizers[i], []<class Options, class State>() {}),
        kJoin, ": optimizer ", i,
        " is neither fused nor LibTorch's SGD, Adam, AdamW, RMSprop or "
        "Adagrad; wrap it by itself");
    for (const at::Tensor& parameter : unique_tensors(all_parameters(*optimizers[i]), kJoin)) {
      require(seen.insert(parameter.unsafeGetTensorImpl()).second, kJoin, ": a parameter of shape ",
              parameter.sizes(), " in optimizer ", i,
              " is also in an earlier one; list it in one only");
    }
    std::ranges::copy(joined != nullptr ? joined->members : std::vector{optimizers[i]},
                      std::back_inserter(members));
  }
  return std::make_shared<JoinedOptimizer>(std::move(members));
}

}  // namespace ampengine::detail
