#include "chat/jinja_statements.h"

#include "chat/jinja_values.h"

namespace ampengine::lm::jinja {
namespace {

/// Blocks and macro calls in one another. It keeps a recursion within the stack.
constexpr std::size_t kMostScopes = 100;

/// An error ends the whole rendering, so a scope is closed only where all went well.
auto in_new_scope(Context& context, const auto& work) {
  if (context.scopes.size() > kMostScopes) throw std::runtime_error("it calls itself too deeply");
  context.scopes.emplace_back();
  auto result = work();
  context.scopes.pop_back();
  return result;
}

void set_names(const Names& names, const Value& value, Context& context) {
  context.spend(0);
  if (names.size() == 1) return set_item(context.scopes.back(), names[0], value);
  const Value items = items_of(value, context);
  if (items.list()->size() != names.size())
    throw std::runtime_error("it unpacks the wrong number of values into " + names[0]);
  for (std::size_t i = 0; i < names.size(); ++i)
    set_item(context.scopes.back(), names[i], (*items.list())[i]);
}

/// The variable `loop`.
Value place_in(const Value::List& items, std::int64_t i, Context& context) {
  context.spend(16 * Context::kStep);
  const std::int64_t size = std::ssize(items);
  return Value::Dict{{"index0", i},
                     {"index", i + 1},
                     {"revindex0", size - i - 1},
                     {"revindex", size - i},
                     {"first", i == 0},
                     {"last", i + 1 == size},
                     {"length", size},
                     {"previtem", i > 0 ? *(items.begin() + i - 1) : Value()},
                     {"nextitem", i + 1 < size ? *(items.begin() + i + 1) : Value()}};
}

Value items_for(const Loop& loop, Context& context) {
  Value all = items_of(loop.items(context), context);
  if (!loop.condition) return all;
  Value::List kept;
  std::ranges::copy_if(*all.list(), std::back_inserter(kept), [&](const Value& each) {
    return in_new_scope(context, [&] {
      set_names(loop.names, each, context);
      return loop.condition(context).is_true();
    });
  });
  return kept;
}

}  // namespace

Statement print(const Expression& value) {
  return [value](Context& context, std::string& out) {
    const Value result = value(context);
    context.spend(result.bytes() * (result.text() != nullptr ? 1 : 16));
    require_room(out.append(as_text(result)).size());
    return Flow::kGoOn;
  };
}

Statement sequence(const std::vector<Statement>& statements) {
  return [statements](Context& context, std::string& out) {
    for (const Statement& each : statements) {
      context.spend(0);
      if (const Flow flow = each(context, out); flow != Flow::kGoOn) return flow;
    }
    return Flow::kGoOn;
  };
}

Statement scoped(const Statement& body) {
  return [body](Context& context, std::string& out) {
    return in_new_scope(context, [&] { return body(context, out); });
  };
}

Expression captured(const Statement& body) {
  return [body = scoped(body)](Context& context) {
    std::string out;
    body(context, out);
    return Value(std::move(out));
  };
}

Statement assign(const Names& names, const Expression& value) {
  return [=](Context& context, std::string& /*out*/) {
    set_names(names, value(context), context);
    return Flow::kGoOn;
  };
}

Statement assign_member(const std::string& name, const std::string& member,
                        const Expression& value) {
  return [=](Context& context, std::string& /*out*/) {
    context.find(name).assign(member, value(context));
    return Flow::kGoOn;
  };
}

Statement run_loop(const Loop& loop) {
  return [loop](Context& context, std::string& out) {
    const Value items = items_for(loop, context);
    if (!items.is_true() && loop.otherwise) return loop.otherwise(context, out);
    std::int64_t place = 0;
    for (const Value& each : *items.list()) {
      const std::size_t begin = out.size();
      const Flow flow = in_new_scope(context, [&] {
        set_names(loop.names, each, context);
        set_item(context.scopes.back(), "loop", place_in(*items.list(), place++, context));
        return loop.body(context, out);
      });
      if (each.dict() != nullptr && &out == &context.output.text) {
        Span& span = context.output.written_for[each.dict()];
        if (out.size() - begin > span.end - span.begin) span = {.begin = begin, .end = out.size()};
      }
      if (flow == Flow::kBreak) break;
    }
    return Flow::kGoOn;
  };
}

Statement define_macro(const std::string& name, const Parameters& parameters,
                       const Statement& body) {
  const auto macro = [=](Context& context, const Arguments& arguments) {
    const std::size_t outer = std::exchange(context.macro_scope, context.scopes.size());
    return in_new_scope(context, [&] {
      for (std::size_t i = 0; i < parameters.size(); ++i) {
        const auto& [parameter, otherwise] = parameters[i];
        const Value given = arguments.get(i, parameter);
        const bool is_left_out = i >= arguments.by_place.size() && !given.is_defined();
        set_names({parameter}, is_left_out && otherwise ? otherwise(context) : given, context);
      }
      std::string out;
      body(context, out);
      context.macro_scope = outer;
      return Value(std::move(out));
    });
  };
  return [=](Context& context, std::string& /*out*/) {
    context.macros[name] = macro;
    set_names({name}, true, context);  // for `name is defined`
    return Flow::kGoOn;
  };
}

}  // namespace ampengine::lm::jinja
