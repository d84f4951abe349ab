#pragma once

#include "base/json_file.h"

namespace ampengine::lm {

/// Reads settings, and refuses those out of range by name.
struct Config {
  [[nodiscard]] std::int64_t size(const char* key, std::int64_t most,
                                  std::int64_t otherwise = 0) const {
    const Json value = field(json, key).is_null() ? Json(otherwise) : json.at(key);
    if (!value.is_number_integer() || value < 1 || value > most)
      refuse(key, "a number from 1 to " + std::to_string(most));
    return value;
  }
  [[nodiscard]] double positive(const char* key, double otherwise = 0) const {
    const Json value = field(json, key).is_null() ? Json(otherwise) : json.at(key);
    if (!value.is_number() || value <= 0) refuse(key, "a number above 0");
    return value;
  }
  [[nodiscard]] double probability(const char* key) const {
    const Json value = field(json, key).is_null() ? Json(0) : json.at(key);
    if (!value.is_number() || value < 0 || value >= 1) refuse(key, "a probability");
    return value;
  }
  void require(const Json& expected) const { require_settings(file, json, expected); }
  [[noreturn]] void refuse(const char* key, const std::string& wanted) const {
    refuse_setting(file, json, key, wanted);
  }

  const std::filesystem::path& file;
  const Json& json;
};

}  // namespace ampengine::lm
