#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "ampengine/distributed/ranks.h"
#include "distributed/rendezvous.h"

namespace ampengine::distributed {

class Group;
using Ranks = std::vector<int>;

/// "rank 3", or "ranks 1, 3".
std::string name_ranks(const Ranks& ranks);

/// All the ranks, and the store through which they find each other.
class World {
 public:
  /// How often a rank that waits asks whether another has reported a failure.
  static constexpr std::chrono::milliseconds kListeningInterval{100};

  /// Never destroyed: that would wait for collectives that a failed peer will not finish.
  static World& get();
  void start(const Launch& launch, const DistributedOptions& options);

  [[nodiscard]] const Launch& launch() const { return launch_; }
  [[nodiscard]] const DistributedOptions& options() const { return options_; }
  [[nodiscard]] const std::string& own_address() const { return own_address_; }

  /// This rank's group. With `experts`, only the ranks in it that hold the same one of that many.
  [[nodiscard]] Ranks ranks(ParallelMode mode, int experts = 1) const;
  /// The connection that all calls among these ranks share.
  Group& group(const Ranks& ranks);
  Group& group(ParallelMode mode) { return group(ranks(mode)); }
  /// A part of the store that is new to these ranks. They must all ask in the same order.
  c10::intrusive_ptr<c10d::Store> fresh_store(const Ranks& ranks);

  [[nodiscard]] bool failed() const { return failed_; }
  /// Whether another rank has called `fail`.
  bool failure_reported();
  /// Finds out which ranks are gone, and throws `std::runtime_error`.
  [[noreturn]] void fail(const char* call, const std::string& symptom);
  /// Throws after any failure, also of a back end that reports it only when asked.
  void require_working(const char* call);
  void watch_for_errors(const c10::intrusive_ptr<c10d::Backend>& back_end);

 private:
  void connect();
  void take_attendance();
  [[nodiscard]] Ranks absent(const std::string& list) const;
  std::string find_cause();

  Launch launch_;
  DistributedOptions options_;
  bool started_ = false;
  std::string own_address_;
  c10::intrusive_ptr<c10d::Store> store_;
  std::recursive_mutex mutex_;
  std::map<Ranks, std::shared_ptr<Group>> groups_;
  std::map<Ranks, int> stores_made_;
  std::vector<c10::weak_intrusive_ptr<c10d::Backend>> watched_;
  std::atomic<bool> failed_ = false;
  std::string cause_;
};

/// An exception's message without LibTorch's stack trace.
std::string message_of(const std::exception& error);

}  // namespace ampengine::distributed
