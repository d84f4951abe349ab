#include "base/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace ampengine::detail {

std::uint64_t checksum(const void* bytes, std::int64_t size, std::int64_t seed) {
  return XXH3_64bits_withSeed(bytes, static_cast<size_t>(size), static_cast<XXH64_hash_t>(seed));
}

}  // namespace ampengine::detail
