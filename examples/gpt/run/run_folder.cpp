#include "run/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <system_error>

#include "base/file_names.h"
#include "base/json_file.h"

namespace gpt {
namespace {

namespace fs = std::filesystem;

constexpr const char* kIdentityFile = "run.json";
/// All that a run writes besides checkpoints. The identity is written first and removed last.
std::vector<fs::path> own_files() {
  std::vector<fs::path> model = {lm::kWeightsFile, lm::kConfigFile, lm::kGenerationFile,
                                 lm::kSymbolsFile};
  model.insert(model.end(), lm::kTokenizerFiles.begin(), lm::kTokenizerFiles.end());
  std::vector<fs::path> files = model;
  for (const fs::path& file : model) files.push_back(kMergedFolder / file);
  files.insert(files.end(), {lm::kAdapterWeightsFile, lm::kAdapterConfigFile, "metrics.jsonl",
                             "report.html", "trace.json", kIdentityFile});
  return files;
}
constexpr std::string_view kCheckpointStart = "checkpoint-";
constexpr std::string_view kCheckpointEnd = ".safetensors";

/// The number in a name of the form `start`, digits, `end`, or else -1.
std::int64_t number_in(std::string_view name, std::string_view start, std::string_view end) {
  if (!name.starts_with(start)) return -1;
  std::int64_t number = -1;
  const char* last = name.data() + name.size();
  const char* rest = std::from_chars(name.data() + start.size(), last, number).ptr;
  return std::string_view(rest, last) == end ? number : -1;
}

}  // namespace

fs::path output_folder(const Settings& settings, bool unused) {
  if (settings.out) return *settings.out;
  const fs::path runs = "runs";
  std::int64_t newest = fs::exists(runs / "gpt") ? 1 : 0;
  std::error_code no_runs_yet;
  for (const auto& entry : fs::directory_iterator(runs, no_runs_yet)) {
    newest = std::max(newest, number_in(entry.path().filename().string(), "gpt-", ""));
  }
  const std::uint64_t number = static_cast<std::uint64_t>(newest) + (unused ? 1 : 0);
  return runs / (number <= 1 ? "gpt" : "gpt-" + std::to_string(number));
}

bool has_finished_model(const fs::path& folder) {
  return exists(folder / lm::kWeightsFile) || exists(folder / lm::kShardIndexFile) ||
         exists(folder / lm::kAdapterWeightsFile);
}

RunFolder::RunFolder(const Settings& settings, const Identity& identity,
                     const std::vector<fs::path>& sources)
    : path_(output_folder(settings, !settings.resume && !settings.overwrite)) {
  std::error_code error;
  fs::create_directories(path_, error);
  if (!error) lock_ = open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (lock_ < 0) {
    throw std::system_error(error ? error : std::error_code(errno, std::generic_category()),
                            "cannot write " + lm::in_quotes(path_));
  }
  try {
    if (flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      throw std::runtime_error("another run is using " + lm::in_quotes(path_) +
                               "; stop it, or choose another --out");
    }
    claim(settings, identity, sources);
  } catch (...) {
    close(lock_);
    throw;
  }
}

RunFolder::~RunFolder() { close(lock_); }

void RunFolder::claim(const Settings& settings, const Identity& identity,
                      const std::vector<fs::path>& sources) const {
  // Where a file cannot be made without a name, a kill during a save leaves one of these.
  for (const auto& entry : fs::directory_iterator(path_)) {
    if (settings.resume && number_in(entry.path().filename().string(), ".ampengine-", ".tmp") >= 0)
      fs::remove(entry.path());
  }
  if (settings.resume && fs::exists(path_ / kIdentityFile)) {
    Identity saved = identity_in(path_);
    std::string changes;
    Identity now = identity;
    for (const auto& item : saved) now.emplace(item.first, "not given");
    for (const auto& [flag, value] : now) {
      saved.emplace(flag, "not given");
      if (saved[flag] != value)
        changes.append(changes.empty() ? "" : ", ")
            .append(flag)
            .append(" was ")
            .append(saved[flag])
            .append(" and is now ")
            .append(value);
    }
    if (changes.empty()) return;
    throw std::runtime_error(lm::in_quotes(path_) + " holds another run: " + changes +
                             "; repeat its flags, or choose another --out");
  }
  if (fs::exists(path_ / lm::kShardIndexFile))
    throw std::runtime_error(lm::in_quotes(path_) +
                             " holds a model that no run wrote; choose another --out");
  std::vector<fs::path> present = checkpoints();
  for (const fs::path& name : own_files()) {
    if (fs::exists(path_ / name)) present.push_back(path_ / name);
  }
  if (!present.empty() && !settings.overwrite) {
    throw std::runtime_error(
        lm::in_quotes(path_) + " already holds " + present.front().filename().string() +
        (settings.resume ? ", but no run to resume; " : "; pass --resume to go on with its run, ") +
        "--overwrite to replace it, or another --out");
  }
  std::error_code no_such_folder;
  for (const fs::path& source : sources) {
    if (fs::equivalent(source, path_, no_such_folder) ||
        fs::equivalent(source, path_ / kMergedFolder, no_such_folder)) {
      throw std::runtime_error(
          "--out is the folder of --init-from, whose model would be lost; choose another");
    }
  }
  for (const fs::path& file : present) fs::remove(file);
  lm::write_json(path_ / kIdentityFile, identity);
}

RunFolder::Identity RunFolder::identity_in(const fs::path& folder) {
  if (!fs::exists(folder / kIdentityFile)) return {};
  return lm::read_json(folder / kIdentityFile,
                       [](const lm::Json& json) { return json.get<Identity>(); });
}

fs::path RunFolder::checkpoint(std::int64_t step) const {
  return path_ / std::string(kCheckpointStart).append(std::to_string(step)).append(kCheckpointEnd);
}

std::vector<fs::path> RunFolder::checkpoints() const {
  const auto step = [](const fs::path& file) {
    return number_in(file.filename().string(), kCheckpointStart, kCheckpointEnd);
  };
  std::vector<fs::path> files;
  for (const auto& entry : fs::directory_iterator(path_)) {
    if (step(entry.path()) >= 0) files.push_back(entry.path());
  }
  std::ranges::sort(files, std::greater(), step);
  return files;
}

void RunFolder::prune() const {
  constexpr std::size_t kKept = 2;
  const std::vector<fs::path> files = checkpoints();
  for (std::size_t i = kKept; i < files.size(); ++i) fs::remove(files[i]);
}

}  // namespace gpt
