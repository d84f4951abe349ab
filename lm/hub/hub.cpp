#include "ampengine/lm/hub/hub.h"

#include <strings.h>
#include <sys/file.h>

#include <algorithm>
#include <cctype>

#include "ampengine/base/logging.h"
#include "base/environment.h"
#include "base/file_names.h"
#include "base/json_file.h"
#include "base/text.h"
#include "config/model_folder.h"
#include "hub/download.h"
#include "hub/whole_file.h"

namespace ampengine::lm {
namespace {

namespace fs = std::filesystem;

/// Words with slashes between them. Nothing else may go into an address or a path.
bool is_plain_path(const std::string& name) {
  bool at_start = true;
  for (const unsigned char c : name) {
    if (std::isalnum(c) == 0 &&
        (at_start || std::string_view("/._-").find(static_cast<char>(c)) == std::string_view::npos))
      return false;
    at_start = c == '/';
  }
  return !at_start;
}

std::string with_slashes_as(const std::string& text, const char* replacement) {
  std::string result;
  for (const char c : text) result += c == '/' ? std::string(replacement) : std::string(1, c);
  return result;
}

bool is_on(const char* name) {
  const std::string value = variable(name).value_or("");
  return std::ranges::any_of(std::array{"1", "on", "yes", "true"},
                             [&](const char* yes) { return strcasecmp(value.c_str(), yes) == 0; });
}

fs::path path_in(const char* name, const fs::path& otherwise) {
  const std::string value = variable(name).value_or(otherwise);
  return value.starts_with("~/") ? variable("HOME").value_or(".") + value.substr(1) : value;
}

fs::path user_cache() { return path_in("XDG_CACHE_HOME", "~/.cache"); }
fs::path hub_home() { return path_in("HF_HOME", user_cache() / "huggingface"); }

std::string first_word_in(const fs::path& file) {
  if (!fs::is_regular_file(file)) return "";
  return std::string(trimmed(read_bytes(file)));
}

std::string access_token() {
  if (is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return "";
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    if (const auto token = variable(name)) return std::string(without_trailing_space(*token));
  }
  return first_word_in(path_in("HF_TOKEN_PATH", hub_home() / "token"));
}

bool has_tokenizer(const fs::path& folder) {
  return exists(folder / kTokenizerFile) ||
         (exists(folder / kVocabularyFile) && exists(folder / kMergesFile));
}

/// As in transformers, a name that has an adapter stands for that, whatever weights it has too.
bool is_complete(const fs::path& folder) {
  if (exists(folder / kAdapterConfigFile)) return exists(folder / kAdapterWeightsFile);
  return exists(folder / kConfigFile) && has_tokenizer(folder) &&
         std::ranges::all_of(weight_files(folder),
                             [](const fs::path& file) { return exists(file); });
}

/// One revision of a model. Its files are in snapshots/COMMIT, and refs/REVISION names the commit.
class Repository {
 public:
  Repository(std::string name, const HubOptions& options)
      : name_(std::move(name)),
        revision_(options.revision.value_or("main")),
        on_progress_(options.on_progress),
        root_(path_in("HF_HUB_CACHE", path_in("HUGGINGFACE_HUB_CACHE", hub_home() / "hub")) /
              ("models--" + with_slashes_as(name_, "--"))) {}

  [[nodiscard]] std::optional<fs::path> cached() const {
    const std::string known = first_word_in(root_ / "refs" / revision_);
    const fs::path folder = snapshot(is_plain_path(known) ? known : "");
    return is_complete(folder) ? std::optional(folder) : std::nullopt;
  }

  fs::path fetch() {
    const auto lock = locked();
    if (const auto folder = cached()) return *folder;

    // A config tells the commit, and whether the rest is worth fetching.
    const bool has_config = fetch_file(kConfigFile);
    const bool is_adapter = fetch_file(kAdapterConfigFile);
    if (!has_config && !is_adapter) refuse_absent(kConfigFile);
    const fs::path folder = snapshot(commit_.value_or(""));
    is_adapter ? void(read_adapter_config(folder)) : void(read_config(folder));
    detail::log(LogLevel::kInfo, "fetching " + name_ + " into " + printable(root_.string()));
    if (const std::string commit = folder.filename(); commit != revision_) {
      fs::create_directories((root_ / "refs" / revision_).parent_path());
      write_bytes(root_ / "refs" / revision_, commit);
    }
    // What `is_complete` looks for comes last, so that a folder that has it has all the rest too.
    for (const char* file : {kGenerationFile, kTokenizerConfigFile, kSpecialTokensFile,
                             kAddedTokensFile, kSentencePieceFile})
      fetch_file(file);
    if (fetch_file(kChatTemplateFile)) fetch_file(kToolTemplateFile);
    for (const char* file : {kTokenizerFile, kVocabularyFile, kMergesFile}) fetch_file(file);
    if (is_adapter) {
      if (!fetch_file(kAdapterWeightsFile)) refuse_absent(kAdapterWeightsFile);
      return folder;
    }
    if (!has_tokenizer(folder))
      throw std::runtime_error("it has neither tokenizer.json, nor vocab.json and merges.txt");
    if (!fetch_file(kWeightsFile) && !fetch_file(kShardIndexFile))
      throw std::runtime_error("it has no weights in safetensors files (error 404)");
    for (const fs::path& shard : weight_files(folder)) {
      if (!fetch_file(shard.filename())) refuse_absent(shard.filename());
    }
    return folder;
  }

