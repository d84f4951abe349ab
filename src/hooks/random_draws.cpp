#include "hooks/random_draws.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <span>

#include "hooks/dispatch.h"
#include "runtime/random_state.h"

namespace ampengine::detail {
namespace {

/// What all threads share for one device's default generator.
struct DeviceDraws {
  /// Held while the generator is rewound. On a GPU, every draw holds it too.
  std::recursive_mutex mutex;
  std::atomic<std::int64_t> begun = 0;
  std::atomic<std::int64_t> ended = 0;
};

DeviceDraws& draws_on(c10::Device device) {
  static auto* devices = new std::array<DeviceDraws, 1 + 128>;  // threads may outlive main
  return devices->at(device.is_cpu() ? 0 : 1 + static_cast<unsigned char>(device.index()));
}

/// A thread's draws on the CPU leave the count with it. So a thread that a recorded function starts
/// and joins is not taken for an unrelated one, and the replay rewinds the generator for it.
struct CountedWhileAlive {
  CountedWhileAlive() = default;
  CountedWhileAlive(const CountedWhileAlive&) = delete;
  CountedWhileAlive& operator=(const CountedWhileAlive&) = delete;
  ~CountedWhileAlive() {
    draws_on(c10::kCPU).begun -= draws;
    draws_on(c10::kCPU).ended -= draws;
  }
  std::int64_t draws = 0;
};

struct Replaying {
  const DrawLog* log;
  std::size_t next = 0;
};

struct ThreadDraws {
  const DrawLog::Recording* recording = nullptr;  ///< The innermost. A replay hides those outside.
  Replaying* replaying = nullptr;
  bool inside_operator = false;
  const at::Generator* substitute = nullptr;  ///< The generator that this operator was given.
  OwnGenerator* own = nullptr;
};
thread_local ThreadDraws this_thread;
thread_local CountedWhileAlive counted;

bool same_state(const at::Tensor& a, const at::Tensor& b) {
  return a.nbytes() == b.nbytes() &&
         std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes()) == 0;
}

/// The bytes of about a thousand elements from all over. Undefined unless the tensor is dense.
at::Tensor sample_of(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested() ||
      tensor.is_quantized() || tensor.numel() == 0) {
    return {};
  }
  const at::Tensor elements = tensor.tensor_data().flatten();
  return elements.slice(0, 0, std::nullopt, (elements.numel() / 1024) | 1)
      .clone(at::MemoryFormat::Contiguous)
      .view(at::kByte);
}

/// cuDNN's recurrent layers draw a new dropout seed after each `set_state`. A replay sets the
/// state, so the forward must do so at the same places.
void set_own_state(c10::Device gpu) {
  const std::scoped_lock lock(draws_on(gpu).mutex);
  set_state_of(default_generator(gpu), RandomState::of(gpu));
}

/// One call of a random operator, while its thread records or replays.
struct LoggedCall {
  c10::function_ref<void()> run;
  c10::Device device;
  at::Generator generator;
  at::Tensor logged;  ///< The state to draw from. Undefined: the generator's own.
  bool advances;      ///< Whether the generator keeps the state after the draw.
  bool is_default;

  /// The operator gets a copy of the generator. The real one stays locked meanwhile, as it does in
  /// LibTorch's own kernels, so no other thread's draw falls between the copy and the write back.
  void on_cpu(c10::IValue& argument) {
    const std::scoped_lock lock(generator.mutex());
    const at::Tensor before = logged.defined() ? logged : generator.get_state();
    at::Generator copy = at::detail::createCPUGenerator();
    copy.set_state(before);
    argument = copy;
    this_thread.substitute = &copy;
    run();
    const at::Tensor after = advances ? copy.get_state() : at::Tensor();
    if (advances) generator.set_state(after);
    DrawLog::record({device, before}, is_default ? after : at::Tensor());
  }

