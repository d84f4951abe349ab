#include "io/model_match.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <unordered_map>

#include "diagnostics/require.h"
#include "tensor_values.h"

namespace ampengine::io {
namespace {

using detail::require;

std::string listed(const char* title, const std::vector<std::string>& names, bool quoted) {
  constexpr std::size_t kMostListed = 20;
  std::string text;
  for (std::size_t i = 0; i < std::min(names.size(), kMostListed); ++i) {
    text += (i == 0 ? title : ", ") + (quoted ? quote(names[i]) : names[i]);
  }
  return names.size() > kMostListed ? c10::str(text, " and ", names.size() - kMostListed, " more")
                                    : text;
}

/// By their bytes, so that NaN equals NaN.
bool same_values(const at::Tensor& a, const at::Tensor& b) {
  return a.dtype() == b.dtype() && a.flatten().view(at::kByte).equal(b.flatten().view(at::kByte));
}

}  // namespace

std::vector<NamedTensor> tensors_of(const torch::nn::Module& model) {
  std::vector<NamedTensor> tensors;
  std::unordered_map<const void*, std::size_t> places;
  for (const auto& dict : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& item : dict) {
      const auto [place, is_new] =
          places.emplace(item.value().unsafeGetTensorImpl(), tensors.size());
      if (is_new) tensors.push_back({.tensor = item.value(), .names = {}});
      tensors[place->second].names.push_back(item.key());
    }
  }
  return tensors;
}

std::string Mismatch::describe() const {
  std::string text;
  for (const std::string& part : {listed("missing ", unmatched.missing, true),
                                  listed("unexpected ", unmatched.unexpected, true),
                                  listed("misshapen ", misshapen, false)}) {
    text += (text.empty() || part.empty() ? "" : "; ") + part;
  }
  return text;
}

void Mismatch::check(bool strict) const {
  const std::string text = describe();
  require<std::runtime_error>(misshapen.empty() && (!strict || text.empty()),
                              "it does not fit: ", text,
                              misshapen.empty() ? ". To load the rest, turn strict off" : "");
}

ModelMatch::ModelMatch(std::vector<NamedTensor> targets, const Header& header,
                       const std::string& prefix, Mismatch& mismatch)
    : targets_(std::move(targets)) {
  std::map<std::string, const TensorInfo*> stored;
  for (const TensorInfo& info : header.tensors) {
    if (info.name.starts_with(prefix)) stored[info.name] = &info;
  }
  for (const NamedTensor& target : targets_) {
    std::vector<std::string>& sources = sources_.emplace_back();
    for (const std::string& name : target.names) {
      auto found = stored.find(prefix + name);
      // For a tied weight that is stored once, the metadata maps its other names to that one.
      const auto alias = header.metadata.find(prefix + name);
      if (found == stored.end() && alias != header.metadata.end())
        found = stored.find(alias->second);
      if (found == stored.end()) continue;
      const TensorInfo& info = *found->second;
      if (target.tensor.sizes() != info.shape ||
          !c10::canCast(type_of(info), target.tensor.scalar_type())) {
        mismatch.misshapen.push_back(c10::str(
            quote(name), " (", type_of(info), " ", at::IntArrayRef(info.shape), " in the file, ",
            target.tensor.scalar_type(), " ", target.tensor.sizes(), " here)"));
      }
      sources.push_back(info.name);
      wanted_.insert(info.name);
    }
    if (sources.empty()) mismatch.unmatched.missing.push_back(target.names.front());
  }
  for (const auto& [name, info] : stored) {
    if (!wants(name)) mismatch.unmatched.unexpected.push_back(name.substr(prefix.size()));
  }
}

std::vector<std::pair<NamedTensor, at::Tensor>> ModelMatch::pairs(const Tensors& loaded) const {
  std::vector<std::pair<NamedTensor, at::Tensor>> result;
  for (std::size_t i = 0; i < targets_.size(); ++i) {
    if (sources_[i].empty()) continue;
    const at::Tensor& target = targets_[i].tensor;
    const std::string name = quote(sources_[i].front());
    const at::Tensor& values = loaded.at(sources_[i].front());
    require(target.layout() == at::kStrided && !target.is_meta() && !target.is_quantized(),
            "the model's ", name,
            " is sparse, quantized or on the meta device; give it dense memory first");
    for (const std::string& other : sources_[i]) {
      require(other == sources_[i].front() || same_values(values, loaded.at(other)), name, " and ",
              quote(other), " differ, but are one tied tensor in the model; untie them");
    }
    if (target.scalar_type() == at::kHalf && values.element_size() > 1 &&
        values.is_floating_point() && values.scalar_type() != at::kHalf) {
      require(detail::stays_finite(values, at::kHalf), name,
              " has a value too large for the model's fp16; use bf16 or fp32 for it");
    }
    result.emplace_back(targets_[i], values);
  }
  return result;
}

void copy_values(const std::vector<std::pair<NamedTensor, at::Tensor>>& pairs) {
  for (const auto& [target, values] : pairs) {
    const c10::InferenceMode mode(target.tensor.is_inference());
    const c10::NoGradGuard no_grad;
    detail::without_expansion(target.tensor.detach(), target.tensor)
        .copy_(detail::without_expansion(values, target.tensor));
  }
}

}  // namespace ampengine::io
