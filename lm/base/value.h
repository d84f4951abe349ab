// The values that records hold and chat templates work on. They are Python's, as far as JSON goes.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace ampengine::lm {

/// Copies share their contents, so they cost nothing, and a dict keeps its identity.
class Value {
 public:
  using List = std::vector<Value>;
  using Dict = std::vector<std::pair<std::string, Value>>;  ///< In the order of insertion.

  /// No value nests deeper or holds more, so whatever walks over one ends soon.
  static constexpr int kDeepest = 64;
  static constexpr std::size_t kMostBytes = 1 << 27;

  /// Undefined, as a key that is missing.
  Value() = default;
  // NOLINTBEGIN(google-explicit-constructor): a value is any of these
  Value(std::nullptr_t none) : data_(none) {}
  Value(bool flag) : data_(flag) {}
  Value(std::int64_t number) : data_(number) {}
  Value(double number) : data_(number) {}
  Value(std::string text);
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(List items, bool is_tuple = false);
  Value(Dict items);
  // NOLINTEND(google-explicit-constructor)

  /// Jinja's `namespace()`: the one kind of value that can change. No other may hold it.
  static Value make_namespace(Dict items);
  void assign(const std::string& key, const Value& value) const;

  [[nodiscard]] bool is_defined() const { return data_.index() != 0; }
  [[nodiscard]] bool is_none() const { return get<std::nullptr_t>() != nullptr; }
  [[nodiscard]] bool is_given() const { return is_defined() && !is_none(); }
  [[nodiscard]] bool is_tuple() const { return is_tuple_; }
  // Each is null unless the value is of that type.
  [[nodiscard]] const bool* flag() const { return get<bool>(); }
  [[nodiscard]] const std::int64_t* integer() const { return get<std::int64_t>(); }
  [[nodiscard]] const double* real() const { return get<double>(); }
  [[nodiscard]] const std::string* text() const { return shared<const std::string>(); }
  [[nodiscard]] const List* list() const { return shared<const List>(); }
  [[nodiscard]] const Dict* dict() const { return shared<Dict>(); }

  /// Undefined unless this is a dict with that key.
  [[nodiscard]] const Value& operator[](std::string_view key) const;
  /// As Python's `bool()`.
  [[nodiscard]] bool is_true() const;
  /// Roughly its size in memory, with shared parts counted at each use.
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  template <class T>
  [[nodiscard]] const T* get() const {
    return std::get_if<T>(&data_);
  }
  template <class T>
  [[nodiscard]] T* shared() const {
    const auto* pointer = get<std::shared_ptr<T>>();
    return pointer != nullptr ? pointer->get() : nullptr;
  }
  void count(const Value& part, std::size_t key_bytes = 0);

  std::variant<std::monostate, std::nullptr_t, bool, std::int64_t, double,
               std::shared_ptr<const std::string>, std::shared_ptr<const List>,
               std::shared_ptr<Dict>>
      data_;
  std::size_t bytes_ = 8;
  int depth_ = 0;
  bool is_tuple_ = false;
};

/// Throws for a text or a value of more than `Value::kMostBytes`.
void require_room(std::size_t bytes);

/// Sets a key, which keeps its place if it was there.
void set_item(Value::Dict& dict, std::string_view key, Value value);

}  // namespace ampengine::lm