  /// Dropout and attention take no generator there, so the real one is rewound for the launch.
  void on_gpu() const {
    const at::Tensor present = state_of(generator);
    const at::Tensor before = logged.defined() ? logged : present;
    set_state_of(generator, before);
    const auto go_back = c10::make_scope_exit([&] {
      if (!advances) set_state_of(generator, present);
    });
    run();
    DrawLog::record({device, before}, advances && is_default ? state_of(generator) : at::Tensor());
  }
};

/// The index of the operator's `Generator?` argument, or the number of its arguments.
std::size_t generator_index(const c10::FunctionSchema& schema) {
  const auto is_generator = [](const c10::Argument& argument) {
    const auto* optional = argument.type()->castRaw<c10::OptionalType>();
    return optional != nullptr &&
           optional->getElementType()->kind() == c10::TypeKind::GeneratorType;
  };
  return std::ranges::find_if(schema.arguments(), is_generator) - schema.arguments().begin();
}

void see_draw(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto run = [&] { op.redispatchBoxed(after_backend_select(keys), stack); };
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  const std::size_t index = generator_index(op.schema());
  c10::IValue* argument = index < arguments.size() ? &arguments[index] : nullptr;
  at::Generator given;
  if (argument != nullptr && argument->isGenerator()) given = argument->toGenerator();
  if (this_thread.inside_operator) {
    if (argument != nullptr && !given.defined() && this_thread.substitute != nullptr)
      *argument = *this_thread.substitute;
    return run();
  }
  const auto first = std::ranges::find_if(arguments, [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined();
  });
  if (first == arguments.end()) return run();
  const c10::Device device = first->toTensor().device();
  // On the CPU, an operator that takes no generator calls one that does.
  const bool draws = device.is_cuda() || (device.is_cpu() && argument != nullptr);
  if (!draws || (given.defined() && given.device().type() != device.type())) return run();

  this_thread.inside_operator = true;
  const auto leave = c10::make_scope_exit([] {
    this_thread.inside_operator = false;
    this_thread.substitute = nullptr;
  });
  const at::Generator shared = default_generator(device);
  if (device.is_cpu() && this_thread.own != nullptr && (!given.defined() || given == shared) &&
      this_thread.own->applies()) {
    given = this_thread.own->get();
    *argument = given;
    this_thread.substitute = &given;
  }
  const bool is_default = !given.defined() || given == shared;
  Replaying* replaying = this_thread.replaying;
  const bool advances = replaying == nullptr || (is_default && replaying->log->rewinds(device));

  DeviceDraws& all = draws_on(device);
  const std::int64_t count = is_default && advances ? 1 : 0;
  if (device.is_cpu()) counted.draws += count;
  all.begun += count;
  const auto end = c10::make_scope_exit([&] { all.ended += count; });
  const auto lock =
      device.is_cuda() ? std::unique_lock(all.mutex) : std::unique_lock<std::recursive_mutex>();
  if (replaying == nullptr && this_thread.recording == nullptr) return run();

  LoggedCall call{
      .run = run,
      .device = device,
      .generator = is_default ? shared : given,
      .logged = replaying ? replaying->log->state_at(replaying->next++, device) : at::Tensor(),
      .advances = advances,
      .is_default = is_default};
  if (device.is_cuda()) return call.on_gpu();
  if (argument != nullptr) call.on_cpu(*argument);
}

/// Operators that only call others need no kernel, and neither do factories such as `rand`, which
/// have one of LibTorch's at this key and call `uniform_` or its kin.
bool draws_itself(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  // These have the tag, but draw nothing. A backward uses the seed that its forward returned.
  const bool only_tagged = name.ends_with("_for_cpu") || name.find("_backward") != name.npos ||
                           name.ends_with("_fused_sdp_choice") ||
                           name.ends_with("_softmax_with_shape");
  return name.starts_with("aten::") && op.hasSchema() && !only_tagged &&
         op.hasTag(at::Tag::nondeterministic_seeded) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::BackendSelect);
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
AMPENGINE_BELOW_AUTOGRAD(library) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findOp(name);
    if (op && draws_itself(*op)) {
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<see_draw>());
    }
  }
}

}  // namespace

