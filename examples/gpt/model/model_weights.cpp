#include "model/model_weights.h"

#include <ampengine/io/weights.h>

#include "model/model_folder.h"
#include "text/text.h"

namespace gpt {
namespace {

constexpr std::string_view kPrefix = "transformer.";

/// The file holds the blocks' matrices as [in, out].
torch::Tensor in_file_layout(const std::string& name, const torch::Tensor& parameter) {
  return name.starts_with("h.") && parameter.dim() == 2 ? parameter.detach().t()
                                                        : parameter.detach();
}

}  // namespace

void save_model(const std::filesystem::path& folder, const GptImpl& net) {
  std::map<std::string, torch::Tensor> tensors;
  for (const auto& item : net.named_parameters()) {
    tensors[std::string(kPrefix) + item.key()] = in_file_layout(item.key(), item.value());
  }
  ampengine::save_weights(folder / kWeightsFile, tensors);
}

void load_model(const std::filesystem::path& folder, GptImpl& net) {
  std::filesystem::path file = folder / kWeightsFile;
  if (!exists(file) && exists(folder / "pytorch_model.bin"))
    file = folder / "pytorch_model.bin";  // refused, with advice
  std::map<std::string, torch::Tensor> stored;
  for (const auto& [name, tensor] : ampengine::load_weights(file)) {
    // Older files also hold the causal mask and the tied output projection.
    if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
        name == "lm_head.weight")
      continue;
    stored[name.substr(name.starts_with(kPrefix) ? kPrefix.size() : 0)] = tensor;
  }
  const auto misfit = [&](const std::string& what) {
    return std::runtime_error(in_quotes(file) +
                              " does not fit its config.json: " + printable(what));
  };
  for (const auto& item : net.named_parameters()) {
    const torch::Tensor target = in_file_layout(item.key(), item.value());
    const auto found = stored.extract(item.key());
    if (!found || found.mapped().sizes() != target.sizes())
      throw misfit(c10::str("it lacks ", item.key(), " of shape ", target.sizes()));
    target.copy_(found.mapped());
  }
  if (!stored.empty()) throw misfit("it also has " + stored.begin()->first);
}

}  // namespace gpt
