// Language models: load one, add adapters, read data, save and generate. Link `ampengine::lm`.
// docs/lm.md is the manual.
#pragma once

#include "ampengine/ampengine.h"
#include "ampengine/lm/data/batches.h"
#include "ampengine/lm/data/corpus.h"
#include "ampengine/lm/model/generate.h"
#include "ampengine/lm/model/weights.h"
