#include "ampengine/lm/model/saved_model.h"

#define XXH_INLINE_ALL
#include <spdlog/fmt/fmt.h>
#include <xxhash.h>

#include <utility>

#include "base/file_names.h"
#include "base/text.h"
#include "base/text_reader.h"
#include "config/model_folder.h"

namespace ampengine::lm {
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

SavedModel::SavedModel(const std::string& source, const HubOptions& options, bool as_undated_run)
    : adapter{.base = source, .revision = options.revision, .lora = {}},
      folder(find_model(source, options)) {
  const fs::path own = folder;
  if (exists(own / kAdapterConfigFile)) {
    adapter_folder = own;
    adapter = read_adapter_config(own);
    // As in transformers, a folder's own weights come before those that its adapter names.
    if (!as_undated_run && fs::is_directory(source) && exists(own / kConfigFile) &&
        (exists(own / kWeightsFile) || exists(own / kShardIndexFile)))
      adapter = {.base = source, .revision = std::nullopt, .lora = adapter.lora};
    try {
      folder = find_model(adapter.base, {adapter.revision, options.on_progress});
    } catch (const std::runtime_error& error) {
      throw std::runtime_error("the adapter needs the base model that " +
                               in_quotes(own / kAdapterConfigFile) + " names: " + error.what());
    }
  }
  const auto has = [&](const char* file) { return exists(own / file); };
  const fs::path text_folder =
      has(kTokenizerFile) || has(kVocabularyFile) || has(kSymbolsFile) ? own : folder;
  constexpr std::size_t kCommitDigits = 40;
  if (fs::is_directory(adapter.base)) {
    adapter.base = fs::canonical(folder);
  } else if (folder.parent_path().filename() == "snapshots" &&
             folder.filename().string().size() == kCommitDigits) {
    adapter.revision = folder.filename();  // a branch may move on
  }
  shape = read_config(folder, as_undated_run);
  require_room_for(shape, weight_files(folder));
  text.tokenizer = load_tokenizer(text_folder, folder);
  const Tokenizer& tokenizer = *text.tokenizer;
  if (tokenizer.size() == 0 || tokenizer.size() > shape.vocabulary) {
    throw std::runtime_error(fmt::format("the tokenizer in {} has {} tokens, and the model {}",
                                         in_quotes(text_folder), tokenizer.size(),
                                         shape.vocabulary));
  }
  text.chat = ChatFormat::of_model(text_folder, tokenizer);
  text.stops = read_stop_tokens(has(kGenerationFile) ? own : folder);
  std::erase_if(text.stops, [&](std::int32_t id) { return id >= tokenizer.size(); });
  if (const auto end = tokenizer.end(); end && text.stops.empty()) text.stops = {*end};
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

}  // namespace ampengine::lm
