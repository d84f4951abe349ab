#pragma once

namespace ampengine {

/// Tells the C library's allocator, for the whole process, to keep freed blocks of up to 32 MiB for
/// reuse. By default it hands many back to the system, and each training step on the CPU then pays
/// page faults for its activations again. The process no longer shrinks after its peak.
/// Returns false, having done nothing, where the C library is not glibc.
bool keep_freed_memory();

}  // namespace ampengine
