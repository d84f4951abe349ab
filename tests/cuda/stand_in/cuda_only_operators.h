#pragma once

#include <torch/library.h>

namespace stand_in {

/// Call it last, as the last kernel registered for an operator is the one that runs.
void add_cuda_only_operators(torch::Library& library);

}  // namespace stand_in
