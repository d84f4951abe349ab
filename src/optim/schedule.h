#pragma once

#include <vector>

#include "ampengine/optim/schedule.h"
#include "kernels/decide.h"

namespace ampengine::detail {

/// Throws for a schedule whose fields are out of range.
kernels::ScheduleOptions checked_schedule(const Schedule& schedule, const char* call);
/// Checks the factors.
Schedule schedule_of(std::vector<double> factors, const char* call);

}  // namespace ampengine::detail
