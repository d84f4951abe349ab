#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "data/scratch_file.h"
#include "run/progress.h"
#include "text/text_reader.h"

namespace gpt {

enum class DataKind : std::uint8_t {
  kText,
  kSamples,   ///< JSON Lines.
  kTokenIds,  ///< nanoGPT's or llm.c's .bin files.
};

/// The files of `--data`, all of one kind. They can be read several times, a piece at a time.
class DataFiles {
 public:
  struct Options {
    bool any_bytes = false;  ///< A binary file is text too.
    bool any_text = false;   ///< So is JSON Lines.
    bool quiet = false;      ///< No progress bar.
  };

  /// `data` is a file, a pipe or a folder; unset, it is this project's docs and sources.
  DataFiles(const std::optional<std::filesystem::path>& data, const Options& options);

  [[nodiscard]] DataKind kind() const { return kind_; }

  /// The files' texts, one after the other, in blocks.
  void for_each_block(const std::function<void(std::string_view)>& use) const;
  /// The lines that are not blank. An error from `use` gets the file's name and the line's number.
  void for_each_line(const std::function<void(std::string_view)>& use) const;
  /// Throws for an id that is not below `limit`.
  void for_each_ids(std::int64_t limit,
                    const std::function<void(std::span<const std::int32_t>)>& use) const;

 private:
  struct File {
    std::filesystem::path path;
    std::filesystem::path name;  ///< For messages. It is another for a pipe's copy.
  };
  using ShowPosition = std::function<void(std::uint64_t)>;

  void add(const std::filesystem::path& data);
  void for_each_file(const std::function<void(ByteReader, const ShowPosition&)>& use) const;

  std::vector<File> files_;
  std::optional<ScratchFile> copy_of_pipe_;
  DataKind kind_ = DataKind::kText;
  bool quiet_;
};

}  // namespace gpt
