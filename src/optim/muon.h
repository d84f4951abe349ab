// The part of Muon that is not element-wise.
#pragma once

#include <vector>

#include "optim/entries.h"

namespace ampengine::detail {

/// The factor on the learning rate for the shape of an entry's matrix.
double muon_lr_scale(const Entry& entry);

/// Replaces the `direction` of each entry, all on one device, by its Newton-Schulz iterate. It does
/// not wait for a GPU.
void orthogonalise(const std::vector<const Entry*>& entries);

}  // namespace ampengine::detail
