#include "io/checkpoint_format.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "distributed/sharding.h"
#include "optim/compact_state.h"

namespace ampengine::io {
namespace {

using detail::require;

constexpr std::array<std::string_view, kFormatVersion> kReadableVersions = {"1", "2"};

template <class Number>
Number parse(const std::string& name, const std::string& text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) {
    throw std::runtime_error(quote(name) + " is " + quote(text) +
                             ", which is not a number of its kind");
  }
  return value;
}

}  // namespace

bool open_checkpoint(Reader& reader) {
  const Texts& texts = reader.header().metadata;
  const auto found = texts.find(kVersionKey);
  const bool has_version = found != texts.end();
  if (has_version && std::ranges::count(kReadableVersions, found->second) > 0) {
    reader.expect_seal();
    return true;
  }
  // Damage may have hit the version or its name. Only the checksum tells that from a newer format.
  const auto is_own = [](const TensorInfo& info) { return info.name == "rank.0.random.cpu"; };
  const bool looks_like_one = has_version || (texts.contains("epoch") && texts.contains("ranks")) ||
                              std::ranges::any_of(reader.header().tensors, is_own);
  if (looks_like_one && reader.ends_in_seal()) {
    reader.expect_seal();
    reader.skip(reader.header().data_bytes());
    reader.finish();
    require<std::runtime_error>(has_version, "it lacks ", quote(kVersionKey));
  }
  if (!has_version) return false;
  throw std::runtime_error(c10::str("it has format version ",
                                    parse<std::int64_t>(kVersionKey, found->second),
                                    ", and this ampengine reads up to version ", kFormatVersion,
                                    "; load it with a newer ampengine"));
}

Tensors read_joined(Reader& reader, bool is_checkpoint,
                    const std::function<bool(const std::string&)>& wanted, const Keep& keep) {
  if (!is_checkpoint) return read_tensors(reader, wanted, keep);
  const std::string prefix = kRemainderPrefix;
  const auto weight_of = [&](const std::string& name) {
    return kModelPrefix + name.substr(prefix.size());
  };
  Tensors tensors = read_tensors(
      reader,
      [&](const std::string& name) {
        return wanted(name.starts_with(prefix) ? weight_of(name) : name);
      },
      keep);
  for (auto item = tensors.lower_bound(prefix);
       item != tensors.end() && item->first.starts_with(prefix); item = tensors.erase(item)) {
    const auto& [name, codes] = *item;
    const auto weight = tensors.find(weight_of(name));
    require<std::runtime_error>(
        weight != tensors.end() && weight->second.scalar_type() == at::kBFloat16 &&
            codes.scalar_type() == at::kChar && codes.sizes() == weight->second.sizes(),
        quote(name), " is not the int8 remainder of a bf16 weight of its shape");
    using distributed::held_values;
    const at::Tensor joined =
        detail::join_remainder(held_values(weight->second), held_values(codes));
    const distributed::Shard* shard = distributed::shard_of(codes);
    weight->second = shard != nullptr
                         ? distributed::make_stub({.sharding = shard->sharding, .values = joined})
                         : joined;
  }
  return tensors;
}

void Contents::add(const std::string& prefix, const StateDict& state) {
  for (const auto& [name, tensor] : state.tensors) tensors[prefix + name] = tensor;
  for (const auto& [name, value] : state.scalars) {
    std::array<char, 32> digits{};
    texts[prefix + name].assign(
        digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr);
  }
}

StateDict Contents::under(const std::string& prefix) const {
  StateDict state{.tensors = items_under(tensors, prefix)};
  for (const auto& [name, text] : items_under(texts, prefix))
    state.scalars[name] = parse<double>(prefix + name, text);
  return state;
}

std::int64_t Contents::integer(const std::string& name) const {
  require<std::runtime_error>(texts.contains(name), "it lacks ", quote(name));
  return parse<std::int64_t>(name, texts.at(name));
}

}  // namespace ampengine::io
