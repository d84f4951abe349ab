#include "io/safetensors.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace ampengine::io {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

class Checksum {
 public:
  Checksum() { XXH3_64bits_reset(&state_); }
  void add(std::span<const std::byte> bytes) {
    XXH3_64bits_update(&state_, bytes.data(), bytes.size());
  }
  [[nodiscard]] std::uint64_t value() const { return XXH3_64bits_digest(&state_); }

 private:
  XXH3_state_t state_{};
};

namespace {

constexpr const char* kSeal = "checksum";
/// Small enough to be hashed while it is still in the cache from being copied.
constexpr std::size_t kPieceBytes = std::size_t{1} << 19U;

[[noreturn]] void refuse(const std::string& why) { throw DamagedFile(why); }

/// `start` is the first nine bytes, or all that there are.
void recognise(std::string_view start) {
  if (start.empty()) refuse("it is empty");
  if (start.size() == 9 && start[8] == '{') return;
  // JSON may start with white space. So may the ninth byte of a text, but a length ends in zeros.
  if (start.size() == 9 && start[7] == '\0' && start[4] == '\0' &&
      !start.starts_with("PK\x03\x04") &&
      std::string_view(" \t\n\r").find(start[8]) != std::string_view::npos) {
    return;
  }
  if (start.starts_with("PK\x03\x04") || start.starts_with("\x80\x02\x8a")) throw PickleFile();
  if (start == "version h")
    refuse("it is a Git LFS pointer; fetch the real file with git lfs pull");
  refuse(start.size() < 9 ? "it is cut short, or is not a safetensors file"
                          : "it is not a safetensors file");
}

}  // namespace

Reader::Reader(std::unique_ptr<Source> source)
    : source_(std::move(source)), checksum_(std::make_unique<Checksum>()) {
  std::array<char, 9> start{};
  recognise({start.data(), source_->read(std::as_writable_bytes(std::span(start)))});
  checksum_->add(std::as_bytes(std::span(start)));
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), sizeof(length));
  if (length < 2 || length > kMaxHeaderBytes) {
    refuse("it claims a header of " + std::to_string(length) + " bytes; the limit is " +
           std::to_string(kMaxHeaderBytes));
  }
  std::string json(1, start[8]);
  while (json.size() < length) {  // grows only as bytes arrive
    const std::size_t had = json.size();
    json.resize(std::min<std::size_t>(length, had + kPieceBytes));
    read(std::as_writable_bytes(std::span(json)).subspan(had));
  }
  header_ = parse_header(json);

  const std::uint64_t needed = sizeof(length) + length + header_.data_bytes();
  const std::uint64_t size = source_->size.value_or(needed);
  if (size < needed || (size > needed && !source_->may_go_on)) {
    refuse(std::string(size < needed ? "it is cut short" : "it is too long") + ": it has " +
           std::to_string(size) + " bytes, and its header describes " + std::to_string(needed));
  }
}

Reader::~Reader() = default;

bool Reader::ends_in_seal() const {
  const std::vector<TensorInfo>& tensors = header_.tensors;
  return !tensors.empty() && tensors.back().name == kSeal &&
         tensors.back().end - tensors.back().begin == sizeof(std::uint64_t);
}

void Reader::expect_seal() {
  if (!ends_in_seal()) {
    refuse("it is damaged, or was rewritten by another program: it does not end in its checksum");
  }
  header_.tensors.pop_back();
  sealed_ = true;
}

void Reader::read(std::span<std::byte> to) {
  while (!to.empty()) {
    const std::span<std::byte> piece = to.first(std::min(to.size(), kPieceBytes));
    if (source_->read(piece) != piece.size()) refuse("it is cut short");
    checksum_->add(piece);
    to = to.subspan(piece.size());
  }
}

void Reader::skip(std::uint64_t bytes) {
  std::vector<std::byte> piece(std::min<std::uint64_t>(bytes, kPieceBytes));
  while (bytes > 0) {
    const std::size_t count = std::min<std::uint64_t>(bytes, piece.size());
    read(std::span(piece).first(count));
    bytes -= count;
  }
}

void Reader::finish() {
  if (!sealed_) return;
  const std::uint64_t found = checksum_->value();
  std::uint64_t stored = 0;
  read(std::as_writable_bytes(std::span(&stored, 1)));
  if (stored != found) refuse("it is damaged: its checksum does not match its contents");
}

Writer::Writer(std::unique_ptr<Sink> sink, Header header, bool sealed)
    : sink_(std::move(sink)), checksum_(std::make_unique<Checksum>()), sealed_(sealed) {
  if (sealed) header.tensors.push_back({.name = kSeal, .dtype = "U8", .shape = {8}, .end = 8});
  std::uint64_t reached = 0;
  for (TensorInfo& tensor : header.tensors) {
    const std::uint64_t bytes = tensor.end - tensor.begin;
    tensor.begin = reached;
    tensor.end = reached += bytes;
  }
  const std::string json = format_header(header);
  const std::uint64_t length = json.size();
  write(std::as_bytes(std::span(&length, 1)));
  write(std::as_bytes(std::span(json)));
}

Writer::~Writer() = default;

void Writer::write(std::span<const std::byte> from) {
  while (!from.empty()) {
    const std::span<const std::byte> piece = from.first(std::min(from.size(), kPieceBytes));
    checksum_->add(piece);
    sink_->write(piece);
    from = from.subspan(piece.size());
  }
}

void Writer::finish() {
  if (sealed_) {
    const std::uint64_t value = checksum_->value();
    sink_->write(std::as_bytes(std::span(&value, 1)));
  }
  sink_->finish();
}

}  // namespace ampengine::io
