#include "io/shards.h"

#include <nlohmann/json.hpp>

#include <fstream>
#include <set>

#include "ampengine/io/damaged_file.h"
#include "io/header.h"

namespace ampengine::io {

std::vector<std::filesystem::path> shards_of(const std::filesystem::path& path) {
  std::filesystem::path index = path;
  std::error_code unknown;
  if (is_directory(path, unknown)) {
    index /= "model.safetensors.index.json";
    if (exists(path / "model.safetensors")) return {path / "model.safetensors"};
    if (!exists(index)) {
      if (exists(path / "pytorch_model.bin"))
        return {path / "pytorch_model.bin"};  // refused, with advice
      throw std::runtime_error(
          "it is a directory without model.safetensors or model.safetensors.index.json");
    }
  } else if (!path.string().ends_with(".safetensors.index.json") || !exists(path, unknown)) {
    return {path};
  }
  const auto json =
      nlohmann::json::parse(std::ifstream(index), nullptr, /*allow_exceptions=*/false);
  if (!json.contains("weight_map") || json["weight_map"].empty())
    throw DamagedFile("its index is not JSON with a weight_map");
  std::set<std::filesystem::path> shards;
  for (const auto& entry : json["weight_map"]) {
    const std::string name = entry.is_string() ? entry.get<std::string>() : "";
    if (name.empty() || name.find('/') != std::string::npos)
      throw DamagedFile("its index names the shard " + quote(name) +
                        ", which is no plain file name");
    shards.insert(index.parent_path() / name);
  }
  return {shards.begin(), shards.end()};
}

}  // namespace ampengine::io
