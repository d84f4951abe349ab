#include "ampengine/lm/model/model.h"

#include "ampengine/recompute/checkpoint.h"

namespace ampengine::lm {

void LanguageModel::add_output(const char* norm_name) {
  final_norm_ = register_module(norm_name, std::make_shared<Norm>(shape_));
  if (!shape_.tied)
    head_ = register_module("lm_head",
                            std::make_shared<Linear>(shape_.width, shape_.vocabulary, false));
}

torch::Tensor LanguageModel::forward(const torch::Tensor& tokens, const torch::Tensor& documents,
                                     KeyValueCache* cache) {
  const std::int64_t seen = cache != nullptr ? cache->length : 0;
  if (tokens.dim() != 2 || seen + tokens.size(1) > shape_.context) {
    throw std::invalid_argument(c10::str("forward: the tokens are ", tokens.sizes(),
                                         "; they must be [batch, time], with a time of at most ",
                                         shape_.context - seen));
  }
  Positions positions{.past = seen, .documents = documents};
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

std::vector<ParamGroup> LanguageModel::groups(double weight_decay, bool muon) const {
  std::vector<ParamGroup> groups = {{.config = {.weight_decay = weight_decay}},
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
  std::erase_if(groups, [](const ParamGroup& group) { return group.params.empty(); });
  return groups;
}

void LanguageModel::freeze(torch::Dtype dtype) {
  for (const torch::Tensor& parameter : parameters()) {
    parameter.set_requires_grad(false);
    if (is_quantized(parameter)) continue;
    parameter.set_data(parameter.to(parameter.dim() >= 2 ? dtype : torch::kFloat32));
  }
}

void LanguageModel::add_adapters(const LoraShape& lora) {
  if (lora_) throw std::logic_error("add_adapters: the model has adapters already");
  const bool is_valid = lora.rank >= 1 && lora.rank <= kLargestLoraRank && lora.alpha > 0 &&
                        std::isfinite(lora.alpha) && lora.dropout >= 0 && lora.dropout < 1;
  if (!is_valid) {
    throw std::invalid_argument(c10::str("add_adapters: the rank is ", lora.rank, ", alpha ",
                                         lora.alpha, " and the dropout ", lora.dropout,
                                         "; they must be from 1 to ", kLargestLoraRank,
                                         ", above 0, and a probability"));
  }
  std::set<std::string> found;
  std::vector<Linear*> layers;
  for (const auto& item : blocks_->named_modules("", /*include_self=*/false)) {
    const std::string name = item.key().substr(item.key().rfind('.') + 1);
    auto* layer = item.value()->as<Linear>();
    if (layer == nullptr || !(lora.targets.empty() || lora.targets.contains(name))) continue;
    layers.push_back(layer);
    found.insert(name);
  }
  if (layers.empty()) {
    throw std::invalid_argument(
        "add_adapters: no linear layer of the blocks is among the targets " +
        c10::Join(", ", lora.targets));
  }
  for (const torch::Tensor& parameter : parameters()) parameter.set_requires_grad(false);
  for (Linear* layer : layers) layer->add_adapter(lora);
  lora_.emplace(lora).targets = found;
}

}  // namespace ampengine::lm
