#pragma once

#include <nlohmann/json.hpp>

#include <stdexcept>

#include "base/text.h"
#include "base/text_reader.h"

namespace ampengine::lm {

using Json = nlohmann::json;

/// Throws `Json::exception` for what is not JSON, or is nested over 64 deep.
Json parse_json(std::string_view text);
/// What the library says is wrong, without its error's number.
std::string cause_of(const Json::exception& error);

/// Returns `use(json)`. What the parser or a lookup refuses is reported with the file's name.
auto read_json(const std::filesystem::path& file, const auto& use) {
  try {
    return use(parse_json(read_text(file)));
  } catch (const Json::exception& error) {
    throw std::runtime_error(in_quotes(file) + " is damaged: " + cause_of(error));
  }
}

/// An empty object if there is no such file.
Json read_json_if_present(const std::filesystem::path& file);

/// `object[key]`, or null. `object` need not be one.
const Json& field(const Json& object, const std::string& key);

/// Throws an error that names the setting `key` of `object`, its value, and what is `wanted`.
[[noreturn]] void refuse_setting(const std::filesystem::path& file, const Json& object,
                                 const std::string& key, const std::string& wanted);
/// Refuses the first of the `expected` settings that `object` has with another value than that or
/// null.
void require_settings(const std::filesystem::path& file, const Json& object, const Json& expected);

void write_json(const std::filesystem::path& file, const Json& json, int indent = 2);

}  // namespace ampengine::lm
