// Reads a file of records, each of which becomes a dict, without holding more than a few.
#pragma once

#include <stdexcept>

#include "base/text_reader.h"
#include "base/value_json.h"

namespace ampengine::lm {

inline constexpr std::size_t kLongestRecord = 16 << 20;

/// What a reader gives its records to, and tells where it is, for messages.
struct RecordSink {
  /// Throws once the record that is being read has more than `kLongestRecord` bytes.
  static void check_size(std::size_t bytes) {
    if (bytes > kLongestRecord) throw std::runtime_error("it is longer than 16 MiB");
  }

  UseValue use;
  std::function<void(std::uint64_t position)> show_position;
  const char* unit = "line";
  std::int64_t number = 1;  ///< Of the line, record or row that is being read.
};

/// JSON Lines, an array of records, or records that each take several lines.
void read_json_records(TextReader text, RecordSink& sink);

/// CSV or TSV with a header. `open` starts the file anew.
void read_table(const std::function<TextReader()>& open, RecordSink& sink);

void read_parquet(const std::filesystem::path& file, RecordSink& sink);

}  // namespace ampengine::lm
