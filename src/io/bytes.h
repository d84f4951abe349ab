// Files and streams as sequences of bytes. Failures throw `std::runtime_error` with the cause.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <iosfwd>
#include <memory>
#include <optional>
#include <span>

namespace ampengine::io {

class Source {
 public:
  Source() = default;
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  virtual ~Source() = default;

  /// Returns the count read, which is short only at the end.
  virtual std::size_t read(std::span<std::byte> to) = 0;

  /// The bytes that it held at the start, where that can be known.
  std::optional<std::uint64_t> size;
  /// Whether other data may follow, as in a stream of the user's.
  bool may_go_on = true;
};

class Sink {
 public:
  Sink() = default;
  Sink(const Sink&) = delete;
  Sink& operator=(const Sink&) = delete;
  virtual ~Sink() = default;

  virtual void write(std::span<const std::byte> from) = 0;
  virtual void finish() = 0;
};

std::unique_ptr<Source> open_source(const std::filesystem::path& path);
std::unique_ptr<Source> open_source(std::istream& stream);

/// Writes beside `path`; `finish` syncs the new file and renames it into place. Until then, and
/// after any failure, `path` is as it was.
std::unique_ptr<Sink> open_sink(const std::filesystem::path& path);
std::unique_ptr<Sink> open_sink(std::ostream& stream);

}  // namespace ampengine::io
