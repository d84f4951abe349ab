#include "model/model.h"

#include <ampengine/recompute/checkpoint.h>

namespace gpt {

void LanguageModel::add_output(const char* norm_name) {
  final_norm_ = register_module(norm_name, std::make_shared<Norm>(shape_));
  if (!shape_.tied)
    head_ = register_module("lm_head",
                            std::make_shared<Linear>(shape_.width, shape_.vocabulary, false));
}

torch::Tensor LanguageModel::forward(const torch::Tensor& tokens, const torch::Tensor& documents,
                                     KeyValueCache* cache) {
  Positions positions{.past = cache != nullptr ? cache->length : 0, .documents = documents};
  Residual x{embed(tokens, positions)};
  // Frozen weights are 16-bit to save memory, which need not cost the stream its digits.
  if (!embedding_.requires_grad()) x.sum = x.sum.to(torch::kFloat32);
  if (cache != nullptr) {
    cache->layers.resize(blocks_->size());
    cache->length += tokens.size(1);
  }
  for (std::size_t i = 0; i < blocks_->size(); ++i) {
    const Block& block = blocks_->at<Block>(i);
    if (cache != nullptr) positions.cached = &cache->layers[i];
    x = recompute && cache == nullptr
            ? Residual{ampengine::checkpoint(block, /*activation_offload=*/false, x.sum, positions)}
            : block.add_to(x, positions);
  }
  return final_norm_->forward(x);
}

std::vector<ampengine::ParamGroup> LanguageModel::groups(double weight_decay, bool muon) const {
  std::vector<ampengine::ParamGroup> groups = {{.config = {.weight_decay = weight_decay}},
                                               {.config = {.weight_decay = 0.0}}};
  if (muon) groups.push_back({.config = {.weight_decay = weight_decay, .use_muon = true}});
  std::set<const void*> in_blocks;
  for (const torch::Tensor& parameter : blocks_->parameters())
    in_blocks.insert(parameter.unsafeGetTensorImpl());
  for (const torch::Tensor& parameter : parameters()) {
    const std::size_t matrices =
        muon && in_blocks.contains(parameter.unsafeGetTensorImpl()) ? 2 : 0;
    if (parameter.requires_grad())
      groups[parameter.dim() >= 2 ? matrices : 1].params.push_back(parameter);
  }
  std::erase_if(groups, [](const ampengine::ParamGroup& group) { return group.params.empty(); });
  return groups;
}

void LanguageModel::freeze(torch::Dtype dtype) {
  for (const torch::Tensor& parameter : parameters()) {
    parameter.set_requires_grad(false);
    if (is_quantized(parameter)) continue;
    parameter.set_data(parameter.to(parameter.dim() >= 2 ? dtype : torch::kFloat32));
  }
}

std::set<std::string> LanguageModel::add_adapters(const LoraShape& lora) {
  std::set<std::string> found;
  for (const auto& item : blocks_->named_modules("", /*include_self=*/false)) {
    const std::string name = item.key().substr(item.key().rfind('.') + 1);
    auto* layer = item.value()->as<Linear>();
    if (layer == nullptr || !(lora.targets.empty() || lora.targets.contains(name))) continue;
    layer->add_adapter(lora);
    found.insert(name);
  }
  return found;
}

}  // namespace gpt
