#include "io/model_match.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <cmath>
#include <unordered_map>

#include "base/require.h"
#include "distributed/sharding.h"
#include "hooks/leaves.h"
#include "io/checkpoint_format.h"
#include "optim/param.h"
#include "runtime/layout.h"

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

/// Floating-point values may be rounded, as in any cast of weights, but must stay finite. Where the
/// file or the model has whole numbers, every value must arrive as it is.
void require_fit(const at::Tensor& values, c10::ScalarType type, const std::string& name) {
  const c10::ScalarType stored = values.scalar_type();
  if (stored == type || values.is_complex()) return;
  type = c10::toRealValueType(type);
  // Module::to gives BatchNorm's count the weights' type, and it has always been rounded there.
  const bool may_round = c10::isFloatingType(type) &&
                         (values.is_floating_point() || name.ends_with("num_batches_tracked"));
  if (may_round &&
      (!values.is_floating_point() || c10::elementSize(type) > c10::elementSize(stored)))
    return;
  const at::Tensor plain = detail::as_plain(values);
  detail::for_each_slice(values.numel(), [&](const detail::Slice& slice) {
    const at::Tensor part = slice(plain);
    const at::Tensor cast = part.to(type);
    const at::Tensor before = part.to(at::kDouble);
    const at::Tensor after = cast.to(at::kDouble);
    if (may_round) {
      at::Tensor lost = before.isfinite().ne(after.isfinite());
      // Only fp16 is too short for real weights. Elsewhere, what falls to -inf is a mask's value.
      if (type != at::kHalf) lost.logical_and_(after.ne(-HUGE_VAL));
      require(!lost.any().item<bool>(), quote(name), " has a value too large for the model's ",
              type == at::kHalf ? "fp16" : c10::toString(type),
              "; use a type with more range for it");
    } else {
      // Comparing in fp64 tells -1 from 255; casting back catches integers that fp64 would round.
      require(before.equal(after) && cast.to(stored).equal(part), quote(name), " is ", stored,
              " in the file, and has a value that the model's ", type,
              " cannot hold; give it the file's type");
    }
  });
}

}  // namespace

std::vector<NamedTensor> tensors_of(const torch::nn::Module& model) {
  return tensors_of({{"", &model}});
}

std::vector<NamedTensor> tensors_of(
    const std::vector<std::pair<std::string, const torch::nn::Module*>>& models) {
  std::vector<NamedTensor> tensors;
  std::unordered_map<const void*, std::size_t> places;
  const auto add = [&](const std::string& prefix, const auto& dict, bool parameters) {
    for (const auto& item : dict) {
      const at::Tensor& tensor = item.value();
      const auto [place, is_new] = places.emplace(tensor.unsafeGetTensorImpl(), tensors.size());
      if (is_new)
        tensors.push_back(
            {.tensor = tensor, .names = {}, .frozen = parameters && !tensor.requires_grad()});
      tensors[place->second].names.push_back(prefix + item.key());
    }
  };
  for (const auto& [prefix, model] : models) {
    add(prefix, model->named_parameters(), /*parameters=*/true);
    add(prefix, model->named_buffers(), /*parameters=*/false);
  }
  return tensors;
}

Resizing::Resizing(const std::vector<NamedTensor>& targets, const Header& header,
                   const std::string& prefix) {
  std::map<std::string, at::IntArrayRef> shapes;
  for (const TensorInfo& info : header.tensors) shapes[info.name] = info.shape;
  std::vector<std::pair<at::Tensor, at::Tensor>> resized;
  for (const NamedTensor& target : targets) {
    const at::Tensor& tensor = target.tensor;
    const auto name = std::ranges::find_if(
        target.names, [&](const std::string& each) { return shapes.contains(prefix + each); });
    if (name == target.names.end() || tensor.layout() != at::kStrided || tensor.dim() == 0)
      continue;
    const at::IntArrayRef shape = shapes[prefix + *name];
    if (!shape.empty() && shape[0] != tensor.size(0) && shape.slice(1) == tensor.sizes().slice(1))
      resized.emplace_back(tensor, tensor.new_zeros(shape));
  }
  for (const auto& [tensor, values] : resized) {
    if (changed(tensor)) continue;  // two optimizers list it
    before_[tensor.unsafeGetTensorImpl()] = {.tensor = tensor,
                                             .values = tensor.tensor_data(),
                                             .grad = std::exchange(tensor.mutable_grad(), {})};
    detail::set_resized_data(tensor, values);
  }
}

