// CSV and TSV, through libcsv.
#include <csv.h>
#include <spdlog/fmt/fmt.h>
#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "base/text.h"
#include "data/records.h"

namespace ampengine::lm {
namespace {

using Row = std::vector<std::string>;

struct Dialect {
  char separator = ',';
  char quote = '"';
};

/// Calls `use` for each row. Returns false at a quote that is out of place.
bool parse_rows(TextReader text, Dialect dialect, const RecordSink& sink,
                const std::function<void(Row&)>& use) {
  csv_parser parser{};
  csv_init(&parser, CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL);
  const std::unique_ptr<csv_parser, void (*)(csv_parser*)> owner(&parser, csv_free);
  csv_set_delim(&parser, dialect.separator);
  csv_set_quote(&parser, dialect.quote);
  csv_set_space_func(&parser, [](unsigned char /*c*/) { return 0; });  // a cell keeps its spaces
  csv_set_blk_size(&parser, ByteReader::kBlockSize);

  // No exception may pass through libcsv, so its calls only collect. The last row is still open.
  std::vector<Row> rows(1);
  const auto on_cell = [](void* bytes, std::size_t size, void* all) {
    static_cast<std::vector<Row>*>(all)->back().emplace_back(
        size > 0 ? std::string_view(static_cast<char*>(bytes), size) : "");
  };
  const auto on_row = [](int /*end*/, void* all) {
    static_cast<std::vector<Row>*>(all)->emplace_back();
  };
  for (std::size_t open_bytes = 0;;) {
    const std::string block = text.read();
    const bool is_fine = block.empty() ? csv_fini(&parser, on_cell, on_row, &rows) == 0
                                       : csv_parse(&parser, block.data(), block.size(), on_cell,
                                                   on_row, &rows) == block.size();
    RecordSink::check_size(open_bytes = rows.size() > 1 ? 0 : open_bytes + block.size());
    std::for_each(rows.begin(), rows.end() - 1, use);
    rows.erase(rows.begin(), rows.end() - 1);
    sink.show_position(text.position());
    if (!is_fine || block.empty()) return is_fine;
  }
}

bool is_blank(const std::string& cell) { return without_leading_space(cell).empty(); }

/// Excel may name the separator in a first line. Otherwise it is the commonest in the header.
char separator_of(std::string_view text) {
  if (text.starts_with("sep=") && text.size() > 4) return text[4];
  text.remove_prefix(std::min(text.find_first_not_of(" \n"), text.size()));
  const std::string_view header = text.substr(0, text.find('\n'));
  return std::ranges::max(std::string_view("\t,;|"), {},
                          [&](char each) { return std::ranges::count(header, each); });
}

/// Spreadsheets quote the cells of a TSV file, and other programs take a quote for a letter. A file
/// is of the second kind if a quote is out of place, and no cell before it has needed quotes.
bool has_plain_quotes(TextReader text, const RecordSink& sink) {
  bool has_columns = false;
  bool needs_quotes = false;
  const bool is_fine = parse_rows(std::move(text), {.separator = '\t'}, sink, [&](const Row& row) {
    has_columns = has_columns || row.size() > 1;
    for (const std::string& cell : row)
      needs_quotes = needs_quotes || cell.find_first_of("\"\n\t") != std::string::npos;
  });
  return !is_fine && has_columns && !needs_quotes;
}

Value record_of(const Row& header, Row& row) {
  // A column without a name is an index, or is empty.
  const auto unnamed = std::ranges::find_if_not(header.rbegin(), header.rend(), is_blank).base();
  const std::ptrdiff_t named = unnamed - header.begin();
  if (std::ssize(row) < named || !std::all_of(row.begin() + named, row.end(), is_blank)) {
    throw std::runtime_error(fmt::format(
        "it has {} cells, and the header \"{}\" has {}; the header must come first, and "
        "a cell with a separator or a line end in it needs quotes",
        row.size(), excerpt(fmt::format("{}", fmt::join(header, ", "))), named));
  }
  Value::Dict record;
  for (std::size_t i = 0; std::cmp_less(i, named); ++i) {
    if (!is_blank(header[i])) record.emplace_back(trimmed(header[i]), std::move(row[i]));
  }
  return record;
}

}  // namespace

void read_table(const std::function<TextReader()>& open, RecordSink& sink) {
  sink.unit = "row";
  Dialect dialect{.separator = separator_of(open().read())};
  if (dialect.separator == '\t' && has_plain_quotes(open(), sink))
    dialect.quote = '\xFF';  // no byte of UTF-8
  Row header;
  const auto use = [&](Row& row) {
    for (const std::string& cell : row) {
      std::string_view rest = cell;
      decode_utf8(rest);
      if (!rest.empty()) throw std::runtime_error("it is not UTF-8; save the table as CSV UTF-8");
    }
    if (!std::ranges::all_of(row, is_blank) && !(sink.number == 1 && row[0].starts_with("sep="))) {
      if (!header.empty()) sink.use(record_of(header, row));
      if (header.empty()) header = row;
    }
    ++sink.number;
  };
  if (!parse_rows(open(), dialect, sink, use)) {
    throw std::runtime_error(
        "a quote is out of place or never closed; put the whole cell in quotes, and write each "
        "quote inside it twice");
  }
}

}  // namespace ampengine::lm
