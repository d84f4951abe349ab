// The forward builds its usual graph, but each tensor that an operator saves is replaced by a
// numbered placeholder. The first placeholder that backward unpacks runs the function again, which
// fills them all. Backward so runs the same nodes in the same order as without a checkpoint.
#include "ampengine/recompute/checkpoint.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "base/log.h"
#include "base/require.h"
#include "hooks/random_draws.h"
#include "hooks/replay_reads.h"
#include "hooks/scripts.h"
#include "recompute/replay_state.h"

namespace ampengine::detail {
namespace {

struct DroppedTensor {
  c10::TensorOptions options;
  at::DimVector sizes;  ///< Empty for a nested tensor, which has none.
  at::Tensor value = {};

  explicit DroppedTensor(const at::Tensor& tensor)
      : options(tensor.options()), sizes(tensor.is_nested() ? at::IntArrayRef() : tensor.sizes()) {}
  [[nodiscard]] std::string describe() const {
    return c10::str(options.dtype(), " ", at::IntArrayRef(sizes), " on ", options.device());
  }
};

constexpr const char* kSameOperators =
    "; it must run the same operators each time, and what it refers to must not change";

/// One call of `checkpoint`. It is owned by the saved-tensor hooks of its placeholders.
class Frame {
 public:
  Frame(CheckpointScope::Replay replay, const std::vector<at::Tensor>& arguments, bool offload,
        const std::shared_ptr<const torch::nn::Module>& module)
      : replay_(std::move(replay)), module_(module) {
    for (auto tensor = arguments.begin(); tensor != arguments.end(); ++tensor) {
      const auto first = std::find_if(arguments.begin(), tensor, [&](const at::Tensor& other) {
        return other.is_same(*tensor);
      });
      Argument& argument = arguments_.emplace_back();
      if (first != tensor) {
        argument.same_as = static_cast<std::size_t>(first - arguments.begin());
      } else if (tensor->defined()) {
        // Inside another checkpoint, that one recomputes the argument.
        argument.hooks = SavedTensorHooksScope::next();
        if (!argument.hooks) argument.hooks = make_plain_hooks(offload);
        argument.hooks->call_pack_hook(*tensor);
        argument.watch.emplace(*tensor);
        argument.requires_grad = tensor->requires_grad();
      }
    }
  }

  std::shared_ptr<DroppedTensor> drop(const at::Tensor& tensor) {
    auto dropped = std::make_shared<DroppedTensor>(tensor);
    dropped_.push_back(dropped);
    ReplayReads::Recording::add(tensor);  // the fused layers' kernels read it in no operator
    return dropped;
  }

  [[nodiscard]] DrawLog& draws() { return draws_; }
  [[nodiscard]] ReplayReads& reads() { return reads_; }

  void finish_forward(const at::Tensor& result) {
    require(dropped_.empty() || !arguments_written(),
            "checkpoint: the function changed one of its arguments in place, so it cannot be run "
            "again; give it a clone, or use the operator that is not in place");
    module_.drop_unwritten();
    draws_.finish(result);
    finished_ = true;
  }

  /// A value is handed out once, so that backward frees it as it goes.
  at::Tensor take(DroppedTensor& dropped) {
    const std::scoped_lock lock(mutex_);
    if (!dropped.value.defined()) recompute();
    return std::exchange(dropped.value, {});
  }

 private:
  struct Argument {
    std::unique_ptr<SavedTensorHooks> hooks;
    std::optional<VersionWatch> watch;
    std::optional<std::size_t> same_as;
    bool requires_grad = false;
  };

  /// Keeps a tensor that the recomputation saves, for the recomputation's own graph, and fills the
  /// original forward's placeholder with it.
  class ReplayHooks final : public SavedTensorHooks {
   public:
    ReplayHooks(Frame& frame, std::size_t& filled) : frame_(&frame), filled_(&filled) {}
    void call_pack_hook(const at::Tensor& tensor) override {
      tensor_ = tensor.tensor_data();
      frame_->fill((*filled_)++, tensor_);
    }
    at::Tensor call_unpack_hook() override { return tensor_; }

   private:
    Frame* frame_;
    std::size_t* filled_;
    at::Tensor tensor_;
  };

  [[nodiscard]] bool arguments_written() const {
    return std::ranges::any_of(arguments_, [](const Argument& argument) {
      return argument.watch && argument.watch->written();
    });
  }

  void fill(std::size_t place, const at::Tensor& tensor) {
    const auto dropped = place < dropped_.size() ? dropped_[place].lock() : nullptr;
    if (!dropped) return;
    const DroppedTensor found(tensor);
    if (found.sizes != dropped->sizes || found.options.dtype() != dropped->options.dtype() ||
        found.options.device() != dropped->options.device()) {
      throw std::logic_error(c10::str("checkpoint: the function first saved ", dropped->describe(),
                                      ", and in its place, when run again, ", found.describe(),
                                      kSameOperators));
    }
    dropped->value = tensor;
  }

