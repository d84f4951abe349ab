#pragma once

#include <stdexcept>

namespace ampengine {

/// A file is cut short, inconsistent, or fails its checksum. Unlike after other errors, trying it
/// again is of no use.
class DamagedFile : public std::runtime_error {
 public:
  using runtime_error::runtime_error;
};

}  // namespace ampengine
