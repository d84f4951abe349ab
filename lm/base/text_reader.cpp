#include "base/text_reader.h"

#include <zlib.h>

#include <array>
#include <cerrno>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "base/text.h"

namespace ampengine::lm {

ByteReader::ByteReader(const std::filesystem::path& file, std::filesystem::path name)
    : name_(std::move(name)), stream_(gzopen(file.c_str(), "rbe"), gzclose) {
  if (!stream_)
    throw std::system_error(errno, std::generic_category(), "cannot read " + in_quotes(name_));
}

std::string ByteReader::read(std::size_t size) {
  std::string bytes(size, '\0');
  bytes.resize(gzfread(bytes.data(), 1, size, stream_.get()));
  int status = Z_OK;
  gzerror(stream_.get(), &status);
  if (status == Z_ERRNO)
    throw std::system_error(errno, std::generic_category(), "cannot read " + in_quotes(name_));
  if (status != Z_OK) {
    throw std::runtime_error(in_quotes(name_) + " is a gzip file that is " +
                             (status == Z_BUF_ERROR ? "cut short" : "damaged"));
  }
  return bytes;
}

std::uint64_t ByteReader::position() const {
  return static_cast<std::uint64_t>(gzoffset(stream_.get()));
}

TextReader::TextReader(ByteReader bytes) : bytes_(std::move(bytes)), pending_(bytes_.read(4)) {
  using std::string_view_literals::operator""sv;
  constexpr std::array<std::pair<std::string_view, const char*>, 5> kMarks = {
      {{"\xEF\xBB\xBF", nullptr},
       {"\xFF\xFE\0\0"sv, "UTF-32LE"},
       {"\0\0\xFE\xFF"sv, "UTF-32BE"},
       {"\xFF\xFE", "UTF-16LE"},
       {"\xFE\xFF", "UTF-16BE"}}};
  for (const auto& [mark, encoding] : kMarks) {
    if (!pending_.starts_with(mark)) continue;
    pending_.erase(0, converted_ = mark.size());
    encoding_ = encoding;
    break;
  }
}

std::string TextReader::read_utf8() {
  pending_ += bytes_.read();
  if (encoding_ == nullptr) return std::exchange(pending_, {});
  std::string_view rest = pending_;
  std::string text = convert(rest, encoding_, "UTF-8");
  if (text.empty() && !rest.empty()) {
    throw std::runtime_error(in_quotes(bytes_.name()) + " is marked as " + encoding_ +
                             " but is damaged at byte " + std::to_string(converted_) +
                             "; save it as UTF-8");
  }
  converted_ += pending_.size() - rest.size();
  pending_.erase(0, pending_.size() - rest.size());
  return text;
}

std::string TextReader::read() {
  for (std::string text; !(text = read_utf8()).empty();) {
    std::size_t kept = 0;
    for (const char c : text) {
      if (!std::exchange(after_return_, c == '\r') || c != '\n')
        text[kept++] = c == '\r' ? '\n' : c;
    }
    text.resize(kept);
    if (kept > 0) return text;
  }
  return {};
}

std::string read_text(const std::filesystem::path& file) {
  TextReader reader(ByteReader(file, file));
  std::string text;
  for (std::string block; !(block = reader.read()).empty();) text += block;
  if (text.empty()) throw std::runtime_error(in_quotes(file) + " is empty");
  return text;
}

}  // namespace ampengine::lm
