#include "optim/schedule.h"

#include "base/require.h"

namespace ampengine {

kernels::ScheduleOptions detail::checked_schedule(const Schedule& schedule, const char* call) {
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

Schedule linear_schedule(std::int64_t warmup_steps, std::int64_t total_steps) {
  const Schedule schedule{.warmup_steps = warmup_steps, .total_steps = total_steps};
  detail::checked_schedule(schedule, "linear_schedule");
  return schedule;
}

Schedule cosine_schedule(std::int64_t warmup_steps, std::int64_t total_steps, double floor) {
  const Schedule schedule{.decay = Decay::kCosine,
                          .warmup_steps = warmup_steps,
                          .total_steps = total_steps,
                          .floor = floor};
  detail::checked_schedule(schedule, "cosine_schedule");
  return schedule;
}

}  // namespace ampengine
