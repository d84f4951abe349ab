// The options of one group of a fused optimizer, whichever its rule is.
#pragma once

#include <torch/optim/optimizer.h>

#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "ampengine/optim/config.h"
#include "ampengine/optim/fused.h"
#include "kernels/rules/all.h"

namespace ampengine::detail {

/// What host code needs to know of a rule besides its options.
struct RuleInfo {
  const char* name;
  std::span<const char* const> state;
  bool has_scratch;
  std::size_t least_state;  ///< How many of the arrays it uses with its default options.
};
const RuleInfo& rule_info(kernels::RuleId rule);

inline constexpr kernels::RuleId kAdam = kernels::kRuleId<kernels::Adam>;
inline constexpr kernels::RuleId kCompactAdam = kernels::kRuleId<kernels::CompactAdam>;
inline constexpr kernels::RuleId kMuon = kernels::kRuleId<kernels::Muon>;

/// The fields that `config` sets, under the names that rules and saved state give them.
using NamedOptions = std::map<std::string, double>;
NamedOptions named_options(OptimizerConfig config);
/// The name of that option's field in `OptimizerConfig`.
std::string config_name(const std::string& option);
/// Throws for a value that no fused optimizer would take.
void check_ranges(const NamedOptions& options, const char* call);

class FusedOptions {
 public:
  /// The defaults of the optimizer of this class name: "Fused" and a rule's `kName`.
  explicit FusedOptions(std::string_view name);

  /// A checked copy, changed where `config` is set.
  [[nodiscard]] FusedOptions with(const OptimizerConfig& config, const char* call) const;
  /// Like `with`, for one group among several, which cannot have its own `max_grad_norm`.
  [[nodiscard]] FusedOptions for_group(const OptimizerConfig& config, const char* call) const;
  void check(const char* call) const;
  /// The options that this group uses.
  [[nodiscard]] OptimizerConfig config() const;

  /// Calls `visit(name, value, range)` for each option of the group's rule. It may change them.
  void fields(const auto& visit) {
    kernels::Rules::visit(
        rule_, [&]<class Rule>() { values_.template as<typename Rule::Options>().fields(visit); });
  }
  /// `otherwise` if the rule has no such option.
  [[nodiscard]] double get(std::string_view name, double otherwise) const;
  /// Does nothing if the rule has no such option.
  void set(std::string_view name, double value);
  [[nodiscard]] double max_grad_norm() const { return get("max_grad_norm", HUGE_VAL); }

  [[nodiscard]] bool is_sgd() const { return rule_ == kernels::kRuleId<kernels::Sgd>; }
  /// Muon's groups differ: those without `use_muon` have Adam's rule.
  [[nodiscard]] bool in_muon() const { return optimizer_ == kMuon; }
  [[nodiscard]] bool use_muon() const { return rule_ == kMuon; }
  /// The group's rule, or its compact form. Throws for a parameter that the group cannot take.
  [[nodiscard]] kernels::RuleId rule_for(const at::Tensor& parameter, const char* call) const;
  /// How many of the rule's arrays these options need.
  [[nodiscard]] std::size_t state_in_use() const;
  [[nodiscard]] kernels::SparseStep sparse_step() const;
  [[nodiscard]] bool is_sparse_adam() const {
    return rule_ == kernels::kRuleId<kernels::SparseAdam>;
  }
  [[nodiscard]] const kernels::GroupOptions& values() const { return values_; }

 private:
  /// Takes the rule's defaults, and over them what has been given.
  void choose_rule(kernels::RuleId rule);

  kernels::RuleId optimizer_ = 0;
  kernels::RuleId rule_ = 0;
  kernels::GroupOptions values_;
  bool compact_state_ = false;
  NamedOptions given_;  ///< So that a group of another rule can inherit them.
};

inline bool is_fused(const torch::optim::Optimizer& optimizer) {
  return dynamic_cast<const FusedOptimizer*>(&optimizer) != nullptr;
}

/// In lower case, as `get_optimizer` compares names.
std::string factory_name(std::string_view name);

}  // namespace ampengine::detail
