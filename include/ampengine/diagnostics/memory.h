#pragma once

namespace ampengine {

/// Tells the C library's allocator, for the whole process, to keep freed blocks of up to 32 MiB for
/// reuse. By default it hands many back to the system, and each training step on the CPU then pays
/// page faults for its activations again. The process no longer shrinks after its peak.
/// Returns false, having done nothing, where the C library is not glibc.
bool keep_freed_memory();

/// The opposite: every block of 128 KiB or more goes back to the system when it is freed. Steps are
/// slower, but no holes between blocks add to the peak.
bool return_freed_memory();

}  // namespace ampengine
