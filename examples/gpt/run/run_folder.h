#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "run/settings.h"

namespace gpt {

/// A folder of its own, since transformers would apply an adapter that lay beside it once more.
inline constexpr const char* kMergedFolder = "merged";

/// `--out` or, without it, the newest of runs/gpt, runs/gpt-2 and so on. With `unused`, the next.
std::filesystem::path output_folder(const Settings& settings, bool unused);

/// Whether a run has written its model or adapter there.
bool has_finished_model(const std::filesystem::path& folder);

/// A run's folder, locked against other runs for as long as this lives.
class RunFolder {
 public:
  /// Each flag that a resumed run must repeat, and its value.
  using Identity = std::map<std::string, std::string>;

  /// Throws if the folder holds a run, unless `--overwrite` is given, or `--resume` and that run
  /// has the same identity. `sources` are the folders that the first weights come from.
  RunFolder(const Settings& settings, const Identity& identity,
            const std::vector<std::filesystem::path>& sources);
  ~RunFolder();
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;

  /// That of the run in a folder. Empty if there is none.
  static Identity identity_in(const std::filesystem::path& folder);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path checkpoint(std::int64_t step) const;
  /// The newest first.
  [[nodiscard]] std::vector<std::filesystem::path> checkpoints() const;
  /// Removes all checkpoints but the newest two.
  void prune() const;

 private:
  void claim(const Settings& settings, const Identity& identity,
             const std::vector<std::filesystem::path>& sources) const;

  std::filesystem::path path_;
  int lock_ = -1;
};

}  // namespace gpt
