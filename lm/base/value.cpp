#include "base/value.h"

#include <algorithm>
#include <ranges>
#include <stdexcept>

namespace ampengine::lm {

void require_room(std::size_t bytes) {
  if (bytes > Value::kMostBytes) throw std::runtime_error("a value grows past 128 MiB");
}

Value::Value(std::string text) : bytes_(8 + text.size()) {
  require_room(bytes_);
  data_ = std::make_shared<const std::string>(std::move(text));
}

Value::Value(List items, bool is_tuple) : is_tuple_(is_tuple) {
  for (const Value& item : items) count(item);
  data_ = std::make_shared<const List>(std::move(items));
}

Value::Value(Dict items) {
  for (const auto& [key, item] : items) count(item, key.size());
  data_ = std::make_shared<Dict>(std::move(items));
}

void Value::count(const Value& part, std::size_t key_bytes) {
  require_room(bytes_ += key_bytes + part.bytes_);
  depth_ = std::max(depth_, part.depth_ + 1);
  if (depth_ > kDeepest) throw std::runtime_error("it is nested too deeply");
}

// The depth marks it, and keeps it out of all other values, so that none can come to hold itself.
Value Value::make_namespace(Dict items) {
  Value value(std::move(items));
  value.depth_ = kDeepest + 1;
  return value;
}

void Value::assign(const std::string& key, const Value& value) const {
  if (depth_ <= kDeepest || value.depth_ > kDeepest)
    throw std::runtime_error("only a namespace's members can be set, and not to a namespace");
  set_item(*shared<Dict>(), key, value);
}

const Value& Value::operator[](std::string_view key) const {
  static const Value undefined;
  if (dict() == nullptr) return undefined;
  for (const auto& [name, value] : *dict() | std::views::reverse) {  // of two, JSON's last counts
    if (name == key) return value;
  }
  return undefined;
}

bool Value::is_true() const {
  if (text() != nullptr) return !text()->empty();
  if (list() != nullptr) return !list()->empty();
  if (dict() != nullptr) return !dict()->empty() || depth_ > kDeepest;
  if (integer() != nullptr) return *integer() != 0;
  if (real() != nullptr) return *real() != 0;
  return flag() != nullptr && *flag();
}

void set_item(Value::Dict& dict, std::string_view key, Value value) {
  for (auto& item : dict | std::views::reverse) {
    if (item.first != key) continue;
    item.second = std::move(value);
    return;
  }
  dict.emplace_back(key, std::move(value));
}

}  // namespace ampengine::lm
