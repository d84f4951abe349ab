#include "distributed/at_exit.h"

#include <unistd.h>

#include <cstdlib>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

#include "base/require.h"
#include "distributed/back_ends.h"
#include "distributed/world.h"

namespace ampengine::distributed {
namespace {

struct ExitList {
  struct Entry {
    c10::weak_intrusive_ptr<c10d::Backend> back_end;
    bool given_up = false;
  };
  /// Never destroyed, as the exit needs it.
  static ExitList& get() {
    static auto* list = new ExitList;
    return *list;
  }

  const pid_t owner = getpid();  ///< A forked child inherits the handler, but no watchdog.
  std::mutex mutex;
  std::vector<Entry> entries;
};

void finish_collectives(const c10::intrusive_ptr<c10d::Backend>& back_end, bool given_up) {
  // In a thread that can be left behind: after an error the watchdog sleeps a minute for each
  // collective, which does no harm but blocks this call.
  std::packaged_task<void()> drain([back_end] { drain_nccl(*back_end); });
  const std::future<void> drained = drain.get_future();
  std::thread(std::move(drain)).detach();
  const auto drained_soon = [&] {
    return drained.wait_for(std::chrono::seconds(1)) == std::future_status::ready;
  };
  // The watchdog's time-out is such an error, so both loops end.
  const auto has_error = [&] { return back_end->getError() != c10d::ErrorType::SUCCESS; };
  do {
    if (drained_soon()) return;
  } while (!given_up && !has_error());
  back_end->abort();
  // An aborted collective still ends only after the kernels that are queued before it.
  while (!drained_soon() && !has_error()) continue;
}

void finish_all_collectives() try {
  ExitList& list = ExitList::get();
  if (getpid() != list.owner) return;
  const std::scoped_lock lock(list.mutex);
  // All at once, because one communicator's abort can wait for another's kernels.
  std::vector<std::future<void>> running;
  for (const ExitList::Entry& entry : list.entries) {
    if (auto back_end = entry.back_end.lock())
      running.push_back(std::async(std::launch::async, finish_collectives, std::move(back_end),
                                   entry.given_up || World::get().failed()));
  }
} catch (const std::exception&) {
  return;  // no thread could be started, and throwing here would abort
}

}  // namespace

void finish_at_exit(const c10::intrusive_ptr<c10d::Backend>& back_end) {
  ExitList& list = ExitList::get();
  const std::scoped_lock lock(list.mutex);
  if (list.entries.empty())
    detail::require<std::runtime_error>(std::atexit(finish_all_collectives) == 0, "atexit failed");
  list.entries.push_back({.back_end = c10::weak_intrusive_ptr<c10d::Backend>(back_end)});
}

void abort_at_exit(const c10::intrusive_ptr<c10d::Backend>& back_end) noexcept {
  ExitList& list = ExitList::get();
  const std::scoped_lock lock(list.mutex);
  for (ExitList::Entry& entry : list.entries) entry.given_up |= entry.back_end.lock() == back_end;
}

}  // namespace ampengine::distributed
