#include "base/value_json.h"

#include <algorithm>

#include "base/json_file.h"

namespace ampengine::lm {
namespace {

class ValueBuilder final : public nlohmann::json_sax<Json> {
 public:
  /// With `streams`, the items of an outermost array go to `use` in place of the array.
  ValueBuilder(UseValue use, bool streams) : use_(std::move(use)), streams_(streams) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool flag) override { return add(flag); }
  bool number_integer(std::int64_t number) override { return add(number); }
  bool number_unsigned(std::uint64_t number) override {
    return number <= INT64_MAX ? add(static_cast<std::int64_t>(number))
                               : add(static_cast<double>(number));
  }
  bool number_float(double number, const std::string& /*text*/) override { return add(number); }
  bool string(std::string& text) override { return add(std::move(text)); }
  bool binary(Json::binary_t& /*bytes*/) override { return false; }
  bool key(std::string& name) override {
    open_.back().dict.emplace_back(std::move(name), Value());
    return true;
  }
  bool start_object(std::size_t /*size*/) override { return open(); }
  bool start_array(std::size_t /*size*/) override {
    return (open_.empty() && std::exchange(streams_, false)) || open();
  }
  bool end_object() override { return close(std::move(open_.back().dict)); }
  bool end_array() override { return open_.empty() || close(std::move(open_.back().list)); }
  bool parse_error(std::size_t /*place*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    throw std::runtime_error(cause_of(error));
  }

 private:
  struct Open {
    Value::List list;
    Value::Dict dict;
  };

  bool open() {
    if (open_.size() >= Value::kDeepest) throw std::runtime_error("it is nested too deeply");
    open_.emplace_back();
    return true;
  }
  bool close(Value whole) {
    open_.pop_back();
    return add(std::move(whole));
  }
  bool add(Value value) {
    if (open_.empty()) {
      use_(value);
    } else if (open_.back().dict.empty()) {
      open_.back().list.push_back(std::move(value));
    } else {
      open_.back().dict.back().second = std::move(value);
    }
    return true;
  }

  UseValue use_;
  bool streams_;
  std::vector<Open> open_;
};

void write_value(const Value& value, const JsonStyle& style, const std::string& margin,
                 std::string& out) {
  const auto write_plain = [&](const Json& json) {
    out += json.dump(-1, ' ', style.ensure_ascii, Json::error_handler_t::replace);
  };
  const auto write_all = [&](const auto& items, const char* brackets, const auto& write_item) {
    const std::string inner = style.indent ? margin + *style.indent : margin;
    out += brackets[0];
    for (std::size_t i = 0; i < items.size(); ++i) {
      require_room(out.append(i > 0 ? style.after_item : "").append(inner).size());
      write_item(items[i], inner);
    }
    out.append(items.empty() ? "" : margin) += brackets[1];
  };
  if (value.list() != nullptr) {
    write_all(*value.list(), "[]", [&](const Value& item, const std::string& inner) {
      write_value(item, style, inner, out);
    });
  } else if (value.dict() != nullptr) {
    Value::Dict items = *value.dict();
    if (style.sort_keys) std::ranges::sort(items, {}, &Value::Dict::value_type::first);
    write_all(items, "{}", [&](const auto& item, const std::string& inner) {
      write_plain(item.first);
      write_value(item.second, style, inner, out += style.after_key);
    });
  } else if (!value.is_defined()) {
    throw std::runtime_error("an undefined value cannot be written as JSON");
  } else {
    write_plain(value.text() != nullptr      ? Json(*value.text())
                : value.integer() != nullptr ? Json(*value.integer())
                : value.real() != nullptr    ? Json(*value.real())
                : value.flag() != nullptr    ? Json(*value.flag())
                                             : Json());
  }
}

}  // namespace

Value parse_value(std::string_view text) {
  Value result;
  ValueBuilder builder([&](const Value& value) { result = value; }, /*streams=*/false);
  Json::sax_parse(text, &builder);
  return result;
}

void parse_items(std::istream& stream, const UseValue& use) {
  ValueBuilder builder(use, /*streams=*/true);
  Json::sax_parse(stream, &builder, Json::input_format_t::json, /*strict=*/false);
}

std::string to_json(const Value& value, const JsonStyle& style) {
  std::string out;
  write_value(value, style, style.indent ? "\n" : "", out);
  return out;
}

}  // namespace ampengine::lm
