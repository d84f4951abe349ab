#pragma once

#include "ampengine/optim/schedule.h"
#include "kernels/decide.h"

namespace ampengine::detail {

/// Throws for a schedule whose fields are out of range.
kernels::ScheduleOptions checked_schedule(const Schedule& schedule, const char* call);

}  // namespace ampengine::detail
