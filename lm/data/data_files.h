#pragma once

#include <list>

#include "base/value_json.h"
#include "data/file_format.h"
#include "data/scratch_file.h"
#include "data/token_ids.h"

namespace ampengine::lm {

enum class DataKind : std::uint8_t { kText, kSamples, kTokenIds };

/// Files of one kind. They can be read several times, a piece at a time.
class DataFiles {
 public:
  /// Each of `data` is a file, a pipe or a folder.
  DataFiles(const std::vector<std::filesystem::path>& data, const DataOptions& options);

  [[nodiscard]] DataKind kind() const { return kind_; }

  /// The files' texts, one after the other, in blocks.
  void for_each_block(const std::function<void(std::string_view)>& use) const;
  /// An error from `use` gets the file's name and the record's place in it.
  void for_each_record(const UseValue& use) const;
  /// Throws for an id that is not below `limit`.
  void for_each_ids(std::int64_t limit, const UseIds& use) const;

 private:
  struct File {
    [[nodiscard]] ByteReader open() const { return {path, name}; }

    std::filesystem::path path;
    std::filesystem::path name;  ///< For messages. It is another for a pipe's copy.
    FileFormat format;
  };
  using ShowPosition = std::function<void(std::uint64_t)>;

  void add(const std::filesystem::path& data, const DataOptions& options);
  void for_each_file(const std::function<void(const File&, const ShowPosition&)>& use) const;

  std::vector<File> files_;
  std::list<ScratchFile> copies_of_pipes_;
  DataKind kind_ = DataKind::kText;
  OnProgress on_progress_;
};

}  // namespace ampengine::lm
