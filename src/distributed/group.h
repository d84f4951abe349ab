#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/functional.h>
#include <c10/util/FunctionRef.h>

#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <string>
#include <vector>

#include "ampengine/distributed/collectives.h"
#include "distributed/back_ends.h"
#include "distributed/world.h"

namespace ampengine::distributed {

/// A collective that has been started.
class Pending {
 public:
  Pending() = default;
  Pending(c10::intrusive_ptr<c10d::Work> work, bool on_host, const char* call)
      : work_(std::move(work)), on_host_(on_host), call_(call) {}

  /// For a GPU it is the current stream that waits. A failure on any rank ends the wait.
  void wait();
  /// For the work to which Gloo gives no future. It waits for each in turn.
  static void wait_for_messages(std::vector<Pending> messages);
  [[nodiscard]] bool finished() const { return !work_; }

  /// Whether `wait` would return without blocking the host. On a GPU it always does.
  [[nodiscard]] bool ready() const { return !work_ || !on_host_ || work_->isCompleted(); }

  /// Adds it to the running profiler's figures, if there is one. `waited_for_late`: its time ends
  /// with its work, and not with `wait`.
  Pending& counted_as(const char* name, double volume, bool waited_for_late = false);

 private:
  /// Calls `has_ended`, which returns false if another rank has reported a failure.
  void wait_by(c10::function_ref<bool()> has_ended);

  c10::intrusive_ptr<c10d::Work> work_;
  bool on_host_ = true;
  const char* call_ = "";
  std::function<void()> on_end_;
};

/// Some ranks and their c10d back ends, which connect at first use. Tensors must be contiguous.
/// `call` is for messages. A failure throws `std::runtime_error` with its cause.
class Group {
 public:
  explicit Group(Ranks ranks);
  ~Group();
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  [[nodiscard]] const Ranks& ranks() const { return ranks_; }
  [[nodiscard]] int size() const { return static_cast<int>(ranks_.size()); }
  [[nodiscard]] int rank() const { return rank_; }
  /// Leaves the connections open for good, so that nothing waits for them to close.
  void abandon() noexcept;

  /// A barrier that throws on all ranks unless they give the same `call` and `detail`. Every
  /// exchange starts with it, because Gloo ends the process if message sizes differ.
  void meet(const char* call, const std::string& detail = {}) { meet_with_bytes({}, call, detail); }
  /// `meet`, which also gives each rank every rank's `note`, with no further exchange.
  template <class Note>
  std::vector<Note> meet_with(const Note& note, const char* call, const std::string& detail) {
    static_assert(sizeof(Note) <= sizeof(NoteBytes) && std::is_trivially_copyable_v<Note>);
    using Bytes = std::array<std::byte, sizeof(Note)>;
    NoteBytes own{};
    std::memcpy(own.data(), &note, sizeof(Note));
    return c10::fmap(meet_with_bytes(own, call, detail), [](const NoteBytes& padded) {
      Bytes bytes;
      std::memcpy(bytes.data(), padded.data(), sizeof(Note));
      return std::bit_cast<Note>(bytes);
    });
  }

  Pending all_reduce(const at::Tensor& tensor, ReduceOp op, const char* call);
  void broadcast(const at::Tensor& tensor, int from, const char* call);
  void reduce(const at::Tensor& tensor, int to, ReduceOp op, const char* call);
  at::Tensor all_gather(const at::Tensor& tensor, const char* call);
  at::Tensor reduce_scatter(const at::Tensor& tensor, ReduceOp op, const char* call);
  /// From one rank to another, on the CPU. They only start; pass them to `wait_for_messages`.
  /// Messages between two ranks keep their order.
  [[nodiscard]] Pending send(const at::Tensor& tensor, int to, const char* call);
  [[nodiscard]] Pending receive(const at::Tensor& tensor, int from, const char* call);

  // These three only start, and copy nothing. In the first two, `rows` has a row for each rank.
  Pending all_gather_into(const at::Tensor& rows, const at::Tensor& own, const char* call);
  Pending reduce_scatter_into(const at::Tensor& own, const at::Tensor& rows, const char* call);
  /// Sends a row to each other rank, and receives one from each, for the caller to sum. Gloo's own
  /// reduce-scatter is an all-reduce and a slice, which moves twice the bytes.
  Pending exchange_rows(const at::Tensor& received, const at::Tensor& rows, const char* call);

  /// A bool on that GPU: whether the collectives queued for it so far have given their results.
  /// After a time-out NCCL ends them unfinished, and what was queued behind them still runs, before
  /// the host hears of it. Every rank must call this.
  at::Tensor all_completed(c10::Device gpu, const char* call);

  /// Every rank's bytes, of any lengths, or only `from`'s.
  std::vector<std::string> all_gather_text(const std::string& text, const char* call);
  std::string broadcast_text(const std::string& text, int from, const char* call);

  /// Runs `work`. If it throws on any rank, this throws on all.
  void agree(const char* call, const std::function<void()>& work);

 private:
  using NoteBytes = std::array<std::byte, 64>;
  std::vector<NoteBytes> meet_with_bytes(const NoteBytes& note, const char* call,
                                         const std::string& detail);
  using Start =
      std::function<c10::intrusive_ptr<c10d::Work>(c10d::Backend&, std::vector<at::Tensor>&)>;
  Pending start(const at::Tensor& tensor, const char* call, const Start& begin);
  /// `counted` is false for the exchanges of `meet`, which the profiler leaves out.
  at::Tensor gather(const at::Tensor& tensor, const char* call, bool counted);
  /// What each rank sends of a tensor that is cut into a part for each.
  [[nodiscard]] double others_parts(const at::Tensor& tensor) const {
    return static_cast<double>(tensor.nbytes()) * (size() - 1) / size();
  }

  Ranks ranks_;
  int rank_;
  std::int64_t token_ = 0x5bd1e995;  ///< See `all_completed`. Unlike any real count or size.
  c10::intrusive_ptr<c10d::Store> store_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  c10::intrusive_ptr<c10d::Backend> nccl_;
};

/// A contiguous tensor's memory, which every back end can move whatever the type.
inline at::Tensor as_bytes(const at::Tensor& tensor) {
  return tensor.as_strided({tensor.numel()}, {1}).view(at::kByte);
}

}  // namespace ampengine::distributed
