#include "io/checkpoint_format.h"

#include <array>
#include <charconv>

#include "diagnostics/require.h"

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
