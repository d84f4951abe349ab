#pragma once

#include <nlohmann/json.hpp>

#include <stdexcept>

#include "text/text.h"

namespace gpt {

using Json = nlohmann::json;

/// Returns `use(json)`. What the parser or a lookup refuses is reported with the file's name.
auto read_json(const std::filesystem::path& file, const auto& use) {
  constexpr int kDeepest = 64;
  const auto limit_depth = [&](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > kDeepest) throw std::runtime_error(in_quotes(file) + " is nested too deeply");
    return true;
  };
  try {
    return use(Json::parse(read_text(file), limit_depth));
  } catch (const Json::exception& error) {
    const std::string_view text = error.what();
    throw std::runtime_error(in_quotes(file) +
                             " is damaged:" + printable(text.substr(text.find(']') + 1, 200)));
  }
}

inline void write_json(const std::filesystem::path& file, const Json& json, int indent = 2) {
  write_bytes(file, json.dump(indent, ' ', false, Json::error_handler_t::replace) + "\n");
}

}  // namespace gpt
