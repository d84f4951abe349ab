// Reads and writes safetensors files in one pass, without LibTorch.
//
// A sealed file ends in the tensor "checksum": the XXH3-64 hash of all the bytes before it. Coming
// last, it can be written to a stream that cannot seek.
#pragma once

#include <memory>
#include <span>
#include <stdexcept>

#include "io/bytes.h"
#include "io/header.h"

namespace ampengine::io {

class Checksum;

/// Thrown for a file from Python's `torch.save` or LibTorch's `torch::save`.
struct PickleFile : std::runtime_error {
  PickleFile() : runtime_error("it is one of PyTorch's own files, not safetensors") {}
};

/// Failures throw `std::runtime_error`, whose message calls the file "it".
class Reader {
 public:
  /// Reads and checks the header.
  explicit Reader(std::unique_ptr<Source> source);
  ~Reader();
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;

  [[nodiscard]] const Header& header() const { return header_; }
  /// Whether the source is known to hold all the data, so that its sizes can be trusted.
  [[nodiscard]] bool complete() const { return source_->size.has_value(); }

  /// Whether the last tensor has the name and the size of the checksum.
  [[nodiscard]] bool ends_in_seal() const;
  /// Call before any data is read: takes the checksum off the list of tensors, for `finish`.
  void expect_seal();
  /// The next bytes of the data.
  void read(std::span<std::byte> to);
  void skip(std::uint64_t bytes);
  /// Call after the last tensor.
  void finish();

 private:
  std::unique_ptr<Source> source_;
  std::unique_ptr<Checksum> checksum_;
  Header header_;
  bool sealed_ = false;
};

class Writer {
 public:
  /// Takes `header`'s tensors in their order; each has `end - begin` bytes, wherever those start.
  Writer(std::unique_ptr<Sink> sink, Header header, bool sealed);
  ~Writer();
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;

  void write(std::span<const std::byte> from);
  void finish();

 private:
  std::unique_ptr<Sink> sink_;
  std::unique_ptr<Checksum> checksum_;
  bool sealed_;
};

}  // namespace ampengine::io