Resizing::~Resizing() {
  for (const auto& [key, before] : before_) {
    detail::set_resized_data(before.tensor, before.values);
    before.tensor.mutable_grad() = before.grad;
  }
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
                       const std::string& prefix, Mismatch& mismatch, bool skip_mismatched)
    : targets_(std::move(targets)) {
  std::map<std::string, const TensorInfo*> stored;
  std::set<std::string> skipped;
  for (const TensorInfo& info : header.tensors) {
    if (info.name.starts_with(prefix)) stored[info.name] = &info;
  }
  for (const NamedTensor& target : targets_) {
    places_[target.tensor.unsafeGetTensorImpl()] = sources_.size();
    std::vector<std::string>& sources = sources_.emplace_back();
    bool left_out = target.frozen && header.metadata.contains(kTrainableOnlyKey);
    for (const std::string& name : target.names) {
      auto found = stored.find(prefix + name);
      // For a tied weight that is stored once, the metadata maps its other names to that one.
      const auto alias = header.metadata.find(prefix + name);
      if (found == stored.end() && alias != header.metadata.end())
        found = stored.find(alias->second);
      if (found == stored.end()) continue;
      const TensorInfo& info = *found->second;
      if (skip_mismatched && target.tensor.sizes() != info.shape) {
        mismatch.unmatched.mismatched.push_back(name);
        skipped.insert(info.name);
        left_out = true;
        continue;
      }
      const std::optional<c10::ScalarType> type = type_of(info);
      if (target.tensor.sizes() != info.shape || !type ||
          (c10::isComplexType(*type) && !target.tensor.is_complex())) {
        mismatch.misshapen.push_back(
            c10::str(quote(name), " (", type ? c10::toString(*type) : info.dtype, " ",
                     at::IntArrayRef(info.shape), " in the file, ", target.tensor.scalar_type(),
                     " ", target.tensor.sizes(), " here)"));
      }
      if (std::ranges::count(sources, info.name) > 0) continue;
      sources.push_back(info.name);
      wanted_.insert(info.name);
    }
    if (sources.empty() && !left_out) mismatch.unmatched.missing.push_back(target.names.front());
  }
  for (const auto& [name, info] : stored) {
    if (!wants(name) && !skipped.contains(name))
      mismatch.unmatched.unexpected.push_back(name.substr(prefix.size()));
  }
}

std::optional<std::string> ModelMatch::only_source_of(const at::Tensor& target) const {
  const std::vector<std::string>& sources = sources_[places_.at(target.unsafeGetTensorImpl())];
  if (sources.size() != 1 || wanted_.count(sources.front()) != 1) return std::nullopt;
  return sources.front();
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
    require_fit(distributed::held_values(values), target.scalar_type(), sources_[i].front());
    result.emplace_back(targets_[i], values);
  }
  return result;
}

detail::Commit prepare_values(const std::vector<std::pair<NamedTensor, at::Tensor>>& pairs,
                              const std::set<const void*>& with_masters) {
  const std::vector<detail::Commit> copies = c10::fmap(pairs, [&](const auto& pair) {
    const at::Tensor& target = pair.first.tensor;
    return detail::prepare_copies(target, pair.second,
                                  with_masters.contains(target.unsafeGetTensorImpl()));
  });
  return [=] {
    for (std::size_t i = 0; i < pairs.size(); ++i) {
      const auto& [target, values] = pairs[i];
      const c10::InferenceMode mode(target.tensor.is_inference());
      const c10::NoGradGuard no_grad;
      copies[i]();
      if (distributed::is_stub(values)) continue;
      detail::without_expansion(target.tensor.detach(), target.tensor)
          .copy_(detail::without_expansion(values, target.tensor));
    }
  };
}

}  // namespace ampengine::io
