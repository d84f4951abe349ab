#include "ampengine/lm/model/weights.h"

#include "ampengine/io/weights.h"
#include "base/file_names.h"
#include "base/text.h"
#include "config/model_folder.h"

namespace ampengine::lm {
namespace {

namespace fs = std::filesystem;
using Tensors = std::map<std::string, torch::Tensor>;

constexpr const char* kHead = "lm_head.weight";

std::string prefix_of(const Shape& shape) { return shape.llama ? "model." : "transformer."; }

bool is_adapter(const std::string& name) {
  return name.ends_with(".lora_A") || name.ends_with(".lora_B");
}

std::string adapter_name(const Shape& shape, const std::string& name) {
  return "base_model.model." + prefix_of(shape) + name + ".weight";
}

/// GPT-2's files hold the blocks' matrices as [in, out].
bool is_transposed(const std::string& name, const torch::Tensor& parameter) {
  return name.starts_with("h.") && parameter.dim() == 2 && !is_adapter(name);
}

/// By the names of the model's parameters.
struct StoredWeights {
  Tensors tensors;
  /// Those in the file, of the tensors that have been quantized since.
  std::map<const void*, std::vector<std::int64_t>> sizes = {};
};

bool has_full_values(const torch::Tensor& values) {
  return values.is_floating_point() && values.element_size() >= 2;
}

StoredWeights read_weights(const fs::path& folder, const Shape& shape, std::optional<int> bits) {
  const auto own_name = [prefix = prefix_of(shape)](const std::string& name) {
    return name.substr(name.starts_with(prefix) ? prefix.size() : 0);
  };
  StoredWeights stored;
  const auto convert = [&](const std::string& name, const torch::Tensor& values) {
    // GPT-2's positions are few, and are added as they are.
    if (!bits || values.dim() != 2 || !has_full_values(values) || own_name(name) == "wpe.weight")
      return values;
    torch::Tensor data =
        ampengine::quantize(is_transposed(own_name(name), values) ? values.t() : values, *bits)
            .data();
    stored.sizes[data.unsafeGetTensorImpl()] = values.sizes().vec();
    return data;
  };
  for (const auto& [name, tensor] : ampengine::load_converted_weights(folder, convert)) {
    // Older files also hold the causal mask, or the rotary frequencies.
    if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
        name.ends_with(".rotary_emb.inv_freq"))
      continue;
    stored.tensors[own_name(name)] = tensor;
  }
  return stored;
}

/// A tied head may be stored under either name, or both. As in transformers, two that differ stay
/// apart, whatever the config says.
void settle_head(Shape& shape, Tensors& stored) {
  if (!shape.tied || !stored.contains(kHead)) return;
  const auto embedding =
      stored.emplace(shape.llama ? "embed_tokens.weight" : "wte.weight", stored[kHead]).first;
  const torch::Dtype type = torch::result_type(embedding->second, stored[kHead]);
  shape.tied = embedding->second.to(type).equal(stored[kHead].to(type));
  if (shape.tied) stored.erase(kHead);
}

/// Moves tensors out of `stored` into the model, so that none is held twice.
class Mover {
 public:
  Mover(StoredWeights stored, std::string misfit)
      : stored_(std::move(stored.tensors)),
        sizes_(std::move(stored.sizes)),
        misfit_(std::move(misfit)) {}

  void fill(const torch::Tensor& parameter, const std::string& name, bool transposed,
            torch::Dtype dtype) {
    const auto found = stored_.extract(name);
    const auto sizes = (transposed ? parameter.t() : parameter).sizes().vec();
    const torch::Tensor values = found ? found.mapped() : torch::Tensor();
    const auto quantized = sizes_.find(values.unsafeGetTensorImpl());
    if (!found || (quantized != sizes_.end() ? quantized->second : values.sizes().vec()) != sizes)
      refuse(c10::str("it lacks ", name, " of shape ", torch::IntArrayRef(sizes)));
    if (quantized != sizes_.end()) return parameter.set_requires_grad(false).set_data(values);
    if (!has_full_values(values))
      refuse(c10::str(name, " is quantized, to ", values.scalar_type()));
    parameter.set_data((transposed ? values.t() : values).to(dtype).contiguous());
  }

  void finish() const {
    if (!stored_.empty()) refuse("it also has " + stored_.begin()->first);
  }

 private:
  [[noreturn]] void refuse(const std::string& what) const {
    throw std::runtime_error(misfit_ + printable(what));
  }

