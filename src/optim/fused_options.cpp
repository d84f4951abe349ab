#include "optim/fused_options.h"

#include <cctype>

#include "base/require.h"

namespace ampengine::detail {
namespace {

using kernels::Range;
using kernels::RuleId;

/// Unset if the rule has no such option.
std::optional<Range> range_in(RuleId rule, std::string_view option) {
  std::optional<Range> found;
  kernels::Rules::visit(rule, [&]<class Rule>() {
    typename Rule::Options().fields([&](const char* name, auto /*value*/, const Range& range) {
      if (name == option) found = range;
    });
  });
  return found;
}

template <class Rule>
std::size_t arrays_for(const typename Rule::Options& options) {
  if constexpr (requires { Rule::state_in_use(options); }) return Rule::state_in_use(options);
  return std::size(Rule::kState);
}

RuleId first_rule_with(std::string_view option) {
  RuleId rule = 0;
  while (rule + 1 < kernels::Rules::kSize && !range_in(rule, option)) ++rule;
  return rule;
}

void check_range(const char* name, double value, const Range& range, const char* call) {
  if (value >= range.least && value <= range.most) return;
  const std::string field = config_name(name);
  const bool in_list = field == "betas" || field == "ns_coefficients";
  throw std::invalid_argument(c10::str(call, ": ", in_list ? "one of the " : "", field, " is ",
                                       value, "; it must be ", range.text));
}

[[noreturn]] void refuse(const std::string& option, RuleId owner, RuleId optimizer,
                         const char* call) {
  throw std::invalid_argument(c10::str(
      call, ": ", config_name(option), " is one of ", rule_info(owner).name, "'s options, not of ",
      rule_info(optimizer).name, "'s; choose the optimizer \"", factory_name(rule_info(owner).name),
      option == "max_grad_norm" ? "\", or clip with AMPOptions::max_norm"
                                : "\", or leave it unset"));
}

}  // namespace

const RuleInfo& rule_info(RuleId rule) {
  static const auto kInfos = []<class... Rule>(kernels::List<Rule...>) {
    return std::array{
        RuleInfo{Rule::kName, Rule::kState, Rule::kHasScratch, arrays_for<Rule>({})}...};
  }(kernels::Rules());
  return kInfos.at(rule);
}

std::string factory_name(std::string_view name) {
  std::string lower(name);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

NamedOptions named_options(OptimizerConfig config) {
  NamedOptions named;
  number_fields(config, [&](const char* name, const auto& field) {
    if (field) named[name] = static_cast<double>(*field);
  });
  if (config.betas) std::tie(named["beta1"], named["beta2"]) = *config.betas;
  if (const auto& ns = config.ns_coefficients)
    named.insert({{"ns_a", (*ns)[0]}, {"ns_b", (*ns)[1]}, {"ns_c", (*ns)[2]}});
  if (config.adjust_lr_fn)
    named["match_rms_adamw"] = config.adjust_lr_fn == AdjustLr::kMatchRmsAdamW;
  return named;
}

std::string config_name(const std::string& option) {
  if (option == "beta1" || option == "beta2") return "betas";
  if (option == "ns_a" || option == "ns_b" || option == "ns_c") return "ns_coefficients";
  return option == "match_rms_adamw" ? "adjust_lr_fn" : option;
}

void check_ranges(const NamedOptions& options, const char* call) {
  for (const auto& [name, value] : options) {
    if (const auto range = range_in(first_rule_with(name), name))
      check_range(name.c_str(), value, *range, call);
  }
}

FusedOptions::FusedOptions(std::string_view name) {
  while (std::string("Fused") + rule_info(optimizer_).name != name) ++optimizer_;
  choose_rule(in_muon() ? kAdam : optimizer_);
}

void FusedOptions::choose_rule(RuleId rule) {
  rule_ = rule;
  kernels::Rules::visit(rule, [&]<class Rule>() { new (values_.bytes) Rule::Options(); });
  if (in_muon() && !use_muon()) set("weight_decay", 0.01);  // AdamW's default
  for (const auto& [name, value] : given_) set(name, value);
}

FusedOptions FusedOptions::with(const OptimizerConfig& config, const char* call) const {
  const bool has_adam = optimizer_ == kAdam || in_muon();
  if (config.use_muon == true && !in_muon()) refuse("use_muon", kMuon, optimizer_, call);
  if (config.compact_state == true && !has_adam) refuse("compact_state", kAdam, optimizer_, call);

  FusedOptions result = *this;
  result.compact_state_ = config.compact_state.value_or(compact_state_);
  if (config.use_muon.value_or(use_muon()) != use_muon()) {
    result.choose_rule(use_muon() ? kAdam : kMuon);
    result.set("lr", get("lr", 0));
  }
  for (const auto& [name, value] : named_options(config)) {
    std::optional<Range> range = range_in(optimizer_, name);
    if (!range && has_adam) range = range_in(kAdam, name);
    if (!range) refuse(name, first_rule_with(name), optimizer_, call);
    check_range(name.c_str(), value, *range, call);
    result.given_[name] = value;
    result.set(name, value);
  }
  result.check(call);
  return result;
}

FusedOptions FusedOptions::for_group(const OptimizerConfig& config, const char* call) const {
  FusedOptions result = with(config, call);
  require(result.max_grad_norm() == max_grad_norm(), call, ": a group has max_grad_norm ",
          result.max_grad_norm(), " and the optimizer ", max_grad_norm(),
          "; all groups are clipped together, so set it on the optimizer");
  NamedOptions named = named_options(config);
  if (result.use_muon() && config.compact_state == true) named["compact_state"] = 1;
  for (const auto& [name, value] : named) {
    require(range_in(result.rule_, name).has_value(), call, ": a group sets ", config_name(name),
            result.use_muon() ? ", which is for AdamW's groups, and also use_muon; leave one unset"
                              : ", but not use_muon; set that too, or leave both unset");
  }
  return result;
}

void FusedOptions::check(const char* call) const {
  kernels::Rules::visit(rule_, [&]<class Rule>() {
    auto options = values_.as<typename Rule::Options>();
    options.fields([&](const char* name, auto value, const Range& range) {
      check_range(name, static_cast<double>(value), range, call);
    });
    if (const char* conflict = Rule::conflict_in(options)) require(false, call, ": ", conflict);
  });
}

double FusedOptions::get(std::string_view name, double otherwise) const {
  const_cast<FusedOptions&>(*this).fields([&](const char* own, auto value, const Range& /*range*/) {
    if (own == name) otherwise = static_cast<double>(value);
  });
  return otherwise;
}

void FusedOptions::set(std::string_view name, double value) {
  fields([&]<class T>(const char* own, T& field, const Range& /*range*/) {
    if (own == name) field = static_cast<T>(value);
  });
}

OptimizerConfig FusedOptions::config() const {
  OptimizerConfig config;
  number_fields(config, [&]<class T>(const char* name, std::optional<T>& field) {
    if (range_in(rule_, name)) field = static_cast<T>(get(name, 0));
  });
  if (range_in(rule_, "beta1")) config.betas = {get("beta1", 0), get("beta2", 0)};
  if (rule_ == kAdam) config.compact_state = compact_state_;
  if (in_muon()) config.use_muon = use_muon();
  if (use_muon()) {
    const auto& muon = values_.as<kernels::Muon::Options>();
    config.ns_coefficients = {muon.ns_a, muon.ns_b, muon.ns_c};
    config.adjust_lr_fn = muon.match_rms_adamw ? AdjustLr::kMatchRmsAdamW : AdjustLr::kOriginal;
  }
  return config;
}

RuleId FusedOptions::rule_for(const at::Tensor& parameter, const char* call) const {
  require(!use_muon() || parameter.dim() >= 2, call,
          ": a group with use_muon has a parameter of shape ", parameter.sizes(),
          "; Muon takes matrices only, and convolutions' weights as such, so put it in a group "
          "without use_muon");
  const bool compact = compact_state_ && rule_ == kAdam && parameter.scalar_type() != at::kDouble;
  return compact ? kCompactAdam : rule_;
}

std::size_t FusedOptions::state_in_use() const {
  std::size_t count = 0;
  kernels::Rules::visit(
      rule_, [&]<class Rule>() { count = arrays_for<Rule>(values_.as<typename Rule::Options>()); });
  return count;
}

kernels::SparseStep FusedOptions::sparse_step() const {
  kernels::SparseStep step{};
  kernels::Rules::visit(
      rule_, [&]<class Rule>() { step = Rule::sparse_step(values_.as<typename Rule::Options>()); });
  return step;
}

}  // namespace ampengine::detail
