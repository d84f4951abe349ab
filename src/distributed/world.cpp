#include "distributed/world.h"

#include <c10/util/Logging.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <unistd.h>

#include <array>
#include <thread>

#include "base/require.h"
#include "distributed/group.h"

namespace ampengine::distributed {
namespace {

using detail::require;
using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr const char* kInitCall = "init_distributed";
constexpr auto kPoll = 20ms;
/// Rank 0 may host the store, so after a failure it waits this long for others to read the cause.
constexpr auto kLinger = 300ms;
/// How long ranks get to answer after a failure.
constexpr std::chrono::milliseconds kRollCall = 5s;

double seconds(std::chrono::milliseconds time) {
  return std::chrono::duration<double>(time).count();
}

/// The store's client logs a stack trace before it throws for a lost connection. Where that is
/// expected, and reported in our own words, this hides LibTorch's warnings.
struct QuietStore {
  QuietStore() : lock(mutex), level(FLAGS_caffe2_log_level) {
    FLAGS_caffe2_log_level = std::max(level, c10::GLOG_ERROR);
  }
  ~QuietStore() { FLAGS_caffe2_log_level = level; }
  QuietStore(const QuietStore&) = delete;
  QuietStore& operator=(const QuietStore&) = delete;

  static inline std::mutex mutex;
  std::scoped_lock<std::mutex> lock;
  int level;
};

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace

std::string name_ranks(const Ranks& ranks) {
  constexpr std::size_t kMostNamed = 16;
  const c10::ArrayRef<int> named(ranks.data(), std::min(ranks.size(), kMostNamed));
  return (ranks.size() == 1 ? "rank " : "ranks ") + c10::Join(", ", named) +
         (ranks.size() > kMostNamed ? " and more" : "");
}

std::string message_of(const std::exception& error) {
  const auto* own = dynamic_cast<const c10::Error*>(&error);
  return own != nullptr ? own->what_without_backtrace() : error.what();
}

World& World::get() {
  static auto* world = new World;
  return *world;
}

void World::start(const Launch& launch, const DistributedOptions& options) {
  require<std::logic_error>(!started_, kInitCall, ": it was already called; call it once");
  require(options.timeout > 0ms && options.timeout <= 24h * 365, kInitCall, ": timeout is ",
          seconds(options.timeout), " s; it must be above 0 and at most a year");
  require(options.pipeline_size >= 1 && options.tensor_size >= 1 &&
              launch.size % (std::int64_t{options.pipeline_size} * options.tensor_size) == 0,
          kInitCall, ": pipeline_size is ", options.pipeline_size, " and tensor_size ",
          options.tensor_size, "; their product must divide the ", launch.size, " ranks");
  if (launch.size > 1) require_gloo();
  launch_ = launch;
  options_ = options;
  try {
    if (launch.size > 1) {
      connect();
      take_attendance();
      group(ParallelMode::GLOBAL).meet(kInitCall);
    }
  } catch (const std::exception& error) {
    launch_ = {};
    options_ = {};
    groups_.clear();
    stores_made_.clear();
    store_.reset();
    failed_ = false;
    const std::string text = message_of(error);
    throw std::runtime_error(text.starts_with(kInitCall) ? text : c10::str(kInitCall, ": ", text));
  }
  started_ = true;
}

void World::connect() {
  const std::string where = c10::str(launch_.address, ":", launch_.port);
  c10d::TCPStoreOptions settings;
  settings.port = launch_.port;
  settings.isServer = launch_.rank == 0 && !launch_.launcher_hosts_store;
  settings.waitWorkers = false;
  settings.timeout = options_.timeout;
  c10::intrusive_ptr<c10d::Store> store;
  try {
    if (settings.isServer) {
      if (is_loopback(launch_.address))
        settings.masterListenFd = listen_on_loopback(launch_.address, launch_.port);
      store = c10::make_intrusive<c10d::TCPStore>(launch_.address, settings);
    }
    // The store's own retries can take twice the time-out.
    own_address_ = wait_for_port(launch_.address, launch_.port, Clock::now() + options_.timeout);
  } catch (const std::exception& error) {
    throw std::runtime_error(
        settings.isServer
            ? c10::str("rank 0 cannot listen at ", where, " (", message_of(error),
                       "); check MASTER_ADDR, or choose another MASTER_PORT")
            : c10::str("rank 0 never arrived: nothing answered at ", where, " within ",
                       seconds(options_.timeout), " s (", message_of(error), ")"));
  }
  if (!store) store = c10::make_intrusive<c10d::TCPStore>(launch_.address, settings);
  store_ = c10::make_intrusive<c10d::PrefixStore>("ampengine/" + launch_.attempt, store);
}

void World::take_attendance() {
  const std::string layout =
      c10::str(launch_.size, " ranks with pipeline_size ", options_.pipeline_size,
               " and tensor_size ", options_.tensor_size);
  const auto give_up = [&](const std::string& why) {
    store_->set("refused", why);
    std::this_thread::sleep_for(kLinger);
    throw std::runtime_error(why);
  };
  if (const std::string first = store_->compareSet("layout", "", layout); first != layout) {
    give_up(c10::str("rank ", launch_.rank, " expects ", layout, ", and another ", first));
  }
  if (store_->add(detail::joined("claimed/", launch_.rank), 1) > 1)
    give_up(c10::str("two processes are rank ", launch_.rank,
                     "; does another run use this MASTER_PORT?"));
  store_->set(detail::joined("host/", launch_.rank), host_name());
  const auto deadline = Clock::now() + options_.timeout;
  for (std::int64_t arrived = store_->add("arrived", 1); arrived < launch_.size;
       arrived = store_->add("arrived", 0)) {
    if (store_->check({"refused"})) throw std::runtime_error(store_->get_to_str("refused"));
    if (Clock::now() >= deadline)
      give_up(c10::str(name_ranks(absent("host/")), " never arrived within ",
                       seconds(options_.timeout), " s"));
    std::this_thread::sleep_for(kPoll);
  }

  if (launch_.local_size == 0) {
    for (int rank = 0; rank < launch_.size; ++rank) {
      if (store_->get_to_str(detail::joined("host/", rank)) != host_name()) continue;
      ++launch_.local_size;
      if (rank < launch_.rank) ++launch_.local_rank;
    }
  }
  // Many hosts resolve their own name to loopback, where other hosts cannot reach them.
  if (is_loopback(own_address_) && !is_loopback(launch_.address) &&
      launch_.local_size < launch_.size)
    own_address_.clear();
}

Ranks World::absent(const std::string& list) const {
  Ranks ranks;
  for (int rank = 0; rank < launch_.size; ++rank) {
    if (!store_->check({list + std::to_string(rank)})) ranks.push_back(rank);
  }
  return ranks;
}

Ranks World::ranks(ParallelMode mode, int experts) const {
  const int tensor = options_.tensor_size;
  const int model = options_.pipeline_size * tensor;
  const int stride = mode == ParallelMode::DATA       ? model
                     : mode == ParallelMode::PIPELINE ? tensor
                                                      : 1;
  const int span = mode == ParallelMode::GLOBAL || mode == ParallelMode::DATA ? launch_.size
                   : mode == ParallelMode::TENSOR                             ? tensor
                                                                              : model;
  const int first = launch_.rank - launch_.rank % span;
  Ranks ranks;
  for (int rank = first + launch_.rank % stride; rank < first + span; rank += stride) {
    if (rank / model % experts == launch_.rank / model % experts) ranks.push_back(rank);
  }
  return ranks;
}

Group& World::group(const Ranks& ranks) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Group>& known = groups_[ranks];
  if (!known) known = std::make_shared<Group>(ranks);
  return *known;
}

c10::intrusive_ptr<c10d::Store> World::fresh_store(const Ranks& ranks) {
  const std::scoped_lock lock(mutex_);
  // The ranks of a group are told from any other's by these three.
  const std::string name = detail::joined("group/", ranks.front(), "-", ranks.back(), "-",
                                          ranks.size(), "/", stores_made_[ranks]++);
  if (!store_) return c10::make_intrusive<c10d::HashStore>();
  return c10::make_intrusive<c10d::PrefixStore>(name, store_);
}

bool World::failure_reported() {
  const QuietStore quiet;
  try {
    return failed_ || (store_ && store_->check({"failure"}));
  } catch (const std::exception&) {
    return false;  // if the store's host is gone, the collective will hear of it
  }
}

// Every rank that is alive comes here: from its own error, or on seeing "failure" while it waits.
std::string World::find_cause() {
  if (!store_) return "a collective failed";
  const QuietStore quiet;
  try {
    store_->set(detail::joined("answered/", launch_.rank), "");
    store_->add("failure", 1);
    auto deadline = Clock::now() + std::min(kRollCall, options_.timeout / 2);
    while (!store_->check({"cause"}) && Clock::now() < deadline) {
      const std::int64_t missing = launch_.size - store_->add("failure", 0);
      if (missing <= 0) break;
      // Something has failed, so if one rank alone does not answer, it is that one.
      if (missing == 1) deadline = std::min(deadline, Clock::now() + 5 * kListeningInterval);
      std::this_thread::sleep_for(kPoll);
    }
    const Ranks gone = absent("answered/");
    std::string cause = store_->compareSet(
        "cause", "",
        gone.empty() ? "a collective failed or timed out, though all ranks are alive"
                     : name_ranks(gone) + " stopped answering: killed, ended early, or stuck");
    if (launch_.rank == 0) std::this_thread::sleep_for(kLinger);
    return cause;
  } catch (const std::exception&) {
    return launch_.launcher_hosts_store ? "the launcher on rank 0's host stopped answering"
                                        : "rank 0 stopped answering: killed, or ended early";
  }
}

void World::fail(const char* call, const std::string& symptom) {
  const std::scoped_lock lock(mutex_);
  if (!failed_) cause_ = find_cause() + " (" + symptom + ")";
  failed_ = true;
  throw std::runtime_error(c10::str(call, ": ", cause_));
}

void World::require_working(const char* call) {
  const std::scoped_lock lock(mutex_);
  if (failed_) throw std::runtime_error(c10::str(call, ": ", cause_));
  for (const auto& weak : watched_) {
    const auto back_end = weak.lock();
    if (back_end && back_end->getError() != c10d::ErrorType::SUCCESS)
      fail(call, "an NCCL call failed or timed out");
  }
}

void World::watch_for_errors(const c10::intrusive_ptr<c10d::Backend>& back_end) {
  const std::scoped_lock lock(mutex_);
  watched_.emplace_back(back_end);
}

}  // namespace ampengine::distributed
