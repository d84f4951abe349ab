// The scaler's options and saved state, and their checks.
#include <cmath>

#include "amp/scaler.h"

namespace ampengine::detail {
namespace {

void check(const ScalerConfig& config, double scale, const char* call) {
  const kernels::LossScaleOptions& rule = config.rule;
  const auto check_scale = [&](const char* name, double value) {
    require(value >= 0x1p-126 && value <= 0x1p127, call, ": ", name, " is ", value,
            "; it must be from 2^-126 to 2^127");
  };
  check_scale("init_scale", scale);
  check_scale("min_scale", rule.min_scale);
  check_scale("max_scale", rule.max_scale);
  // The scale is an fp32 number, so it is held to the fp32 values of its bounds.
  const bool in_bounds = static_cast<float>(rule.min_scale) <= static_cast<float>(scale) &&
                         static_cast<float>(scale) <= static_cast<float>(rule.max_scale);
  require(in_bounds || !rule.dynamic, call, ": the scale is ", scale,
          "; it must be from min_scale (", rule.min_scale, ") to max_scale (", rule.max_scale, ")");
  require(rule.growth_factor > 1 && std::isfinite(rule.growth_factor), call, ": growth_factor is ",
          rule.growth_factor, "; it must be finite and above 1");
  require(rule.backoff_factor > 0 && rule.backoff_factor < 1, call, ": backoff_factor is ",
          rule.backoff_factor, "; it must be above 0 and below 1");
  const auto check_count = [&](const char* name, std::int64_t value) {
    require(value >= 1, call, ": ", name, " is ", value, "; it must be at least 1");
  };
  check_count("growth_interval", rule.growth_interval);
  check_count("hysteresis", rule.hysteresis);
  check_count("max_skipped_steps", config.max_skipped_steps);
}

void fields(const auto& visit, ScalerSnapshot& snapshot) {
  kernels::LossScaleOptions& rule = snapshot.config.rule;
  visit("growth_factor", rule.growth_factor);
  visit("backoff_factor", rule.backoff_factor);
  visit("growth_interval", rule.growth_interval);
  visit("hysteresis", rule.hysteresis);
  visit("min_scale", rule.min_scale);
  visit("max_scale", rule.max_scale);
  visit("dynamic", rule.dynamic);
  visit("enabled", snapshot.config.enabled);
  visit("max_skipped_steps", snapshot.config.max_skipped_steps);
  visit("clean_steps", snapshot.state.clean_steps);
  visit("overflows_since_growth", snapshot.state.overflows_since_growth);
  visit("stuck_steps", snapshot.state.stuck_steps);
  visit("skipped_steps", snapshot.state.skipped_steps);
}

}  // namespace

ScalerSnapshot initial_scaler(const GradScalerOptions& options) {
  ScalerConfig config{.rule = {.growth_factor = options.growth_factor,
                               .backoff_factor = options.backoff_factor,
                               .min_scale = options.min_scale,
                               .max_scale = options.max_scale,
                               .growth_interval = options.growth_interval.value_or(2000),
                               .hysteresis = options.hysteresis.value_or(1),
                               .dynamic = options.dynamic},
                      .max_skipped_steps = options.max_skipped_steps,
                      .enabled = options.enabled.value_or(true)};
  check(config, options.init_scale, "GradScaler");
  config.rule.dynamic = config.rule.dynamic && config.enabled;
  return {.config = config,
          .state = {.scale = config.enabled ? static_cast<float>(options.init_scale) : 1}};
}

void write_scaler(const ScalerSnapshot& snapshot, const std::string& prefix, StateDict& to) {
  const auto write = [&](const char* name, auto value) {
    to.scalars[prefix + name] = static_cast<double>(value);
  };
  ScalerSnapshot copy = snapshot;
  write("scale", copy.state.scale);
  fields(write, copy);
}

ScalerSnapshot read_scaler(const ScalerSnapshot& present, const std::string& prefix,
                           StateReader& from) {
  ScalerSnapshot saved;
  double scale = 0;
  from.read(prefix + "scale", scale);
  fields([&](const char* name, auto& value) { from.read(prefix + name, value); }, saved);
  check(saved.config, scale, from.call());
  saved.state.scale = static_cast<float>(scale);
  if (saved.config.enabled && present.config.enabled) return saved;

  // A run may go on in another precision, where the old scale means nothing.
  ScalerSnapshot result = present;
  result.state.skipped_steps = saved.state.skipped_steps;
  result.state.stuck_steps =
      saved.config.enabled == present.config.enabled ? saved.state.stuck_steps : 0;
  return result;
}

}  // namespace ampengine::detail
