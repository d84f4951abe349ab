#include "hooks/widening_scope.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <deque>
#include <memory_resource>
#include <mutex>
#include <utility>

namespace ampengine::detail {
namespace {

/// Autograd gives each node a sequence number, counted per thread. So the nodes made in a scope,
/// built-in or the user's own, are a range of numbers, and the graph itself needs no change.
class RecordedRanges {
 public:
  static RecordedRanges& instance() {
    static auto* ranges = new RecordedRanges;  // never destroyed: threads may outlive main
    return *ranges;
  }

  /// This thread's nodes count from the number `first` on.
  void open(std::uint64_t first) {
    const std::scoped_lock lock(mutex_);
    const Key key{at::RecordFunction::currentThreadId(), first};
    const auto last = find(key);
    if (last != ends_.end() && last->second >= first) {
      last->second = kOpen;
      return;
    }
    ends_[key] = kOpen;
    ages_.push_back(key);
    if (ages_.size() > kMostRanges) join_oldest();
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    const std::uint64_t end = at::sequence_number::peek();
    const auto last = find({at::RecordFunction::currentThreadId(), end});
    if (last != ends_.end() && last->second == kOpen) last->second = end;
  }

  bool contains(const torch::autograd::Node& node) {
    const std::scoped_lock lock(mutex_);
    const auto range = find({node.thread_id(), node.sequence_nr()});
    return range != ends_.end() && node.sequence_nr() < range->second;
  }

 private:
  using Key = std::pair<std::uint64_t, std::uint64_t>;  ///< Thread and first number.
  using Ends = std::pmr::map<Key, std::uint64_t>;
  static constexpr std::uint64_t kOpen = UINT64_MAX;
  /// Past this, a thread's oldest ranges are joined. The nodes between them then count as recorded
  /// too, which changes their kernels but never leaves a sum in 16 bits.
  static constexpr std::size_t kMostRanges = 16384;

  /// The thread's last range that starts at or before the number.
  Ends::iterator find(const Key& key) {
    auto found = ends_.upper_bound(key);
    if (found == ends_.begin()) return ends_.end();
    return (--found)->first.first == key.first ? found : ends_.end();
  }

  void join_oldest() {
    const Key oldest = ages_.front();
    ages_.pop_front();
    const auto range = ends_.find(oldest);
    if (range->second == kOpen) {
      ages_.push_back(oldest);
    } else if (range != ends_.begin() && std::prev(range)->first.first == oldest.first) {
      std::prev(range)->second = std::max(std::prev(range)->second, range->second);
      ends_.erase(range);
    }
  }

  std::mutex mutex_;
  /// A small, lasting allocation in each step would cut up the blocks that its tensors have freed,
  /// and the process would grow by one of those blocks each time.
  std::pmr::unsynchronized_pool_resource pool_;
  Ends ends_{&pool_};
  std::pmr::deque<Key> ages_{&pool_};
};

thread_local WideningScope current_scope;

void switch_to(const WideningScope& scope) {
  if (scope.on && !current_scope.on) RecordedRanges::instance().open(at::sequence_number::peek());
  if (!scope.on && current_scope.on) RecordedRanges::instance().close();
  current_scope = scope;
}

}  // namespace

WideningScope enter_widening(bool on) {
  const WideningScope outer = current_scope;
  switch_to({.on = on, .node = torch::autograd::get_current_node().get()});
  return outer;
}

void leave_widening(const WideningScope& outer) noexcept { switch_to(outer); }

bool was_made_in_scope(const torch::autograd::Node& node) {
  return RecordedRanges::instance().contains(node);
}

bool in_backward_formula() {
  const auto node = torch::autograd::get_current_node();
  return node && node.get() != current_scope.node;
}

bool in_widening_scope(bool differentiable) {
  // A scope applies to the code that opened it, not to a backward pass started inside it.
  const auto node = torch::autograd::get_current_node();
  if (node.get() == current_scope.node) return current_scope.on;
  if (!node || !was_made_in_scope(*node)) return false;
  // With create_graph, autograd has just made a node for this operation, which belongs too.
  if (differentiable && c10::GradMode::is_enabled() && !current_scope.on) {
    RecordedRanges::instance().open(at::sequence_number::peek() - 1);
    RecordedRanges::instance().close();
  }
  return true;
}

}  // namespace ampengine::detail