  /// Python may have fetched only some kinds of file. A model whose template is then missing would
  /// pass for a base model, so the server is asked, unless it is known to have none.
  void fetch_missing_template(const fs::path& folder) {
    commit_ = folder.filename();
    if (exists(folder / kChatTemplateFile) || exists(mark_of_absent(kChatTemplateFile)) ||
        read_json_if_present(folder / kTokenizerConfigFile).contains("chat_template"))
      return;
    const auto lock = locked();
    // If the branch has moved on, the file must still be the cached commit's.
    for (const std::string& revision : {std::string(revision_), folder.filename().string()}) {
      revision_ = revision;
      try {
        if (fetch_file(kChatTemplateFile)) fetch_file(kToolTemplateFile);
        return;
      } catch (const std::runtime_error& error) {
        if (revision != commit_) continue;
        detail::log(LogLevel::kWarning,
                    "cannot tell whether " + name_ + " has a chat template: " + error.what());
        return;
      }
    }
  }

 private:
  /// Of several processes, one downloads and the others wait.
  [[nodiscard]] std::shared_ptr<std::FILE> locked() const {
    const fs::path locks = root_.parent_path() / ".locks" / root_.filename();
    std::error_code read_only;
    fs::create_directories(locks, read_only);
    std::FILE* file = std::fopen((locks / "ampengine.lock").c_str(), "ae");
    if (file == nullptr) return nullptr;
    flock(fileno(file), LOCK_EX);
    return {file, std::fclose};
  }

  /// Hugging Face's client notes in this way that the server has no such file.
  [[nodiscard]] fs::path mark_of_absent(const std::string& file) const {
    return root_ / ".no_exist" / snapshot(commit_.value_or("")).filename() / file;
  }

  /// A plain file server names no commit, and then the revision stands for it.
  [[nodiscard]] fs::path snapshot(const std::string& commit) const {
    return root_ / "snapshots" / with_slashes_as(commit.empty() ? revision_ : commit, "--");
  }

  [[noreturn]] void refuse_absent(const std::string& file) const {
    throw std::runtime_error("the server has no " + address(file) + " (error 404)");
  }

  [[nodiscard]] std::string address(const std::string& file) const {
    std::string endpoint = variable("HF_ENDPOINT").value_or("https://huggingface.co");
    if (endpoint.ends_with('/')) endpoint.pop_back();
    return endpoint + "/" + name_ + "/resolve/" + with_slashes_as(revision_, "%2F") + "/" + file;
  }

  /// False if the server does not have it.
  bool fetch_file(const std::string& file) {
    if (commit_ && exists(snapshot(*commit_) / file)) return true;
    // What a killed process left is of use only if it is known to be of the same commit.
    const fs::path part =
        root_ / "blobs" /
        (commit_.value_or("") + "-" + with_slashes_as(file, "--") + ".incomplete");
    fs::create_directories(part.parent_path());
    if (commit_.value_or("").empty()) fs::remove(part);
    try {
      const auto commit = download({.url = address(file),
                                    .token = access_token(),
                                    .file = part,
                                    .on_progress = on_progress_});
      if (commit) keep(part, file, *commit);
      if (!commit && commit_ && file == kChatTemplateFile) {
        fs::create_directories(mark_of_absent(file).parent_path());
        write_bytes(mark_of_absent(file), "");
      }
      fs::remove(part);
      return commit.has_value();
    } catch (...) {
      fs::remove(part);
      throw;
    }
  }

  void keep(const fs::path& part, const std::string& file, const std::string& named_commit) {
    const std::string commit =
        is_plain_path(named_commit) && named_commit.find('/') == std::string::npos ? named_commit
                                                                                   : "";
    if (!commit_) commit_ = commit;
    if (!commit.empty() && !commit_->empty() && commit != commit_)
      throw std::runtime_error("it changed on the server during the download; try again");
    const fs::path target = snapshot(*commit_) / file;
    if (const std::string fault = fault_in(part, target); !fault.empty())
      throw std::runtime_error("what came from " + address(file) + " is " + fault);
    fs::create_directories(target.parent_path());
    if (!exists(target)) fs::rename(part, target);
  }

  std::string name_;
  std::string revision_;
  OnProgress on_progress_;
  fs::path root_;
  std::optional<std::string> commit_;  ///< Known from the first file on.
};

}  // namespace

fs::path find_model(const std::string& source, const HubOptions& options) {
  if (fs::is_directory(source)) {
    if (!options.revision) return source;
    throw std::runtime_error("a revision is for a model's name, and " + in_quotes(source) +
                             " is a folder");
  }
  if (fs::exists(source) || !is_plain_path(source) || std::ranges::count(source, '/') > 1) {
    throw std::runtime_error(in_quotes(source) +
                             " is neither a folder nor a model name such as distilbert/distilgpt2");
  }
  if (options.revision && !is_plain_path(*options.revision)) {
    throw std::runtime_error("the revision " + in_quotes(*options.revision) +
                             " is no branch, tag or commit");
  }
  try {
    Repository repository(source, options);
    const bool is_offline = is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE");
    if (const auto folder = repository.cached()) {
      if (!is_offline) repository.fetch_missing_template(*folder);
      return *folder;
    }
    if (is_offline)
      throw std::runtime_error("it is not in the cache, and HF_HUB_OFFLINE forbids a download");
    return repository.fetch();
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(in_quotes(source) +
                             " is not a folder, and as a model name: " + error.what());
  }
}

}  // namespace ampengine::lm
