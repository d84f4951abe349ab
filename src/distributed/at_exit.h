// What happens to NCCL's queued collectives when the process exits. The host runs ahead of the GPU,
// so other ranks may still need them. And for as long as it knows of one, c10d's watchdog thread
// calls into LibTorch, which aborts the process once LibTorch's static objects are destroyed.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace ampengine::distributed {

/// Makes the exit wait for this NCCL back end's collectives, and abort them after a failure or a
/// time-out. It does not close the connections, which would wait for the other ranks to exit too.
/// Call it once NCCL has started: exit handlers run last to first, and this one needs NCCL whole.
void finish_at_exit(const c10::intrusive_ptr<c10d::Backend>& back_end);

/// Makes the exit abort what is left of them, for when the other ranks may never join in.
void abort_at_exit(const c10::intrusive_ptr<c10d::Backend>& back_end) noexcept;

}  // namespace ampengine::distributed
