#include "amp/setup_warnings.h"

#include <algorithm>

#include "base/file_limits.h"
#include "base/log.h"
#include "optim/group_options.h"

namespace ampengine::detail {

void warn_if_too_many_to_save(const Step& step, const torch::nn::Module* model, const char* call) {
  // A checkpoint's header names each parameter in its weight, its two moments and perhaps its
  // gradient, and in its step count, group and place. Compact state has up to two more tensors.
  constexpr std::size_t kTensorBytes = 110;
  constexpr std::size_t kScalarBytes = 35;
  const std::size_t count = step.weights().size();
  std::size_t name = 8;  // as long as "#1000000", for a parameter that the model lacks
  if (model != nullptr) {
    const std::vector<std::string> names = model->named_parameters().keys();
    std::size_t letters = 0;
    for (const std::string& each : names) letters += each.size();
    name = std::max(name, 1 + letters / std::max<std::size_t>(names.size(), 1));
  }
  const auto is_compact = [&](const torch::optim::OptimizerParamGroup& group) {
    return is_fused(step.optimizer()) && fused_options(group, call).config().compact_state == true;
  };
  const std::size_t tensors =
      3 + (step.options().accumulation_steps > 1 ? 1 : 0) +
      (std::ranges::any_of(step.optimizer().param_groups(), is_compact) ? 2 : 0);
  const std::size_t each = tensors * (name + kTensorBytes) + 4 * (name + kScalarBytes);
  if (count * each <= io::kMaxHeaderBytes) return;
  log(LogLevel::kWarning,
      c10::str(call, ": the optimizer has ", count,
               " parameter tensors, and a checkpoint has room for about ",
               io::kMaxHeaderBytes / each,
               "; save_checkpoint may refuse them. Join small tensors into larger ones"));
}

}  // namespace ampengine::detail
