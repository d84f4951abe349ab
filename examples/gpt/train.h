#pragma once

#include "corpus.h"
#include "settings.h"

namespace gpt {

/// Trains, evaluates, and prints a sample.
void train(const Settings& settings, const Corpus& corpus);

}  // namespace gpt
