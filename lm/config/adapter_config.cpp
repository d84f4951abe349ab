#include <cmath>

#include "base/file_names.h"
#include "config/model_folder.h"
#include "config/settings.h"

namespace ampengine::lm {

namespace fs = std::filesystem;

AdapterConfig read_adapter_config(const fs::path& folder) {
  const fs::path file = folder / kAdapterConfigFile;
  return read_json(file, [&](const Json& json) {
    const Config config{.file = file, .json = json};
    config.require({{"peft_type", "LORA"}, {"bias", "none"}});
    // PEFT gains options often. Each is off by default, so all others must be off.
    const std::set<std::string> known = {"auto_mapping",
                                         "base_model_name_or_path",
                                         "bias",
                                         "fan_in_fan_out",
                                         "inference_mode",
                                         "init_lora_weights",
                                         "lora_alpha",
                                         "lora_dropout",
                                         "megatron_core",
                                         "peft_type",
                                         "peft_version",
                                         "qalora_group_size",
                                         "r",
                                         "revision",
                                         "target_modules",
                                         "task_type"};
    for (const auto& item : json.items()) {
      if (!known.contains(item.key()) && !item.value().empty() && item.value() != false)
        config.refuse(item.key().c_str(), "plain LoRA");
    }
    // The other ways to start also change the base model.
    if (const Json& start = field(json, "init_lora_weights");
        start.is_string() && start != "gaussian")
      config.refuse("init_lora_weights", "plain LoRA");
    if (!json.at("target_modules").is_array()) config.refuse("target_modules", "a list of names");
    AdapterConfig adapter{.base = json.at("base_model_name_or_path"),
                          .revision = {},
                          .lora = {.rank = config.size("r", kLargestLoraRank),
                                   .alpha = config.positive("lora_alpha")}};
    for (const Json& target : json.at("target_modules")) {
      const std::string name = target;
      adapter.lora.targets.insert(name.substr(name.rfind('.') + 1));
    }
    adapter.lora.dropout = config.probability("lora_dropout");
    if (field(json, "revision").is_string()) adapter.revision = json.at("revision");
    return adapter;
  });
}

void write_adapter_config(const fs::path& folder, const AdapterConfig& adapter,
                          const Shape& shape) {
  const double alpha = adapter.lora.alpha;
  const bool whole =
      alpha < 1e15 && alpha == std::floor(alpha);  // some readers insist on an integer
  write_json(folder / kAdapterConfigFile,
             {{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", adapter.base},
              {"revision", adapter.revision ? Json(*adapter.revision) : Json()},
              {"r", adapter.lora.rank},
              {"lora_alpha", whole ? Json(static_cast<std::int64_t>(alpha)) : Json(alpha)},
              {"lora_dropout", adapter.lora.dropout},
              {"target_modules", adapter.lora.targets},
              {"bias", "none"},
              {"fan_in_fan_out", !shape.llama},  // GPT-2's matrices are stored as [in, out]
              {"inference_mode", true}});
}

}  // namespace ampengine::lm
