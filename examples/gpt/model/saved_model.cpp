#include "model/saved_model.h"

#define XXH_INLINE_ALL
#include <spdlog/fmt/fmt.h>
#include <xxhash.h>

#include <utility>

#include "hub/hub.h"
#include "model/file_names.h"
#include "run/run_folder.h"
#include "text/text.h"
#include "text/text_reader.h"

namespace gpt {
namespace {

namespace fs = std::filesystem;

/// Checked before a model of that size is made. A weight takes at least a byte.
void require_room_for(const Shape& shape, const std::vector<fs::path>& files) {
  std::int64_t rows = 12 * shape.layers * shape.width + shape.context;
  if (const auto& llama = shape.llama)
    rows = shape.layers * (3 * llama->mlp_width + 2 * shape.heads * llama->head_width);
  std::uintmax_t bytes = 0;
  for (const fs::path& file : files) {
    if (!exists(file)) return;  // the load says more
    bytes += fs::file_size(file);
  }
  if (std::cmp_greater((rows + shape.vocabulary) * shape.width, bytes)) {
    throw std::runtime_error(in_quotes(files.empty() ? kShardIndexFile : files.front()) +
                             " is too small for the model in its config.json");
  }
}

}  // namespace

SavedModel::SavedModel(const std::string& source, const std::optional<std::string>& revision)
    : adapter{.base = source, .revision = revision, .lora = {}},
      folder(find_model(source, revision)) {
  fs::path text_folder = folder;
  if (exists(folder / kAdapterConfigFile)) {
    adapter_folder = folder;
    adapter = read_adapter_config(folder);
    try {
      folder = find_model(adapter.base, adapter.revision);
    } catch (const std::runtime_error& error) {
      throw std::runtime_error("the adapter needs the base model that " +
                               in_quotes(folder / kAdapterConfigFile) + " names: " + error.what());
    }
    const std::string trained_on = RunFolder::identity_in(text_folder)[kBaseWeightsKey];
    if (!trained_on.empty() && trained_on != weights_hash()) {
      throw std::runtime_error("the adapter in " + in_quotes(text_folder) +
                               " was trained on other weights than are now in " +
                               in_quotes(folder));
    }
    const auto has = [&](const char* file) { return exists(text_folder / file); };
    if (!has(kTokenizerFile) && !has(kVocabularyFile) && !has(kSymbolsFile)) text_folder = folder;
  }
  constexpr std::size_t kCommitDigits = 40;
  if (fs::is_directory(adapter.base)) {
    adapter.base = fs::canonical(folder);
  } else if (folder.parent_path().filename() == "snapshots" &&
             folder.filename().string().size() == kCommitDigits) {
    adapter.revision = folder.filename();  // a branch may move on
  }
  shape = read_config(folder);
  require_room_for(shape, weight_files(folder));
  tokenizer = load_tokenizer(text_folder);
  chat = ChatFormat(text_folder, tokenizer->special());
  if (tokenizer->size() > 0 && tokenizer->size() <= shape.vocabulary) return;
  throw std::runtime_error(fmt::format("the tokenizer in {} has {} tokens, and the model {}",
                                       in_quotes(text_folder), tokenizer->size(),
                                       shape.vocabulary));
}

std::string SavedModel::weights_hash() const {
  XXH64_hash_t hash = 0;
  for (const fs::path& file : weight_files(folder)) {
    ByteReader bytes(file, file);
    for (std::string block; !(block = bytes.read()).empty();)
      hash = XXH64(block.data(), block.size(), hash);
  }
  return fmt::format("{:016x}", hash);
}

}  // namespace gpt
