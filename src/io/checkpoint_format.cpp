#include "io/checkpoint_format.h"

#include <array>
#include <charconv>

#include "optim/compact_state.h"

namespace ampengine::io {
namespace {

using detail::require;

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
  const auto found = reader.header().metadata.find(kVersionKey);
  if (found == reader.header().metadata.end()) return false;
  const auto version = parse<std::int64_t>(kVersionKey, found->second);
  require<std::runtime_error>(version >= 1 && version <= kFormatVersion, "it has format version ",
                              version, ", and this ampengine reads up to version ", kFormatVersion,
                              "; load it with a newer ampengine");
  reader.expect_seal();
  return true;
}

Tensors read_joined(Reader& reader, bool is_checkpoint,
                    const std::function<bool(const std::string&)>& wanted) {
  if (!is_checkpoint) return read_tensors(reader, wanted);
  const std::string prefix = kRemainderPrefix;
  const auto weight_of = [&](const std::string& name) {
    return kModelPrefix + name.substr(prefix.size());
  };
  Tensors tensors = read_tensors(reader, [&](const std::string& name) {
    return wanted(name.starts_with(prefix) ? weight_of(name) : name);
  });
  for (auto item = tensors.lower_bound(prefix);
       item != tensors.end() && item->first.starts_with(prefix); item = tensors.erase(item)) {
    const auto& [name, codes] = *item;
    const auto weight = tensors.find(weight_of(name));
    require<std::runtime_error>(
        weight != tensors.end() && weight->second.scalar_type() == at::kBFloat16 &&
            codes.scalar_type() == at::kChar && codes.sizes() == weight->second.sizes(),
        quote(name), " is not the int8 remainder of a bf16 weight of its shape");
    weight->second = detail::join_remainder(weight->second, codes);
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