  std::vector<at::Tensor> unpack_arguments() {
    require<std::logic_error>(!arguments_written(),
                              "checkpoint: an argument was changed in place after the forward; run "
                              "backward first, or pass a clone");
    std::vector<at::Tensor> tensors;
    for (const Argument& argument : arguments_) {
      at::Tensor tensor = argument.same_as ? tensors[*argument.same_as] : at::Tensor();
      if (argument.hooks) {
        tensor = argument.hooks->call_unpack_hook().tensor_data();
        if (argument.requires_grad) tensor.requires_grad_();
      }
      tensors.push_back(std::move(tensor));
    }
    return tensors;
  }

  // The replay does not stop at the last placeholder. An operator may save a tensor before it has
  // written it, as rrelu does, and only the full count shows that the same operators ran.
  at::Tensor run_again() {
    const std::vector<at::Tensor> arguments = unpack_arguments();
    const SettledScripts same_operators;
    std::size_t filled = 0;
    at::Tensor result;
    thread_.replay([&] {
      module_.replay([&] {
        const SavedTensorHooksScope scope(
            [&] { return std::make_unique<ReplayHooks>(*this, filled); });
        draws_.replay([&] { result = replay_(arguments); });
      });
    });
    // A function that differentiates needs its first saved tensors before it has made the rest.
    require<std::logic_error>(finished_ ? filled == dropped_.size() : filled >= dropped_.size(),
                              "checkpoint: the function first saved ", dropped_.size(),
                              " tensors for backward, and ", filled, " when run again",
                              kSameOperators);
    return result;
  }

  void recompute() {
    try {
      if (!draws_.misses_draws(run_again())) return;
      draws_.rewind_for_other_threads();
      static std::atomic<bool> warned = false;
      if (draws_.misses_draws(run_again()) && !warned.exchange(true)) {
        log(LogLevel::kWarning,
            "checkpoint: the function gave another result when run again, so its gradients may be "
            "wrong; draw its random numbers on the thread that calls it, from LibTorch");
      }
    } catch (...) {
      for (const auto& weak : dropped_) {
        if (const auto dropped = weak.lock()) dropped->value.reset();
      }
      throw;
    }
  }

  CheckpointScope::Replay replay_;
  ThreadState thread_;
  DrawLog draws_;
  ReplayReads reads_;
  ModuleState module_;
  std::vector<Argument> arguments_;
  std::vector<std::weak_ptr<DroppedTensor>> dropped_;
  bool finished_ = false;
  std::mutex mutex_;  ///< Backward has a thread for each device.
};

class RecomputeHooks final : public SavedTensorHooks {
 public:
  explicit RecomputeHooks(std::shared_ptr<Frame> frame) : frame_(std::move(frame)) {}

  void call_pack_hook(const at::Tensor& tensor) override {
    dropped_ = frame_->drop(tensor);
    watch_.emplace(tensor);
  }

  at::Tensor call_unpack_hook() override {
    if (watch_ && watch_->written()) {
      throw std::logic_error("checkpoint: a tensor that backward needs, " + dropped_->describe() +
                             ", was changed in place after it was used; change a clone of it" +
                             kMaxNormAdvice);
    }
    return frame_->take(*dropped_);
  }

 private:
  std::shared_ptr<Frame> frame_;
  std::shared_ptr<DroppedTensor> dropped_;
  std::optional<VersionWatch> watch_;
};

}  // namespace

struct CheckpointScope::State {
  explicit State(const std::shared_ptr<Frame>& frame)
      : finish([frame](const at::Tensor& result) { frame->finish_forward(result); }),
        scope([frame] { return std::make_unique<RecomputeHooks>(frame); }),
        recording(frame->draws()),
        reading(frame->reads()) {}

  std::function<void(const at::Tensor&)> finish;
  SavedTensorHooksScope scope;
  DrawLog::Recording recording;
  ReplayReads::Recording reading;
  SettledScripts same_operators;
};

CheckpointScope::CheckpointScope(Replay replay, const std::vector<at::Tensor>& arguments,
                                 bool offload,
                                 const std::shared_ptr<const torch::nn::Module>& module)
    : state_(std::make_unique<State>(
          std::make_shared<Frame>(std::move(replay), arguments, offload, module))) {
  for (const at::Tensor& argument : arguments) ReplayReads::Recording::add(argument);
  if (!module || !ReplayReads::are_wanted()) return;
  // A replay refuses a module whose parameters have changed, even those that it does not read.
  for (const at::Tensor& parameter : module->parameters()) ReplayReads::Recording::add(parameter);
}

CheckpointScope::~CheckpointScope() = default;

void CheckpointScope::finish(const at::Tensor& result) { state_->finish(result); }

}  // namespace ampengine::detail
