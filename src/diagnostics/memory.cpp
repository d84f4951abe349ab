#include "ampengine/diagnostics/memory.h"

#include <malloc.h>

namespace ampengine {

bool keep_freed_memory() {
#ifdef __GLIBC__
  constexpr int kLargestThreshold = 32 << 20;
  constexpr int kNeverTrim = -1;
  return mallopt(M_MMAP_THRESHOLD, kLargestThreshold) != 0 &&
         mallopt(M_TRIM_THRESHOLD, kNeverTrim) != 0;
#else
  return false;
#endif
}

}  // namespace ampengine
