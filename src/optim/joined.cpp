#include "optim/joined.h"

#include <algorithm>

#include "ampengine/optim/factory.h"
#include "hooks/own_step_watch.h"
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

/// In place: callers may hold a reference to the options.
void copy_options(const Optimizer& member, const OptimizerParamGroup& from,
                  OptimizerParamGroup& to) {
  with_known_types(member, [&]<class Options, class State>() {
    if constexpr (std::is_same_v<Options, FusedOptions>) {
      assign_options(to.options(), fused_options(from, kJoin));
    } else {
      dynamic_cast<Options&>(to.options()) = options_of<Options>(from, kJoin);
    }
  });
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
    const c10::AutoGradMode enable_grad(true);
    at::Tensor loss = closure ? closure() : at::Tensor();
    OwnStepWatch::announce_step(static_cast<Optimizer*>(this));
    sync();
    for (const OptimizerRef& member : members) member->step();
    return loss;
  }

  void save(torch::serialize::OutputArchive& archive) const override { save_state(*this, archive); }
  void load(torch::serialize::InputArchive& archive) override { load_state(*this, archive); }

  void sync() {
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
      for (std::size_t g = 0; g < groups.size(); ++g, ++own) {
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
    here.options != agreed.options ? copy_options(member, own, theirs)
                                   : copy_options(member, theirs, own);
    if (here.parameters != agreed.parameters) {
      theirs.params() = own.params();
    } else if (GroupContents(member, theirs).parameters != agreed.parameters) {
      own.params() = theirs.params();
    }
    agreed = GroupContents(member, own);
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

void sync_groups(const Optimizer& optimizer) {
  if (JoinedOptimizer* joined = as_joined(optimizer)) joined->sync();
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
