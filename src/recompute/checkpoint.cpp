// The forward builds its usual graph, but each tensor that an operator saves is replaced by a
// numbered placeholder. The first placeholder that backward unpacks runs the function again, which
// fills them all. Backward so runs the same nodes in the same order as without a checkpoint.
#include "ampengine/recompute/checkpoint.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <mutex>

#include "base/require.h"
#include "hooks/operator_watch.h"
#include "hooks/random_draws.h"
#include "hooks/replay_reads.h"
#include "hooks/scripts.h"
#include "recompute/footprint.h"
#include "recompute/replay_state.h"
#include "runtime/layout.h"

namespace ampengine::detail {
namespace {

/// Nothing for a tensor that is not plain memory on the CPU. A GPU's would make the host wait.
std::optional<std::uint64_t> checksum_if_readable(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu() || tensor.layout() != at::kStrided ||
      tensor.is_nested() || tensor.is_quantized() || !tensor.has_storage() ||
      tensor.storage().data() == nullptr) {
    return std::nullopt;
  }
  const at::DisableRecordFunctionGuard unseen;
  return checksum_of(without_expansion(tensor.tensor_data(), tensor));
}

struct DroppedTensor {
  c10::TensorOptions options;
  at::DimVector sizes;  ///< Empty for a nested tensor, which has none.
  at::Tensor value = {};
  std::optional<std::uint64_t> checksum = {};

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

  std::shared_ptr<DroppedTensor> drop(const at::Tensor& tensor, const OperatorWatch& watch) {
    auto dropped = std::make_shared<DroppedTensor>(tensor);
    dropped_.push_back(dropped);
    OperatorWatch::note_read(tensor);  // the fused layers' kernels read it in no operator
    if (watch.is_repeatable(tensor)) dropped->checksum = checksum_if_readable(tensor);
    has_unchecked_ = has_unchecked_ || !dropped->checksum;
    return dropped;
  }

  [[nodiscard]] DrawLog& draws() { return draws_; }
  void see(const at::Tensor& tensor, bool is_written) {
    reads_.add(tensor);
    footprint_.add(tensor, is_written);
  }

  void finish_forward(const at::Tensor& result, const OperatorWatch& watch) {
    require(dropped_.empty() || !arguments_written(),
            "checkpoint: the function changed one of its arguments in place, so it cannot be run "
            "again; give it a clone, or use the operator that is not in place");
    module_.drop_unwritten();
    footprint_.drop_freed();
    draws_.finish(result);
    if (has_unchecked_ && !watch.has_unordered_sums())
      result_checksum_ = checksum_if_readable(result);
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
    explicit ReplayHooks(Frame& frame) : frame_(&frame) {}
    void call_pack_hook(const at::Tensor& tensor) override {
      tensor_ = tensor.tensor_data();
      frame_->fill(tensor_);
    }
    at::Tensor call_unpack_hook() override { return tensor_; }

   private:
    Frame* frame_;
    at::Tensor tensor_;
  };

  [[nodiscard]] bool arguments_written() const {
    return std::ranges::any_of(arguments_, [](const Argument& argument) {
      return argument.watch && argument.watch->written();
    });
  }

  void fill(const at::Tensor& tensor) {
    const std::size_t place = filled_++;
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
    compare(dropped->checksum, tensor);
  }

