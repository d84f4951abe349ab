#include "hub/hub.h"

#include <strings.h>
#include <sys/file.h>

#include <algorithm>
#include <cctype>
#include <iostream>

#include "hub/download.h"
#include "hub/whole_file.h"
#include "model/file_names.h"
#include "model/model_folder.h"
#include "run/environment.h"
#include "text/text.h"

namespace gpt {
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
  return std::string(without_leading_space(without_trailing_space(read_bytes(file))));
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

bool is_complete(const fs::path& folder) {
  return exists(folder / kConfigFile) && has_tokenizer(folder) &&
         std::ranges::all_of(weight_files(folder),
                             [](const fs::path& file) { return exists(file); });
}

/// One revision of a model. Its files are in snapshots/COMMIT, and refs/REVISION names the commit.
class Repository {
 public:
  Repository(std::string name, std::string revision)
      : name_(std::move(name)),
        revision_(std::move(revision)),
        root_(path_in("HF_HUB_CACHE", path_in("HUGGINGFACE_HUB_CACHE", hub_home() / "hub")) /
              ("models--" + with_slashes_as(name_, "--"))) {}

  [[nodiscard]] std::optional<fs::path> cached() const {
    const std::string known = first_word_in(root_ / "refs" / revision_);
    const fs::path folder = snapshot(is_plain_path(known) ? known : "");
    return is_complete(folder) ? std::optional(folder) : std::nullopt;
  }

  fs::path fetch() {
    const fs::path locks = root_.parent_path() / ".locks" / root_.filename();
    fs::create_directories(locks);
    // Of several processes, one downloads and the others wait.
    const std::unique_ptr<std::FILE, int (*)(std::FILE*)> lock(
        std::fopen((locks / "ampengine.lock").c_str(), "ae"), std::fclose);
    if (lock) flock(fileno(lock.get()), LOCK_EX);
    if (const auto folder = cached()) return *folder;

    // The config tells the commit, and whether the rest is worth fetching.
    require_file(kConfigFile);
    const fs::path folder = snapshot(commit_.value_or(""));
    read_config(folder);
    std::cout << "fetching " << name_ << " into " << printable(root_.string()) << '\n'
              << std::flush;
    if (const std::string commit = folder.filename(); commit != revision_) {
      fs::create_directories((root_ / "refs" / revision_).parent_path());
      write_bytes(root_ / "refs" / revision_, commit);
    }
    // What `is_complete` looks for comes last, so that a folder that has it has all the rest too.
    for (const char* file :
         {kGenerationFile, kTokenizerConfigFile, kSpecialTokensFile, kAddedTokensFile,
          kChatTemplateFile, kTokenizerFile, kVocabularyFile, kMergesFile})
      fetch_file(file);
    if (!has_tokenizer(folder))
      throw std::runtime_error("it has neither tokenizer.json, nor vocab.json and merges.txt");
    if (!fetch_file(kWeightsFile) && !fetch_file(kShardIndexFile))
      throw std::runtime_error("it has no weights in safetensors files (error 404)");
    for (const fs::path& shard : weight_files(folder)) require_file(shard.filename());
    return folder;
  }

 private:
  /// A plain file server names no commit, and then the revision stands for it.
  [[nodiscard]] fs::path snapshot(const std::string& commit) const {
    return root_ / "snapshots" / with_slashes_as(commit.empty() ? revision_ : commit, "--");
  }

  void require_file(const std::string& file) {
    if (!fetch_file(file))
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
    const fs::path part = root_ / "blobs" / (commit_.value_or("") + "-" + file + ".incomplete");
    fs::create_directories(part.parent_path());
    if (commit_.value_or("").empty()) fs::remove(part);
    try {
      const auto commit = download({.url = address(file), .token = access_token(), .file = part});
      if (commit) keep(part, file, *commit);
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
  fs::path root_;
  std::optional<std::string> commit_;  ///< Known from the first file on.
};

}  // namespace

fs::path find_model(const std::string& source, const std::optional<std::string>& revision) {
  if (fs::is_directory(source)) {
    if (!revision) return source;
    throw std::runtime_error("--revision is for a model's name, and " + in_quotes(source) +
                             " is a folder");
  }
  if (fs::exists(source) || !is_plain_path(source) || std::ranges::count(source, '/') > 1) {
    throw std::runtime_error("--init-from " + in_quotes(source) +
                             " is neither a folder nor a model name such as distilbert/distilgpt2");
  }
  if (revision && !is_plain_path(*revision))
    throw std::runtime_error("--revision " + in_quotes(*revision) + " is no branch, tag or commit");
  try {
    Repository repository(source, revision.value_or("main"));
    if (const auto folder = repository.cached()) return *folder;
    if (is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"))
      throw std::runtime_error("it is not in the cache, and HF_HUB_OFFLINE forbids a download");
    return repository.fetch();
  } catch (const std::runtime_error& error) {
    throw std::runtime_error("--init-from " + in_quotes(source) +
                             " is not a folder, and as a model name: " + error.what());
  }
}

}  // namespace gpt
