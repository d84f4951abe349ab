#include "hooks/engine.h"

#include <torch/csrc/autograd/engine.h>

#include <atomic>
#include <mutex>
#include <tuple>

#include "hooks/saved_tensors.h"

namespace ampengine::detail {
namespace {

using torch::autograd::Engine;

std::atomic<PassRunner> pass_runner = nullptr;

/// It is a template because the parameters of `execute` differ between versions of LibTorch.
template <class Execute = decltype(&Engine::execute)>
class HookingEngine;

template <class Result, class... Args>
class HookingEngine<Result (Engine::*)(Args...)> final : public Engine {
 public:
  explicit HookingEngine(Engine& replaced) : replaced_(&replaced) {}

  Result execute(Args... args) override {
    const PassRunner runner = pass_runner;
    if (runner == nullptr) return replaced_->execute(std::forward<Args>(args)...);
    constexpr std::size_t kRoots = 0, kAccumulateGrad = 4, kChosenInputs = 5;
    BackwardGraph graph(std::get<kRoots>(std::tie(args...)),
                        std::get<kAccumulateGrad>(std::tie(args...)),
                        std::get<kChosenInputs>(std::tie(args...)));
    Result result;
    runner(graph, [&] { result = replaced_->execute(std::forward<Args>(args)...); });
    return result;
  }

  std::unique_ptr<torch::autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return replaced_->make_anomaly_metadata();
  }

  /// Autograd asks the default engine for each saved tensor's hooks.
  std::unique_ptr<SavedTensorHooks> get_default_saved_variable_hooks() override {
    if (auto hooks = SavedTensorHooksScope::next()) return hooks;
    return replaced_->get_default_saved_variable_hooks();
  }

 private:
  Engine* replaced_;
};

/// Autograd hands a thread's debug information on to the threads that work for it. LibTorch uses
/// this kind of it in its own tests alone.
struct PassInfo final : c10::DebugInfoBase {
  explicit PassInfo(std::shared_ptr<const LossMark> its_mark) : mark(std::move(its_mark)) {}
  std::shared_ptr<const LossMark> mark;
};

}  // namespace

PassScope::PassScope(std::shared_ptr<const LossMark> mark)
    : guard_(c10::DebugInfoKind::TEST_INFO_2, std::make_shared<PassInfo>(std::move(mark))) {}

std::shared_ptr<const LossMark> PassScope::current() {
  const auto* info = dynamic_cast<const PassInfo*>(
      c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::TEST_INFO_2));
  return info != nullptr ? info->mark : nullptr;
}

void install_engine(PassRunner runner) {
  static std::mutex mutex;
  static std::atomic<Engine*> ours = nullptr;
  if (runner != nullptr) pass_runner = runner;
  const std::scoped_lock lock(mutex);
  Engine& present = Engine::get_default_engine();
  if (&present == ours) return;
  ours = new HookingEngine<>(present);  // never destroyed: threads may outlive main
  torch::autograd::set_default_engine_stub([]() -> Engine& { return *ours; });
}

}  // namespace ampengine::detail
