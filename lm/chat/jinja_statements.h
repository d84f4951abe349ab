// What a template's statements do. jinja.cpp reads them.
#pragma once

#include "chat/jinja_context.h"

namespace ampengine::lm::jinja {

enum class Flow : std::uint8_t { kGoOn, kBreak, kContinue };
/// It appends to the text that it is given.
using Statement = Node<Flow, Context&, std::string&>;
using Names = std::vector<std::string>;

Statement print(const Expression& value);
Statement sequence(const std::vector<Statement>& statements);
/// What `body` sets is gone afterwards.
Statement scoped(const Statement& body);
/// What `body` writes, as a value.
Expression captured(const Statement& body);

/// Several names take the items of a tuple.
Statement assign(const Names& names, const Expression& value);
Statement assign_member(const std::string& name, const std::string& member,
                        const Expression& value);

struct Loop {
  Names names;
  Expression items;
  Expression condition = {};  ///< It may be empty, and so may `otherwise`.
  Statement body = {};
  Statement otherwise = {};
};
Statement run_loop(const Loop& loop);

/// A parameter's default may be empty.
using Parameters = std::vector<std::pair<std::string, Expression>>;
Statement define_macro(const std::string& name, const Parameters& parameters,
                       const Statement& body);

}  // namespace ampengine::lm::jinja
