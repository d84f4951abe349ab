#include "distributed/group.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <algorithm>
#include <future>
#include <thread>

#include "ampengine/diagnostics/devices.h"
#include "base/require.h"
#include "diagnostics/recording.h"
#include "distributed/at_exit.h"

namespace ampengine::distributed {
namespace {

using detail::require;
using Tensors = std::vector<at::Tensor>;

c10d::ReduceOp to_c10d(ReduceOp op) {
  if (op == ReduceOp::kSum) return c10d::ReduceOp::SUM;
  return op == ReduceOp::kMin ? c10d::ReduceOp::MIN : c10d::ReduceOp::MAX;
}

at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

/// A copy, filled up with zeros. A collective that is given up may still write to it.
at::Tensor text_tensor(const std::string& text, std::int64_t size) {
  at::Tensor bytes = at::full({size}, 0, at::kByte);
  text.copy(static_cast<char*>(bytes.mutable_data_ptr()), bytes.nbytes());
  return bytes;
}

std::string text_of(const at::Tensor& bytes, std::int64_t size) {
  return {static_cast<const char*>(bytes.const_data_ptr()), static_cast<std::size_t>(size)};
}

/// Gloo tells only a dead rank's neighbours. The other ranks hear of it through the store.
bool wait_unless_reported(std::future<void> future) {
  while (future.wait_for(World::kListeningInterval) == std::future_status::timeout) {
    if (World::get().failure_reported()) return false;
  }
  future.get();
  return true;
}

}  // namespace

Pending& Pending::counted_as(const char* name, double volume, bool waited_for_late) {
  on_end_ = detail::record_collective(name, volume);
  if (on_end_ && on_host_ && waited_for_late) {
    work_->getFuture()->addCallback(
        [end = std::exchange(on_end_, nullptr)](c10::ivalue::Future& /*result*/) { end(); },
        /*uses_future=*/false);
  }
  return *this;
}

void Pending::wait() {
  wait_by([&] {
    if (on_host_ && !work_->isCompleted()) {
      const auto done = std::make_shared<std::promise<void>>();
      std::future<void> ended = done->get_future();
      work_->getFuture()->addCallback(
          [done](c10::ivalue::Future& /*result*/) { done->set_value(); },
          /*uses_future=*/false);
      if (!wait_unless_reported(std::move(ended))) return false;
    }
    work_->wait();
    return true;
  });
}

void Pending::wait_for_messages(std::vector<Pending> messages) {
  if (messages.empty()) return;
  if (!messages.back().on_host_) {
    for (Pending& message : messages) message.wait();
    return;
  }
  // Gloo's own wait cannot be interrupted, so it runs in a thread that can be left behind.
  std::packaged_task<void()> waits(
      [works = c10::fmap(messages, [](auto& x) { return x.work_; })]() mutable {
        // The thread may outlast the call, and must then hold none of the tensors.
        for (const auto& work : std::exchange(works, {})) work->wait();
      });
  std::future<void> ended = waits.get_future();
  std::thread(std::move(waits)).detach();
  messages.back().wait_by([&] { return wait_unless_reported(std::move(ended)); });
}

void Pending::wait_by(c10::function_ref<bool()> has_ended) {
  if (!work_) return;
  std::string symptom = "reported by another rank";
  try {
    if (has_ended()) {
      if (on_end_ && !on_host_) synchronize();
      if (on_end_) std::exchange(on_end_, nullptr)();
      return work_.reset();
    }
  } catch (const std::exception& error) {
    symptom = message_of(error);
  }
  World::get().fail(call_, symptom);
}

Group::Group(Ranks ranks)
    : ranks_(std::move(ranks)),
      rank_(
          static_cast<int>(std::ranges::find(ranks_, World::get().launch().rank) - ranks_.begin())),
      store_(World::get().fresh_store(ranks_)) {}

Group::~Group() {
  // Closing waits for the other ranks, which after a failure may never come.
  bool closes = !World::get().failed() && std::uncaught_exceptions() == 0;
  try {
    if (closes && nccl_) nccl_->shutdown();
  } catch (const std::exception&) {
    closes = false;
  }
  if (!closes) abandon();
}

void Group::abandon() noexcept {
  if (nccl_) abort_at_exit(nccl_);
  static_cast<void>(gloo_.release());
  static_cast<void>(nccl_.release());
}

Pending Group::start(const at::Tensor& tensor, const char* call, const Start& begin) {
  require(tensor.is_cpu() || tensor.is_cuda(), call, ": a tensor is on ", tensor.device(),
          "; ranks can exchange CPU and CUDA tensors");
  World& world = World::get();
  world.require_working(call);
  const bool starts_nccl = tensor.is_cuda() && !nccl_;
  if (starts_nccl) {
    require_nccl();
    meet("NCCL's start");  // which has no time-out of its own
  }
  try {
    const c10::DeviceGuard guard(tensor.device());
    c10::intrusive_ptr<c10d::Backend>& back_end = tensor.is_cpu() ? gloo_ : nccl_;
    if (!back_end) {
      back_end = (tensor.is_cpu() ? make_gloo : make_nccl)(
          {.store =
               c10::make_intrusive<c10d::PrefixStore>(tensor.is_cpu() ? "gloo" : "nccl", store_),
           .rank = rank_,
           .size = size(),
           .timeout = world.options().timeout,
           .own_address = world.own_address()});
      if (tensor.is_cuda()) world.watch_for_errors(nccl_);
    }
    Tensors tensors = {tensor};
    Pending started(begin(*back_end, tensors), tensor.is_cpu(), call);
    if (starts_nccl && nccl_has_watchdog()) finish_at_exit(nccl_);
    return started;
  } catch (const std::exception& error) {
    world.fail(call, message_of(error));
  }
}

Pending Group::all_reduce(const at::Tensor& tensor, ReduceOp op, const char* call) {
  return start(as_real(tensor), call,
               [&](c10d::Backend& back_end, Tensors& tensors) {
                 c10d::AllreduceOptions options;
                 options.reduceOp = to_c10d(op);
                 return back_end.allreduce(tensors, options);
               })
      .counted_as("all_reduce", 2 * others_parts(tensor));
}

void Group::broadcast(const at::Tensor& tensor, int from, const char* call) {
  if (tensor.numel() == 0) return;
  start(as_bytes(tensor), call,
        [&](c10d::Backend& back_end, Tensors& tensors) {
          c10d::BroadcastOptions options;
          options.rootRank = from;
          return back_end.broadcast(tensors, options);
        })
      .counted_as("broadcast", static_cast<double>(tensor.nbytes()))
      .wait();
}

void Group::reduce(const at::Tensor& tensor, int to, ReduceOp op, const char* call) {
  // Gloo uses the other ranks' tensors as scratch space.
  start(as_real(to == rank_ ? tensor : tensor.clone()), call,
        [&](c10d::Backend& back_end, Tensors& tensors) {
          c10d::ReduceOptions options;
          options.reduceOp = to_c10d(op);
          options.rootRank = to;
          return back_end.reduce(tensors, options);
        })
      .counted_as("reduce", static_cast<double>(tensor.nbytes()))
      .wait();
}

at::Tensor Group::all_gather(const at::Tensor& tensor, const char* call) {
  return gather(tensor, call, /*counted=*/true);
}

at::Tensor Group::gather(const at::Tensor& tensor, const char* call, bool counted) {
  at::DimVector sizes(tensor.sizes());
  sizes.insert(sizes.begin(), size());
  at::Tensor all = at::empty(sizes, tensor.options());
  if (tensor.numel() == 0) return all;
  Pending started = start(as_bytes(tensor), call, [&](c10d::Backend& back_end, Tensors& tensors) {
    std::vector<Tensors> rows = {as_bytes(all).chunk(size())};
    return back_end.allgather(rows, tensors);
  });
  if (counted) started.counted_as("all_gather", others_parts(all));
  started.wait();
  return all;
}

at::Tensor Group::reduce_scatter(const at::Tensor& tensor, ReduceOp op, const char* call) {
  at::Tensor own = at::empty(tensor.sizes().slice(1), tensor.options());
  Pending started = start(as_real(own), call, [&](c10d::Backend& back_end, Tensors& tensors) {
    c10d::ReduceScatterOptions options;
    options.reduceOp = to_c10d(op);
    std::vector<Tensors> rows = {as_real(tensor.clone()).unbind(0)};
    return back_end.reduce_scatter(tensors, rows, options);
  });
  Pending::wait_for_messages({started.counted_as("reduce_scatter", others_parts(tensor))});
  return own;
}

Pending Group::send(const at::Tensor& tensor, int to, const char* call) {
  return start(as_bytes(tensor), call, [&](c10d::Backend& back_end, Tensors& tensors) {
    return back_end.send(tensors, to, /*tag=*/0);
  });
}

Pending Group::receive(const at::Tensor& tensor, int from, const char* call) {
  return start(as_bytes(tensor), call, [&](c10d::Backend& back_end, Tensors& tensors) {
    return back_end.recv(tensors, from, /*tag=*/0);
  });
}

Pending Group::all_gather_into(const at::Tensor& rows, const at::Tensor& own, const char* call) {
  return start(as_bytes(own), call,
               [&](c10d::Backend& back_end, Tensors& tensors) {
                 at::Tensor all = as_bytes(rows);
                 return back_end._allgather_base(all, tensors[0]);
               })
      .counted_as("all_gather", others_parts(rows), /*waited_for_late=*/true);
}

Pending Group::reduce_scatter_into(const at::Tensor& own, const at::Tensor& rows,
                                   const char* call) {
  return start(as_real(own).flatten(), call,
               [&](c10d::Backend& back_end, Tensors& tensors) {
                 at::Tensor all = as_real(rows).flatten();
                 return back_end._reduce_scatter_base(tensors[0], all);
               })
      .counted_as("reduce_scatter", others_parts(rows));
}

Pending Group::exchange_rows(const at::Tensor& received, const at::Tensor& rows, const char* call) {
  return start(as_bytes(rows), call,
               [&](c10d::Backend& back_end, Tensors& tensors) {
                 at::Tensor all = as_bytes(received);
                 std::vector<std::int64_t> splits(ranks_.size(), all.numel() / (size() - 1));
                 splits[static_cast<std::size_t>(rank_)] = 0;
                 std::vector<std::int64_t> same_splits = splits;  // Gloo moves out of both
                 return back_end.alltoall_base(all, tensors[0], splits, same_splits);
               })
      .counted_as("reduce_scatter", static_cast<double>(rows.nbytes()), /*waited_for_late=*/true);
}

// NCCL runs its queue in order, and after an abort no longer waits for other ranks' data, so one
// more all-reduce of a known token reveals an abort. The token changes each time, as NCCL's buffers
// may hold the last one. An aborted rank still sends its own, so the result is summed once more.
at::Tensor Group::all_completed(c10::Device gpu, const char* call) {
  const at::Tensor token = at::full({}, ++token_, at::TensorOptions(at::kLong).device(gpu));
  const auto sum = [](c10d::Backend& back_end, Tensors& tensors) {
    return back_end.allreduce(tensors);
  };
  for (int round = 0; round < 2; ++round) start(token, call, sum).wait();
  return token.eq(token_ * size() * size());
}

std::vector<Group::NoteBytes> Group::meet_with_bytes(const NoteBytes& note, const char* call,
                                                     const std::string& detail) {
  if (size() == 1) return {note};
  struct Message {
    std::array<char, 192> call{};  ///< It ends with a zero.
    NoteBytes note;
  };
  Message own{.note = note};
  (call + detail).copy(own.call.data(), own.call.size() - 1);
  const at::Tensor sent = at::empty({sizeof(Message)}, at::kByte);
  std::memcpy(sent.mutable_data_ptr(), &own, sizeof(Message));
  const at::Tensor received = gather(sent, call, /*counted=*/false);
  const auto* messages = static_cast<const Message*>(received.const_data_ptr());
  const auto said = [&](std::size_t rank) {
    return c10::str("rank ", ranks_[rank], " called ", messages[rank].call.data());
  };
  std::vector<NoteBytes> notes;
  for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
    if (messages[rank].call != messages[0].call) {
      throw std::runtime_error(c10::str(call, ": ", said(0), ", while ", said(rank),
                                        "; every rank must make the same calls"));
    }
    notes.push_back(messages[rank].note);
  }
  return notes;
}

