// c10d's back ends, each of which a build may lack.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>
#include <string>

namespace ampengine::distributed {

struct BackEndSettings {
  c10::intrusive_ptr<c10d::Store> store;
  int rank;
  int size;
  std::chrono::milliseconds timeout;
  std::string own_address;  ///< Empty to let Gloo choose.
};

/// These throw `std::runtime_error` if the build lacks the back end.
void require_gloo();
void require_nccl();
c10::intrusive_ptr<c10d::Backend> make_gloo(const BackEndSettings& settings);
c10::intrusive_ptr<c10d::Backend> make_nccl(const BackEndSettings& settings);

/// False under `TORCH_NCCL_BLOCKING_WAIT`, where the host itself waits for each collective.
bool nccl_has_watchdog();
/// Returns once its watchdog has no collective left to look at. Call it only when the program ends.
void drain_nccl(c10d::Backend& back_end);

}  // namespace ampengine::distributed
