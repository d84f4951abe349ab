// The two things that the program does.
#pragma once

#include "run/settings.h"

namespace gpt {

/// Trains, evaluates, saves, and prints a sample. Returns the signal that stopped it, or 0.
int train(Settings settings);

/// Prints what a saved model makes of `--prompt`.
void answer_prompt(const Settings& settings);

}  // namespace gpt
