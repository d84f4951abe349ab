#include "config/model_folder.h"

#include <algorithm>

#include "base/file_names.h"
#include "base/json_file.h"

namespace ampengine::lm {

namespace fs = std::filesystem;

std::vector<std::int32_t> read_stop_tokens(const fs::path& folder) {
  const fs::path file = folder / (exists(folder / kGenerationFile) ? kGenerationFile : kConfigFile);
  const Json settings = read_json_if_present(file);
  std::vector<std::int32_t> stops;
  for (const Json& id : field(settings, "eos_token_id")) {  // a number counts as a list of one
    if (!id.is_number_integer()) refuse_setting(file, settings, "eos_token_id", "token ids");
    if (id >= 0 && id < kLargestVocabulary) stops.push_back(id);
  }
  return stops;
}

void write_stop_tokens(const fs::path& folder, const std::vector<std::int32_t>& stops,
                       const std::optional<fs::path>& source) {
  if (stops.empty()) return;
  const Json config = source ? read_json_if_present(*source / kConfigFile) : Json::object();
  Json generation = source ? read_json_if_present(*source / kGenerationFile) : Json::object();
  for (const char* key : {"bos_token_id", "pad_token_id"}) {
    if (!generation.contains(key) && field(config, key) >= 0) generation[key] = config.at(key);
  }
  generation["eos_token_id"] = stops.size() == 1 ? Json(stops[0]) : Json(stops);
  write_json(folder / kGenerationFile, generation);
  if (!exists(folder / kConfigFile) || (source && read_stop_tokens(*source) == stops)) return;
  Json own = read_json_if_present(folder / kConfigFile);
  own["eos_token_id"] = stops[0];  // llama.cpp's converter takes no list
  write_json(folder / kConfigFile, own);
}

std::vector<fs::path> weight_files(const fs::path& folder) {
  const fs::path index = folder / kShardIndexFile;
  if (exists(folder / kWeightsFile) || !exists(index)) return {folder / kWeightsFile};
  return read_json(index, [&](const Json& json) {
    std::set<fs::path> shards;
    for (const Json& entry : json.at("weight_map")) {
      const std::string name = entry;
      const auto is_plain = [](unsigned char c) {
        return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
      };
      if (!name.ends_with(".safetensors") || !std::ranges::all_of(name, is_plain))
        refuse_setting(index, {{"the shard", name}}, "the shard",
                       "a plain name of a safetensors file");
      shards.insert(folder / name);
    }
    return std::vector(shards.begin(), shards.end());
  });
}

}  // namespace ampengine::lm