  Tensors stored_;
  decltype(StoredWeights::sizes) sizes_;
  std::string misfit_;
};

void load_adapter(const fs::path& folder, const LoraShape& lora, LanguageModel& net) {
  net.add_adapters(lora);
  const fs::path file = folder / kAdapterWeightsFile;
  Mover mover({ampengine::load_weights(file)}, in_quotes(file) + " does not fit its base model: ");
  for (const auto& item : net.named_parameters()) {
    if (is_adapter(item.key()))
      mover.fill(item.value(), adapter_name(net.shape(), item.key()), /*transposed=*/false,
                 torch::kFloat32);
  }
  mover.finish();
}

/// `other` is a file that would give the folder another meaning.
void start_folder(const fs::path& folder, const char* other, const SavedModel* base) {
  std::error_code no_such_folder;
  if (base != nullptr && fs::equivalent(folder, base->folder, no_such_folder)) {
    throw std::invalid_argument(in_quotes(folder) +
                                " holds the model that this one came from; choose another folder");
  }
  if (exists(folder / other))
    throw std::invalid_argument(in_quotes(folder) + " holds " + other + "; choose another folder");
  create_directories(folder);
}

}  // namespace

Model load_model(const SavedModel& saved, const LoadOptions& options) {
  const auto frozen_as = options.bits && !options.frozen_as ? torch::kFloat32 : options.frozen_as;
  Shape shape = saved.shape;
  StoredWeights stored = read_weights(saved.folder, shape, options.bits);
  settle_head(shape, stored.tensors);
  Model net = shape.llama ? make_llama(shape) : make_gpt2(shape);
  Mover mover(std::move(stored),
              "the weights in " + in_quotes(saved.folder) + " do not fit its config.json: ");
  for (const auto& item : net->named_parameters()) {
    const torch::Tensor& parameter = item.value();
    mover.fill(parameter, item.key(), is_transposed(item.key(), parameter),
               parameter.dim() >= 2 ? frozen_as.value_or(torch::kFloat32) : torch::kFloat32);
  }
  mover.finish();
  if (frozen_as) net->freeze(*frozen_as);
  if (saved.adapter_folder) load_adapter(*saved.adapter_folder, saved.adapter.lora, *net);
  return net;
}

void save_model(const fs::path& folder, const LanguageModel& net, const TextFormat& text,
                const SavedModel* base) {
  if (net.lora() || is_quantized(net.head())) {
    throw std::invalid_argument(
        "save_model: the model has adapters or quantized weights; call save_adapter, or save its "
        "merged_model");
  }
  if (base == nullptr && net.shape().llama)
    throw std::invalid_argument("save_model: a Llama needs the base whose config.json it keeps");
  start_folder(folder, kAdapterConfigFile, base);
  const auto source = base != nullptr ? std::optional(base->folder) : std::nullopt;
  text.save(folder);
  write_config(folder, net.shape(), source);
  write_stop_tokens(folder, text.stops, source);
  Tensors tensors;
  for (const auto& item : net.named_parameters()) {
    const torch::Tensor values = item.value().detach();
    tensors[(item.key() == kHead ? "" : prefix_of(net.shape())) + item.key()] =
        is_transposed(item.key(), values) ? values.t() : values;
  }
  ampengine::save_weights(folder / kWeightsFile, tensors);
}

void save_adapter(const fs::path& folder, const LanguageModel& net, const TextFormat& text,
                  const SavedModel& base) {
  const std::optional<LoraShape>& lora = net.lora();
  if (!lora) throw std::invalid_argument("save_adapter: the model has none; call save_model");
  start_folder(folder, kConfigFile, &base);
  text.save(folder);
  write_adapter_config(folder, {base.adapter.base, base.adapter.revision, *lora}, net.shape());
  write_stop_tokens(folder, text.stops, base.folder);
  Tensors tensors;
  for (const auto& item : net.named_parameters()) {
    if (is_adapter(item.key()))
      tensors[adapter_name(net.shape(), item.key())] = item.value().detach();
  }
  ampengine::save_weights(folder / kAdapterWeightsFile, tensors);
}

Model merged_model(SavedModel base, const LanguageModel& tuned) {
  base.adapter_folder.reset();
  Model net = load_model(base, {.frozen_as = torch::kFloat32});
  const auto layers = net->named_modules();
  const auto plain = [](const torch::Tensor& x) {
    return x.detach().to(torch::kCPU, torch::kFloat32);
  };
  for (const auto& item : tuned.named_modules()) {
    const auto* layer = item.value()->as<Linear>();
    if (layer == nullptr || !layer->lora_a.defined()) continue;
    layers[item.key()]->as<Linear>()->weight.addmm_(plain(layer->lora_b), plain(layer->lora_a),
                                                    /*beta=*/1, layer->lora_scale);
  }
  return net;
}

}  // namespace ampengine::lm
