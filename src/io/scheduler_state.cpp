#include "io/scheduler_state.h"

#include <utility>

#include "hooks/schedulers.h"

namespace ampengine::io {
namespace {

constexpr const char* kStepCount = "scheduler.step_count";
constexpr const char* kBest = "scheduler.best";
constexpr const char* kBadEpochs = "scheduler.num_bad_epochs";
constexpr const char* kCooldown = "scheduler.cooldown_counter";
constexpr const char* kLastEpoch = "scheduler.last_epoch";

template <class Count>
Count saved_count(const Contents& contents, const char* name) {
  const std::int64_t count = contents.integer(name);
  detail::require(std::in_range<Count>(count), quote(name), " is ", count);
  return static_cast<Count>(count);
}

}  // namespace

const char* scheduler_key(const detail::AnyScheduler& scheduler) {
  return scheduler.plateau() != nullptr ? kBest : kStepCount;
}

void add_scheduler(const detail::AnyScheduler& scheduler, Contents& contents) {
  if (scheduler.plateau() == nullptr) {
    contents.texts[kStepCount] = std::to_string(detail::step_count(*scheduler.stepped()));
    return;
  }
  const detail::PlateauState state = detail::plateau_state(*scheduler.plateau());
  contents.add(kBest, {.scalars = {{"", state.best}}});
  contents.texts[kBadEpochs] = std::to_string(state.num_bad_epochs);
  contents.texts[kCooldown] = std::to_string(state.cooldown_counter);
  contents.texts[kLastEpoch] = std::to_string(state.last_epoch);
}

detail::Commit prepare_scheduler(const detail::AnyScheduler& scheduler, const Contents& contents) {
  if (scheduler.plateau() == nullptr) {
    return [scheduler, count = saved_count<unsigned>(contents, kStepCount)] {
      detail::step_count(*scheduler.stepped()) = count;
    };
  }
  return [state = detail::plateau_state(*scheduler.plateau()),
          best = static_cast<float>(contents.under(kBest).scalars[""]),
          bad_epochs = saved_count<int>(contents, kBadEpochs),
          cooldown = saved_count<int>(contents, kCooldown),
          last_epoch = saved_count<int>(contents, kLastEpoch)] {
    state.best = best;
    state.num_bad_epochs = bad_epochs;
    state.cooldown_counter = cooldown;
    state.last_epoch = last_epoch;
  };
}

}  // namespace ampengine::io
