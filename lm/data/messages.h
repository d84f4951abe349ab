// The ways in which people write a message, brought to that of transformers.
#pragma once

#include "chat/chat_template.h"

namespace ampengine::lm {

/// `value`, which a message calls `name`. Throws unless it is a text.
const std::string& text_in(const Value& value, std::string_view name);
/// `value`, or the JSON that it holds if it is a text, as a table's cell is.
Value structure_in(const Value& value, std::string_view name);

/// Appends a list of messages. With `may_count`, the assistant's become answers.
void add_messages(const Value& list, bool may_count, Conversation& conversation);

/// Takes a message as run folders without a date did: its role, its content, and a weight of 0.
Value as_in_undated_run(const Value& message);

}  // namespace ampengine::lm
