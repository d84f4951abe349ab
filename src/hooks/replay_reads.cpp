#include "hooks/replay_reads.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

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

thread_local ReplayReads::Recording* innermost_reads = nullptr;

std::unique_ptr<at::ObserverContext> record_inputs(const at::RecordFunction& call) {
  for (const c10::IValue& input : call.inputs()) {
    if (input.isTensor()) ReplayReads::Recording::add(input.toTensor());
    if (!input.isList()) continue;
    for (const c10::IValue& item : input.toListRef()) {
      if (item.isTensor()) ReplayReads::Recording::add(item.toTensor());
    }
  }
  return nullptr;
}

}  // namespace

ReplayReads::Wanted::Wanted() { ++all_reads().wanted; }
ReplayReads::Wanted::~Wanted() { --all_reads().wanted; }

ReplayReads::Recording::Recording(ReplayReads& reads) : reads_(&reads), outer_(innermost_reads) {
  if (!are_wanted()) return;
  if (outer_ == nullptr)
    callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(record_inputs)
                                               .needsInputs(true)
                                               .scopes({at::RecordScope::FUNCTION}));
  innermost_reads = this;
}

ReplayReads::Recording::~Recording() {
  innermost_reads = outer_;
  if (callback_ != at::INVALID_CALLBACK_HANDLE) at::removeCallback(callback_);
}

void ReplayReads::Recording::add(const at::Tensor& tensor) {
  if (innermost_reads == nullptr || !tensor.defined() || !tensor.has_storage()) return;
  const void* storage = tensor.storage().unsafeGetStorageImpl();
  const std::scoped_lock lock(all_reads().mutex);
  for (const Recording* each = innermost_reads; each != nullptr; each = each->outer_) {
    if (each->reads_->storages_.insert(storage).second) all_reads().storages.insert(storage);
  }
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
