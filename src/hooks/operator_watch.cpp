#include "hooks/operator_watch.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "hooks/dispatch.h"

namespace ampengine::detail {
namespace {

thread_local OperatorWatch* innermost_watch = nullptr;

/// What an operator's schema says. Arguments are given by their place.
struct OperatorFacts {
  OperatorFacts() = default;
  explicit OperatorFacts(const c10::OperatorHandle& op)
      : is_ours(op.hasKernelForDispatchKey(kAutocastKey)),
        fills_indices(op.schema().name().find("embedding_bag") == std::string::npos) {
    const c10::FunctionSchema& schema = op.schema();
    arguments = schema.arguments().size();
    skips_elements = schema.name() == "aten::gather" || schema.name().ends_with("_reduce") ||
                     schema.name().ends_with("_reduce_");
    for (std::size_t i = 0; i < schema.arguments().size(); ++i) {
      const c10::Argument& argument = schema.arguments()[i];
      const std::string& name = argument.name();
      if (argument.alias_info() != nullptr && argument.alias_info()->isWrite())
        written.push_back(i);
      if (name == "running_mean" || name == "running_var") statistics.push_back(i);
      if (name == "training" || name == "use_input_stats") training = i;
      if (name == "accumulate") accumulate = i;
    }
  }

  bool is_ours = false;
  bool fills_indices = true;
  bool skips_elements = false;  ///< Of its first argument, which so may come from `empty`.
  std::size_t arguments = 0;
  std::vector<std::size_t> written;
  std::vector<std::size_t> statistics;  ///< Norms write them in training, and do not declare it.
  std::optional<std::size_t> training;
  std::optional<std::size_t> accumulate;  ///< `index_put` and `put` then add atomically.
};

/// Reading a schema takes longer than a small operator. The name's address stands for it.
const OperatorFacts& facts_of(const at::RecordFunction& call) {
  static std::mutex mutex;
  static auto& known = *new std::unordered_map<const char*, OperatorFacts>;  // it outlives main
  const std::scoped_lock lock(mutex);
  if (const auto found = known.find(call.name()); found != known.end()) return found->second;
  const std::optional<c10::OperatorName> name = call.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  return op ? known.emplace(call.name(), OperatorFacts(*op)).first->second : known[nullptr];
}

}  // namespace

OperatorWatch::OperatorWatch(See see) : see_(std::move(see)), outer_(innermost_watch) {
  if (outer_ == nullptr) {
    callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(begin, end)
                                               .needsInputs(true)
                                               .scopes({at::RecordScope::FUNCTION}));
  }
  innermost_watch = this;
}

OperatorWatch::~OperatorWatch() {
  innermost_watch = outer_;
  if (callback_ != at::INVALID_CALLBACK_HANDLE) at::removeCallback(callback_);
}

void OperatorWatch::note_read(const at::Tensor& tensor) { tell_all(tensor, /*is_written=*/false); }

void OperatorWatch::tell_all(const at::Tensor& tensor, bool is_written) {
  if (innermost_watch == nullptr || !tensor.defined() || !tensor.has_storage()) return;
  const at::DisableRecordFunctionGuard unseen;
  for (OperatorWatch* watch = innermost_watch; watch != nullptr; watch = watch->outer_)
    watch->see_(tensor, is_written);
}

std::unique_ptr<at::ObserverContext> OperatorWatch::begin(const at::RecordFunction& call) {
  if (innermost_watch == nullptr) return nullptr;  // a thread that has inherited the callback
  RunningOperator& running = innermost_watch->running_.emplace_back();
  const OperatorFacts& facts = facts_of(call);
  running.is_ours = facts.is_ours;
  running.fills_indices = facts.fills_indices;
  running.skips_elements = facts.skips_elements;
  // A script's call has the interpreter's whole stack.
  const auto all = call.inputs();
  const auto inputs = all.slice(all.size() - std::min(all.size(), facts.arguments));
  const auto is_set = [&](std::optional<std::size_t> flag) {
    return flag && *flag < inputs.size() && inputs[*flag].isBool() && inputs[*flag].toBool();
  };
  for (OperatorWatch* watch = innermost_watch; watch != nullptr; watch = watch->outer_)
    watch->has_unordered_sums_ = watch->has_unordered_sums_ || is_set(facts.accumulate);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const bool is_written = std::ranges::count(facts.written, i) > 0 ||
                            (is_set(facts.training) && std::ranges::count(facts.statistics, i) > 0);
    const auto see = [&](const c10::IValue& value) {
      if (!value.isTensor()) return;
      if (!is_written) running.read.push_back(value.unsafeToTensorImpl());
      tell_all(value.toTensor(), is_written);
    };
    see(inputs[i]);
    if (inputs[i].isList()) std::ranges::for_each(inputs[i].toListRef(), see);
  }
  return nullptr;
}

void OperatorWatch::end(const at::RecordFunction& /*call*/, at::ObserverContext* /*context*/) {
  if (innermost_watch != nullptr && !innermost_watch->running_.empty())
    innermost_watch->running_.pop_back();
}

bool OperatorWatch::is_repeatable(const at::Tensor& saved) const {
  if (has_unordered_sums_) return false;
  if (running_.empty()) return saved.requires_grad();  // a custom function may save a workspace
  if (running_.back().skips_elements && saved.is_floating_point()) return false;
  if (saved.requires_grad() || running_.back().is_ours) return true;
  if (saved.scalar_type() == at::kLong && running_.back().fills_indices) return true;
  return std::ranges::count(running_.back().read, saved.unsafeGetTensorImpl()) > 0;
}

}  // namespace ampengine::detail
