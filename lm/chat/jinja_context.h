// The state of one rendering of a template.
#pragma once

#include <algorithm>
#include <concepts>
#include <map>
#include <stdexcept>

#include "base/text.h"
#include "chat/jinja.h"

namespace ampengine::lm::jinja {

[[noreturn]] inline void unsupported(std::string_view what) {
  throw std::runtime_error("it uses \"" + excerpt(what) + "\" in a way that is not implemented");
}

/// Those of a call. A filter's, a test's or a method's first is the value that it works on.
struct Arguments {
  /// Undefined if it is given neither by place nor by name.
  [[nodiscard]] Value get(std::size_t place, std::string_view name = {}) const {
    if (place < by_place.size()) return by_place[place];
    const auto found = std::ranges::find(by_name, name, &Value::Dict::value_type::first);
    return found != by_name.end() ? found->second : Value();
  }

  Value::List by_place;
  Value::Dict by_name = {};
};

struct Context {
  /// Work is counted in bytes read or written. Any one operation costs about as much as this many.
  static constexpr std::size_t kStep = 64;

  void spend(std::size_t bytes) {
    if (bytes + kStep > budget) throw std::runtime_error("it takes too long, and may never end");
    budget -= bytes + kStep;
  }

  /// The innermost variable of that name. A macro sees its own and the template's.
  [[nodiscard]] Value find(std::string_view name) const {
    for (std::size_t i = scopes.size(); i > 0; i = i - 1 == macro_scope && i > 1 ? 1 : i - 1) {
      for (const auto& [key, value] : scopes[i - 1]) {
        if (key == name) return value;
      }
    }
    return {};
  }

  std::size_t budget = 0;
  std::string date;
  std::vector<Value::Dict> scopes;
  std::size_t macro_scope = 0;  ///< Where the running macro's scopes start.
  std::map<std::string, std::function<Value(Context&, const Arguments&)>> macros = {};
  Output output = {};
};

/// A function whose copies share it. Those of a plain `std::function` would each copy the whole
/// tree below it.
template <class Result, class... Args>
class Node {
 public:
  Node() = default;
  template <std::invocable<Args...> Function>
    requires(!std::same_as<Function, Node>)
  Node(Function function)  // NOLINT(google-explicit-constructor): rules return lambdas
      : function_(std::make_shared<std::function<Result(Args...)>>(std::move(function))) {}

  Result operator()(Args... args) const { return (*function_)(args...); }
  explicit operator bool() const { return function_ != nullptr; }

 private:
  std::shared_ptr<const std::function<Result(Args...)>> function_;
};

using Expression = Node<Value, Context&>;

}  // namespace ampengine::lm::jinja
