// The JSON header of a safetensors file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ampengine/io/damaged_file.h"
#include "base/file_limits.h"

namespace ampengine::io {

struct TensorInfo {
  std::string name;
  std::string dtype;
  std::vector<std::int64_t> shape;
  std::uint64_t begin = 0;  ///< Counted from the end of the header.
  std::uint64_t end = 0;
};

struct Header {
  std::vector<TensorInfo> tensors;  ///< In the order of their data, which has no gap or overlap.
  std::map<std::string, std::string> metadata;

  [[nodiscard]] std::uint64_t data_bytes() const {
    return tensors.empty() ? 0 : tensors.back().end;
  }
};

/// Throws `DamagedFile` for anything but a consistent header within the limits. Like Python's
/// reader, it passes over fields of a tensor that it does not know.
Header parse_header(std::string_view json);

/// Padded to a multiple of 8 bytes. Throws `std::invalid_argument` if `parse_header` would refuse
/// it.
std::string format_header(const Header& header);

/// Text from a file in quotation marks, short and without control characters.
std::string quote(std::string_view text);

}  // namespace ampengine::io
