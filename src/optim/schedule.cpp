#include "optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/require.h"

namespace ampengine {

kernels::ScheduleOptions detail::checked_schedule(const Schedule& schedule, const char* call) {
  if (schedule.decay == Decay::kCustom) {
    require(schedule.factors && !schedule.factors->empty(), call,
            ": the schedule is kCustom, but has no factors; make it with custom_schedule");
    return {.total_steps = std::ssize(*schedule.factors), .factors = schedule.factors->data()};
  }
  require(schedule.warmup_steps >= 0 && schedule.total_steps >= 0, call, ": warmup_steps is ",
          schedule.warmup_steps, " and total_steps ", schedule.total_steps,
          "; both must be at least 0");
  require(schedule.floor >= 0 && schedule.floor <= 1, call, ": floor is ", schedule.floor,
          "; it is a share of the learning rate, from 0 to 1");
  return {.warmup_steps = schedule.warmup_steps,
          .total_steps = schedule.total_steps,
          .floor = schedule.floor,
          .cosine = schedule.decay == Decay::kCosine};
}

double Schedule::factor(std::int64_t steps_taken) const {
  detail::require(steps_taken >= 0, "Schedule::factor: steps_taken is ", steps_taken,
                  "; it must be at least 0");
  return kernels::schedule_factor(detail::checked_schedule(*this, "Schedule::factor"), steps_taken);
}

Schedule detail::schedule_of(std::vector<double> factors, const char* call) {
  require(!factors.empty(), call, ": the schedule has no factors");
  for (std::size_t i = 0; i < factors.size(); ++i) {
    require(factors[i] >= 0 && std::isfinite(factors[i]), call, ": the factor of step ", i, " is ",
            factors[i], "; it must be finite and at least 0");
  }
  return {.decay = Decay::kCustom,
          .total_steps = std::ssize(factors),
          .factors = std::make_shared<const std::vector<double>>(std::move(factors))};
}

Schedule custom_schedule(std::int64_t total_steps,
                         const std::function<double(std::int64_t)>& factor) {
  constexpr std::int64_t kMostSteps = 100'000'000;
  detail::require(total_steps >= 1 && total_steps <= kMostSteps, "custom_schedule: total_steps is ",
                  total_steps, "; it must be from 1 to ", kMostSteps);
  detail::require(factor != nullptr, "custom_schedule: factor is an empty function");
  std::vector<double> factors(static_cast<std::size_t>(total_steps));
  std::ranges::generate(factors, [&, step = std::int64_t{0}]() mutable { return factor(step++); });
  return detail::schedule_of(std::move(factors), "custom_schedule");
}

Schedule linear_schedule(std::int64_t warmup_steps, std::int64_t total_steps) {
  Schedule schedule{.warmup_steps = warmup_steps, .total_steps = total_steps};
  detail::checked_schedule(schedule, "linear_schedule");
  return schedule;
}

Schedule cosine_schedule(std::int64_t warmup_steps, std::int64_t total_steps, double floor) {
  Schedule schedule{.decay = Decay::kCosine,
                    .warmup_steps = warmup_steps,
                    .total_steps = total_steps,
                    .floor = floor};
  detail::checked_schedule(schedule, "cosine_schedule");
  return schedule;
}

}  // namespace ampengine