std::vector<std::string> Group::all_gather_text(const std::string& text, const char* call) {
  if (size() == 1) return {text};
  const at::Tensor lengths = all_gather(at::full({}, std::ssize(text), at::kLong), call);
  const at::Tensor all = all_gather(text_tensor(text, lengths.max().item<std::int64_t>()), call);
  std::vector<std::string> texts;
  texts.reserve(ranks_.size());
  for (int rank = 0; rank < size(); ++rank)
    texts.push_back(text_of(all[rank], lengths[rank].item<std::int64_t>()));
  return texts;
}

std::string Group::broadcast_text(const std::string& text, int from, const char* call) {
  if (size() == 1) return text;
  const at::Tensor length = at::full({}, std::ssize(text), at::kLong);
  broadcast(length, from, call);
  const at::Tensor bytes = text_tensor(text, length.item<std::int64_t>());
  broadcast(bytes, from, call);
  return text_of(bytes, bytes.numel());
}

void Group::agree(const char* call, const std::function<void()>& work) {
  if (size() == 1) return work();
  std::exception_ptr own;
  std::string message;
  try {
    work();
  } catch (const std::exception& error) {
    own = std::current_exception();
    message = ": " + message_of(error);
  }
  const std::vector<std::string> messages = all_gather_text(message, call);
  for (std::size_t i = 0; i < messages.size(); ++i) {
    if (messages[i].empty()) continue;
    if (messages[i] == message) std::rethrow_exception(own);
    throw std::runtime_error(c10::str("on rank ", ranks_[i], messages[i]));
  }
}

}  // namespace ampengine::distributed
