// The layouts in which people keep samples, brought to three kinds.
#pragma once

#include <variant>

#include "ampengine/lm/data/corpus.h"
#include "chat/chat_template.h"

namespace ampengine::lm {

struct Completion {
  std::string prompt;
  std::string completion;
};

/// A plain text, a prompt with its completion, or messages.
using Record = std::variant<std::string, Completion, Conversation>;

/// Throws `UnknownColumns` if the record is in none of the layouts.
Record read_record(const Value& record, const DataOptions& options);

}  // namespace ampengine::lm
