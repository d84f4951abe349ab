#include "base/json_file.h"

namespace ampengine::lm {

Json parse_json(std::string_view text) {
  return Json::parse(text, [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    constexpr int kDeepest = 64;
    if (depth > kDeepest) throw Json::other_error::create(0, "it is nested too deeply", nullptr);
    return true;
  });
}

std::string cause_of(const Json::exception& error) {
  const std::string_view text = error.what();
  return printable(text.substr(text.find(']') + 2, 200));
}

Json read_json_if_present(const std::filesystem::path& file) {
  if (!exists(file)) return Json::object();
  return read_json(file, [](const Json& json) { return Json(json.get<Json::object_t>()); });
}

const Json& field(const Json& object, const std::string& key) {
  static const Json null;
  const auto found = object.find(key);
  return found != object.end() ? *found : null;
}

void refuse_setting(const std::filesystem::path& file, const Json& object, const std::string& key,
                    const std::string& wanted) {
  throw std::runtime_error(in_quotes(file) + " has " + key + " " +
                           excerpt(field(object, key).dump()) + "; ampengine needs " + wanted);
}

void require_settings(const std::filesystem::path& file, const Json& object, const Json& expected) {
  for (const auto& item : expected.items()) {
    const Json& found = field(object, item.key());
    if (!found.is_null() && found != item.value())
      refuse_setting(file, object, item.key(), item.value().dump());
  }
}

void write_json(const std::filesystem::path& file, const Json& json, int indent) {
  write_bytes(file, json.dump(indent, ' ', false, Json::error_handler_t::replace) + "\n");
}

}  // namespace ampengine::lm
