// Making ranks' tensors the same, and finding where they are not.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <functional>
#include <list>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "distributed/group.h"

namespace ampengine::distributed {

using Named = std::vector<std::pair<std::string, at::Tensor>>;

/// A tied one is listed once.
Named parameters_of(const torch::nn::Module& model);
Named buffers_of(const torch::nn::Module& model);

/// A line for each tensor, of all that ranks must agree on to exchange it.
std::string describe(const Named& tensors, ParallelMode mode);

/// Throws on every rank, quoting the first line that differs, unless all have the same `lines`.
void require_same(Group& group, const std::string& lines, const char* call);

/// Each tensor gets the values of the first rank that should hold the same. Autograd is not told.
/// `changed`, if given, is set where this rank had other values; finding that out waits for the
/// GPU.
void broadcast_tensors(const Named& tensors, ParallelMode mode, const char* call,
                       bool* changed = nullptr);

/// While it lives, its function is called with each parameter of a model that `sync_model_param`
/// found to differ between ranks. What an optimizer keeps beside those weights differs too.
class SyncListener {
 public:
  using Function = std::function<void(const at::Tensor&)>;

  explicit SyncListener(Function function) {
    const std::scoped_lock lock(all().mutex);
    place_ = all().functions.insert(all().functions.end(), std::move(function));
  }
  ~SyncListener() {
    const std::scoped_lock lock(all().mutex);
    all().functions.erase(place_);
  }
  SyncListener(const SyncListener&) = delete;
  SyncListener& operator=(const SyncListener&) = delete;

  static void tell(const at::Tensor& tensor) {
    const std::scoped_lock lock(all().mutex);
    for (const Function& function : all().functions) function(tensor);
  }

 private:
  struct All {
    std::mutex mutex;
    std::list<Function> functions;
  };
  static All& all() {
    static auto* instance = new All;  // never destroyed: an optimizer may outlive it
    return *instance;
  }

  std::list<Function>::iterator place_;
};

}  // namespace ampengine::distributed
