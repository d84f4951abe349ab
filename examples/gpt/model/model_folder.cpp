#include "model/model_folder.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <iostream>

#include "model/download.h"
#include "run/json_file.h"

namespace gpt {
namespace {

namespace fs = std::filesystem;

std::string setting(const char* name, const std::string& otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != 0 ? value : otherwise;
}

/// "model" or "owner/model". Nothing else may go into an address or a path.
bool is_model_name(const std::string& name) {
  bool at_start = true;
  for (const unsigned char c : name) {
    if (std::isalnum(c) == 0 &&
        (at_start || std::string_view("/._-").find(static_cast<char>(c)) == std::string_view::npos))
      return false;
    at_start = c == '/';
  }
  return !at_start && std::ranges::count(name, '/') <= 1;
}

/// What must hold for this example's model to be the folder's. Absent means the same.
Json fixed_options() {
  return {{"model_type", "gpt2"},
          {"activation_function", "gelu_new"},
          {"layer_norm_epsilon", 1e-5},
          {"scale_attn_weights", true},
          {"scale_attn_by_inverse_layer_idx", false},
          {"add_cross_attention", false},
          {"tie_word_embeddings", true}};
}

Shape shape_in(const Json& config, const fs::path& file) {
  const auto refuse = [&](const std::string& key, const std::string& wanted) {
    throw std::runtime_error(in_quotes(file) + " has " + key + " " +
                             printable(config.at(key).dump().substr(0, 80)) +
                             "; this example needs " + wanted);
  };
  const Json fixed = fixed_options();
  for (const auto& option : fixed.items()) {
    const Json found = config.value(option.key(), option.value());
    if (found != option.value() && found != "gelu_pytorch_tanh")
      refuse(option.key(), option.value().dump());
  }
  const auto size = [&](const char* key, std::int64_t most) {
    const Json& value = config.at(key);
    if (!value.is_number_integer() || value < 1 || value > most)
      refuse(key, "a number from 1 to " + std::to_string(most));
    return value.get<std::int64_t>();
  };
  const Shape shape{.layers = size("n_layer", 1 << 10),
                    .heads = size("n_head", 1 << 10),
                    .width = size("n_embd", 1 << 16),
                    .context = size("n_positions", 1 << 20),
                    .vocabulary = size("vocab_size", 1 << 24),
                    .bias = config.value("bias", true)};
  if (shape.width % shape.heads != 0) refuse("n_head", "a divisor of n_embd");
  const Json inner = config.value("n_inner", Json());
  if (!inner.is_null() && inner != 4 * shape.width) refuse("n_inner", "four times n_embd");
  return shape;
}

}  // namespace

fs::path find_model(const std::string& source) {
  if (fs::is_directory(source)) return source;
  if (fs::exists(source) || !is_model_name(source)) {
    throw std::runtime_error("--init-from " + in_quotes(source) +
                             " is neither a folder nor a model name such as distilbert/distilgpt2");
  }
  fs::path folder = fs::path(setting("XDG_CACHE_HOME", setting("HOME", ".") + "/.cache")) /
                    "ampengine/models" / source;
  const std::string address =
      setting("HF_ENDPOINT", "https://huggingface.co") + "/" + source + "/resolve/main/";
  for (const std::string file : {"config.json", "vocab.json", "merges.txt", kWeightsFile}) {
    if (fs::exists(folder / file)) continue;
    if (file != "config.json") read_config(folder);  // before any large file
    fs::create_directories(folder);
    if (file == kWeightsFile)
      std::cout << "fetching " << source << " into " << folder.string() << '\n' << std::flush;
    try {
      download(address + file, setting("HF_TOKEN", ""), folder / file);
    } catch (const std::runtime_error& error) {
      throw std::runtime_error("--init-from " + in_quotes(source) +
                               " is not a folder, and as a model name: " + error.what());
    }
  }
  return folder;
}

Shape read_config(const fs::path& folder) {
  const fs::path file = folder / "config.json";
  return read_json(file, [&](const Json& config) { return shape_in(config, file); });
}

void write_config(const fs::path& folder, const Shape& shape) {
  Json config = fixed_options();
  config.update({{"architectures", {"GPT2LMHeadModel"}},
                 {"dtype", "float32"},
                 {"n_layer", shape.layers},
                 {"n_head", shape.heads},
                 {"n_embd", shape.width},
                 {"n_positions", shape.context},
                 {"vocab_size", shape.vocabulary},
                 {"bias", shape.bias},
                 {"attn_pdrop", shape.dropout},
                 {"embd_pdrop", shape.dropout},
                 {"resid_pdrop", shape.dropout}});
  write_json(folder / "config.json", config);
}

}  // namespace gpt
