#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <list>
#include <mutex>

namespace ampengine::distributed {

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
