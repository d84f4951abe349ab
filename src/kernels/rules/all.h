// Every fused optimizer. rule.h says what one consists of.
#pragma once

#include "kernels/rules/adagrad.h"
#include "kernels/rules/adam.h"
#include "kernels/rules/compact_adam.h"
#include "kernels/rules/lamb.h"
#include "kernels/rules/lion.h"
#include "kernels/rules/muon.h"
#include "kernels/rules/rmsprop.h"
#include "kernels/rules/sgd.h"
#include "kernels/rules/sparse_adam.h"

namespace ampengine::kernels {

using Rules = List<Adam, CompactAdam, Lamb, Muon, Sgd, Lion, SparseAdam, Adagrad, RmsProp>;

template <class Rule>
inline constexpr auto kRuleId = static_cast<RuleId>(Rules::index_of<Rule>());

}  // namespace ampengine::kernels
