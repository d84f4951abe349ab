#pragma once

#include "ampengine/lm/model/generate.h"
#include "run/settings.h"

namespace gpt {

/// An answer takes the likeliest token each time, up to its end mark. Other text is sampled.
lm::GenerateOptions generation_for(const Settings& settings, const lm::TextFormat& text,
                                   bool is_answer);

}  // namespace gpt
