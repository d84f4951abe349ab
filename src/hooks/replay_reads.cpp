#include "hooks/replay_reads.h"

#include <atomic>
#include <mutex>

namespace ampengine::detail {
namespace {

struct AllReads {
  std::atomic<int> wanted = 0;
  std::mutex mutex;
  std::unordered_multiset<const void*> storages;
};

AllReads& all_reads() {
  static auto* instance = new AllReads;  // never destroyed: a global tensor's graph may outlive it
  return *instance;
}

}  // namespace

ReplayReads::Wanted::Wanted() { ++all_reads().wanted; }
ReplayReads::Wanted::~Wanted() { --all_reads().wanted; }

void ReplayReads::add(const at::Tensor& tensor) {
  if (!are_wanted()) return;
  const void* storage = tensor.storage().unsafeGetStorageImpl();
  const std::scoped_lock lock(all_reads().mutex);
  if (storages_.insert(storage).second) all_reads().storages.insert(storage);
}

ReplayReads::~ReplayReads() {
  if (storages_.empty()) return;
  const std::scoped_lock lock(all_reads().mutex);
  for (const void* storage : storages_) all_reads().storages.extract(storage);
}

bool ReplayReads::are_wanted() { return all_reads().wanted > 0; }

bool ReplayReads::include(const at::Tensor& tensor) {
  const std::scoped_lock lock(all_reads().mutex);
  return tensor.has_storage() &&
         all_reads().storages.contains(tensor.storage().unsafeGetStorageImpl());
}

}  // namespace ampengine::detail
