#include <streambuf>

#include "base/text.h"
#include "data/records.h"

namespace ampengine::lm {
namespace {

/// A `TextReader` as the parser wants it.
class TextBuffer final : public std::streambuf {
 public:
  TextBuffer(TextReader text, RecordSink& sink) : text_(std::move(text)), sink_(&sink) {}

  /// The block that is being read, which at the start is the first.
  std::string_view block() {
    sgetc();
    return block_;
  }
  void end_record() { record_bytes_ = 0; }

 protected:
  int_type underflow() override {
    RecordSink::check_size(record_bytes_);
    block_ = text_.read();
    record_bytes_ += block_.size();
    sink_->show_position(text_.position());
    setg(block_.data(), block_.data(), block_.data() + block_.size());
    return block_.empty() ? traits_type::eof() : traits_type::to_int_type(block_[0]);
  }

 private:
  TextReader text_;
  RecordSink* sink_;
  std::string block_;
  std::size_t record_bytes_ = 0;
};

Value parse_line(std::string_view line) {
  try {
    return parse_value(line);
  } catch (const std::runtime_error& error) {
    std::string cause = error.what();
    // The parser counts its own lines, of which it has seen one.
    if (cause.starts_with("parse error at line")) cause.erase(0, cause.find("column"));
    throw std::runtime_error("it is not one whole JSON object in UTF-8: " + cause);
  }
}

}  // namespace

void read_json_records(TextReader text, RecordSink& sink) {
  TextBuffer buffer(std::move(text), sink);
  std::istream stream(&buffer);
  stream.exceptions(std::ios::badbit);
  const std::string_view start = without_leading_space(buffer.block());
  const std::size_t line_end = start.find('\n');
  if (!start.starts_with('[') &&
      (line_end == std::string::npos || trimmed(start.substr(0, line_end)).ends_with('}'))) {
    for (std::string line; std::getline(stream, line); ++sink.number, buffer.end_record()) {
      if (!without_leading_space(line).empty()) sink.use(parse_line(line));
    }
    return;
  }
  sink.unit = "record";
  while (!stream.eof() && !(stream >> std::ws).eof()) {
    parse_items(stream, [&](const Value& record) {
      sink.use(record);
      ++sink.number;
      buffer.end_record();
    });
  }
}

}  // namespace ampengine::lm
