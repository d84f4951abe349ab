#include "hooks/schedulers.h"

namespace ampengine::detail {

using Plateau = torch::optim::ReduceLROnPlateauScheduler;

// The members are private, and C++ does not check access in an explicit instantiation's arguments.
template <auto Best, auto BadEpochs, auto Cooldown, auto LastEpoch>
struct PlateauAccess {  // NOLINT(misc-use-internal-linkage): its friend is declared below
  friend PlateauState private_state(Plateau& scheduler) {
    return {scheduler.*Best, scheduler.*BadEpochs, scheduler.*Cooldown, scheduler.*LastEpoch};
  }
};
template struct PlateauAccess<&Plateau::best, &Plateau::num_bad_epochs, &Plateau::cooldown_counter,
                              &Plateau::last_epoch>;
PlateauState private_state(Plateau& scheduler);  // NOLINT(misc-use-internal-linkage): see above

PlateauState plateau_state(Plateau& scheduler) { return private_state(scheduler); }

unsigned& step_count(torch::optim::LRScheduler& scheduler) {
  struct Access : torch::optim::LRScheduler {
    static auto member() { return &Access::step_count_; }
  };
  return scheduler.*Access::member();
}

}  // namespace ampengine::detail