  void compare(std::optional<std::uint64_t> first, const at::Tensor& again) {
    // Another number of threads may add in another order.
    if (first && threads_ == at::get_num_threads() && first != checksum_if_readable(again))
      differs_ = true;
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
  void run_again() {
    const std::vector<at::Tensor> arguments = unpack_arguments();
    const SettledScripts same_operators;
    filled_ = 0;
    differs_ = false;
    thread_.replay([&] {
      module_.replay([&] {
        Footprint::Replay footprint(footprint_, arguments);
        run_watched(arguments, footprint);
        if (finished_) footprint.check();
      });
    });
    // A function that differentiates needs its first saved tensors before it has made the rest.
    require<std::logic_error>(finished_ ? filled_ == dropped_.size() : filled_ >= dropped_.size(),
                              "checkpoint: the function first saved ", dropped_.size(),
                              " tensors for backward, and ", filled_, " when run again",
                              kSameOperators);
  }

  void run_watched(const std::vector<at::Tensor>& arguments, Footprint::Replay& footprint) {
    const SavedTensorHooksScope scope([&] { return std::make_unique<ReplayHooks>(*this); });
    const OperatorWatch watch(
        [&](const at::Tensor& tensor, bool is_written) { footprint.add(tensor, is_written); });
    at::Tensor result;
    draws_.replay([&] { result = replay_(arguments); });
    compare(result_checksum_, result);
    differs_ = differs_ || draws_.misses_draws(result);
  }

  void recompute() {
    try {
      run_again();
      if (differs_ && draws_.rewind_for_other_threads()) run_again();
      require<std::logic_error>(
          !differs_,
          "checkpoint: the function gave other values when run again, so its gradients would be "
          "wrong; draw its random numbers from LibTorch, on the thread that calls it, fill what "
          "comes from empty(), and change "
          "nothing that it reads until backward. If it updates a module's buffers, pass that "
          "module");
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
  Footprint footprint_;
  ModuleState module_;
  std::vector<Argument> arguments_;
  std::vector<std::weak_ptr<DroppedTensor>> dropped_;
  bool has_unchecked_ = false;  ///< A saved tensor has no checksum, so the result stands in.
  std::optional<std::uint64_t> result_checksum_;
  int threads_ = at::get_num_threads();
  bool finished_ = false;
  std::size_t filled_ = 0;  ///< These two are of the latest replay.
  bool differs_ = false;
  std::mutex mutex_;  ///< Backward has a thread for each device.
};

class RecomputeHooks final : public SavedTensorHooks {
 public:
  RecomputeHooks(std::shared_ptr<Frame> frame, const OperatorWatch& operators)
      : frame_(std::move(frame)), operators_(&operators) {}

  void call_pack_hook(const at::Tensor& tensor) override {
    dropped_ = frame_->drop(tensor, *operators_);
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
  const OperatorWatch* operators_;  ///< It lives only during the forward.
  std::shared_ptr<DroppedTensor> dropped_;
  std::optional<VersionWatch> watch_;
};

}  // namespace

struct CheckpointScope::State {
  explicit State(const std::shared_ptr<Frame>& frame)
      : finish(
            [this, frame](const at::Tensor& result) { frame->finish_forward(result, operators); }),
        recording(frame->draws()),
        operators([frame](const at::Tensor& tensor, bool writes) { frame->see(tensor, writes); }),
        scope([this, frame] { return std::make_unique<RecomputeHooks>(frame, operators); }) {}

  std::function<void(const at::Tensor&)> finish;
  DrawLog::Recording recording;
  OperatorWatch operators;
  SavedTensorHooksScope scope;
  SettledScripts same_operators;
};

CheckpointScope::CheckpointScope(Replay replay, const std::vector<at::Tensor>& arguments,
                                 bool offload,
                                 const std::shared_ptr<const torch::nn::Module>& module)
    : state_(std::make_unique<State>(
          std::make_shared<Frame>(std::move(replay), arguments, offload, module))) {
  for (const at::Tensor& argument : arguments) OperatorWatch::note_read(argument);
  if (!module || !ReplayReads::are_wanted()) return;
  // A replay refuses a module whose parameters have changed, even those that it does not read.
  for (const at::Tensor& parameter : module->parameters()) OperatorWatch::note_read(parameter);
}

CheckpointScope::~CheckpointScope() = default;

void CheckpointScope::finish(const at::Tensor& result) { state_->finish(result); }

}  // namespace ampengine::detail