OwnGenerator::OwnGenerator(std::function<at::Generator()> make)
    : make_(std::move(make)),
      seed_(default_generator(c10::kCPU).current_seed()),
      outer_(std::exchange(this_thread.own, this)) {}

OwnGenerator::~OwnGenerator() { this_thread.own = outer_; }

bool OwnGenerator::applies() const { return default_generator(c10::kCPU).current_seed() == seed_; }

const at::Generator& OwnGenerator::get() {
  if (!generator_.defined()) generator_ = make_();
  return generator_;
}

DrawLog::Recording::Recording(DrawLog& log) : log_(&log), outer_(this_thread.recording) {
  for (const c10::Device device : devices_with_generators()) {
    if (device.is_cuda()) set_own_state(device);
    const std::int64_t draws = draws_on(device).ended;
    const at::Tensor state = RandomState::of(device);
    log.tracks_.push_back(
        {.device = device, .start = state, .expected = state, .expected_draws = draws});
  }
  this_thread.recording = this;
}

DrawLog::Recording::~Recording() { this_thread.recording = outer_; }

void DrawLog::record(const Draw& draw, const at::Tensor& after) {
  for (const Recording* each = this_thread.recording; each != nullptr; each = each->outer_) {
    each->log_->draws_.push_back(draw);
    for (Track& track : each->log_->tracks_) {
      if (track.device != draw.device || !after.defined()) continue;
      track.changed_otherwise = track.changed_otherwise || !same_state(track.expected, draw.state);
      track.expected = after;
      ++track.expected_draws;
    }
  }
}

// If other threads drew, they explain the change, and rewinding would make them draw twice.
void DrawLog::decide_on_rewinding() {
  for (Track& track : tracks_) {
    const bool changed =
        track.changed_otherwise || !same_state(track.expected, RandomState::of(track.device));
    track.others_drew = draws_on(track.device).begun != track.expected_draws;
    track.rewinds = changed && !track.others_drew;
  }
}

void DrawLog::finish(const at::Tensor& result) {
  decide_on_rewinding();
  finished_ = true;
  for (const Track& track : tracks_) {
    if (track.others_drew && result.defined() && result.is_cuda() &&
        result.device() == track.device)
      sample_ = sample_of(result);
  }
}

bool DrawLog::misses_draws(const at::Tensor& result) const {
  if (!sample_.defined()) return false;
  const at::Tensor sample = sample_of(result);
  return !sample.defined() || !sample.equal(sample_);
}

bool DrawLog::rewind_for_other_threads() {
  bool is_new = false;
  for (Track& track : tracks_) {
    if (track.others_drew && !std::exchange(track.rewinds, true)) is_new = true;
  }
  return is_new;
}

at::Tensor DrawLog::state_at(std::size_t index, c10::Device device) const {
  return index < draws_.size() && draws_[index].device == device ? draws_[index].state
                                                                 : at::Tensor();
}

bool DrawLog::rewinds(c10::Device device) const {
  return std::ranges::any_of(
      tracks_, [&](const Track& track) { return track.device == device && track.rewinds; });
}

void DrawLog::replay(const std::function<void()>& work) {
  if (!finished_) decide_on_rewinding();  // the function differentiates its own results
  std::vector<std::unique_lock<std::recursive_mutex>> locks;
  RandomState present;
  Replaying replaying{.log = this};
  const auto go_back = c10::make_scope_exit([&, outer = this_thread] {
    this_thread.recording = outer.recording;
    this_thread.replaying = outer.replaying;
    present.restore();
  });
  for (const Track& track : tracks_) {
    if (track.device.is_cuda()) set_own_state(track.device);
    if (!track.rewinds) continue;
    if (!track.others_drew) locks.emplace_back(draws_on(track.device).mutex);  // they need it
    present.states.emplace_back(track.device, RandomState::of(track.device));
    set_state_of(default_generator(track.device), track.start);
  }
  this_thread.recording = nullptr;
  this_thread.replaying = &replaying;
  work();
}

}  // namespace ampengine::detail
