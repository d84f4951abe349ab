#include "hooks/own_step_watch.h"

#include <ATen/ops/add_ops.h>
#include <ATen/ops/addcdiv_ops.h>
#include <ATen/ops/mul_ops.h>
#include <c10/util/Backtrace.h>

#include <atomic>
#include <mutex>
#include <vector>

#include "hooks/dispatch.h"

namespace ampengine::detail {
namespace {

struct OwnStepWatches {
  std::recursive_mutex mutex;
  std::vector<OwnStepWatch*> all;
};

OwnStepWatches& own_step_watches() {
  static auto* watches = new OwnStepWatches;  // never destroyed: optimizers may outlive main
  return *watches;
}

std::atomic<int> watched_weights = 0;

bool inside_stock_step() {
  const std::string stack = c10::get_backtrace();
  return std::ranges::any_of(
      std::array{"SGD", "Adam", "AdamW", "RMSprop", "Adagrad"}, [&](const char* name) {
        return stack.find(c10::str("torch::optim::", name, "::step(")) != std::string::npos;
      });
}

template <class Op, class Signature = typename Op::schema>
struct WatchedWrite;

template <class Op, class... Args>
struct WatchedWrite<Op, at::Tensor&(at::Tensor&, Args...)> {
  static at::Tensor& call(c10::DispatchKeySet keys, at::Tensor& self, Args... args) {
    if (watched_weights.load(std::memory_order_relaxed) > 0) OwnStepWatch::announce_write(self);
    return Op::redispatch(after_backend_select(keys), self, args...);
  }
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
AMPENGINE_BELOW_AUTOGRAD(library) {
  library.impl("add_.Tensor", TORCH_FN(WatchedWrite<at::_ops::add__Tensor>::call));
  library.impl("mul_.Scalar", TORCH_FN(WatchedWrite<at::_ops::mul__Scalar>::call));
  library.impl("addcdiv_", TORCH_FN(WatchedWrite<at::_ops::addcdiv_>::call));
}

}  // namespace

OwnStepWatch::OwnStepWatch(const void* optimizer, std::function<void(bool)> before_step)
    : optimizer_(optimizer), before_step_(std::move(before_step)) {
  const std::scoped_lock lock(own_step_watches().mutex);
  own_step_watches().all.push_back(this);
}

OwnStepWatch::~OwnStepWatch() {
  const std::scoped_lock lock(own_step_watches().mutex);
  if (storage_ != nullptr) --watched_weights;
  std::erase(own_step_watches().all, this);
}

void OwnStepWatch::watch(const at::Tensor& weight) {
  const std::scoped_lock lock(own_step_watches().mutex);
  if (storage_ != nullptr) --watched_weights;
  const bool watches = weight.defined() && weight.has_storage() && !written_by_user_;
  storage_ = watches ? weight.storage().unsafeGetStorageImpl() : nullptr;
  if (watches) ++watched_weights;
}

void OwnStepWatch::announce_step(const void* optimizer) {
  const std::scoped_lock lock(own_step_watches().mutex);
  for (const OwnStepWatch* watch : own_step_watches().all) {
    if (watch->optimizer_ == optimizer) watch->before_step_(true);
  }
}

void OwnStepWatch::announce_write(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return;
  const std::scoped_lock lock(own_step_watches().mutex);
  for (OwnStepWatch* watch : own_step_watches().all) {
    if (watch->storage_ != tensor.storage().unsafeGetStorageImpl()) continue;
    if (inside_stock_step()) watch->before_step_(false);
    watch->written_by_user_ = true;
    watch->watch({});
  }
}

}  // namespace ampengine::detail
