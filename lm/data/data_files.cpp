#include "data/data_files.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <system_error>

#include "base/text.h"
#include "data/records.h"

namespace ampengine::lm {

namespace fs = std::filesystem;

DataFiles::DataFiles(const std::vector<fs::path>& data, const DataOptions& options)
    : on_progress_(options.on_progress) {
  if (data.empty()) throw std::invalid_argument("read_corpus: no file is given");
  for (const fs::path& each : data) {
    for (const fs::path& file : fs::is_directory(each) ? files_under(each) : std::vector{each})
      add(file, options);
  }
  if (files_.empty()) throw std::runtime_error(in_quotes(data.front()) + " is empty");
}

void DataFiles::add(const fs::path& data, const DataOptions& options) {
  fs::path path = data;
  if (!fs::is_regular_file(data)) {
    ByteReader pipe(data, data);
    ScratchFile& copy = copies_of_pipes_.emplace_back();
    for (std::string block; !(block = pipe.read()).empty();) copy.append(block);
    path = copy.path();
  }
  const FileFormat format = format_of(path, data, options);
  if (format == FileFormat::kEmpty) return;
  const DataKind kind = format == FileFormat::kText       ? DataKind::kText
                        : format == FileFormat::kTokenIds ? DataKind::kTokenIds
                                                          : DataKind::kSamples;
  if (!files_.empty() && kind != kind_) {
    throw std::runtime_error(
        in_quotes(files_.front().name) + " and " + in_quotes(data) +
        " are not of one kind; a folder must hold only text, only samples or only .bin files");
  }
  kind_ = kind;
  files_.push_back({.path = path, .name = data, .format = format});
}

void DataFiles::for_each_file(
    const std::function<void(const File&, const ShowPosition&)>& use) const {
  std::uint64_t total = 0;
  for (const File& file : files_) total += fs::file_size(file.path);
  std::uint64_t done = 0;
  for (const File& file : files_) {
    use(file, [&](std::uint64_t position) {
      if (on_progress_) on_progress_(done + position, total);
    });
    done += fs::file_size(file.path);
  }
}

void DataFiles::for_each_block(const std::function<void(std::string_view)>& use) const {
  for_each_file([&](const File& file, const ShowPosition& show) {
    TextReader text(file.open());
    for (std::string block; !(block = text.read()).empty(); show(text.position())) use(block);
  });
}

void DataFiles::for_each_record(const UseValue& use) const {
  for_each_file([&](const File& file, const ShowPosition& show) {
    RecordSink sink{.use = use, .show_position = show};
    const auto open = [&] { return TextReader(file.open()); };
    const auto placed = [&](const std::exception& error) {
      return fmt::format("{}, {} {}: {}", in_quotes(file.name), sink.unit, sink.number,
                         error.what());
    };
    try {
      if (file.format == FileFormat::kJson) return read_json_records(open(), sink);
      file.format == FileFormat::kTable ? read_table(open, sink) : read_parquet(file.path, sink);
    } catch (const std::system_error&) {
      throw;  // a full disk is not the record's fault
    } catch (const UnknownColumns& error) {
      throw UnknownColumns(placed(error));
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(placed(error));
    }
  });
}

void DataFiles::for_each_ids(std::int64_t limit, const UseIds& use) const {
  for_each_file(
      [&](const File& file, const ShowPosition& show) { read_ids(file.open(), limit, use, show); });
}

}  // namespace ampengine::lm
