// How TorchScript runs a script. Tested on LibTorch 2.11 and 2.16.
#pragma once

namespace torch::jit {
struct Graph;
}

namespace ampengine::detail {

/// Makes each `with torch.autocast(..., enabled=False)` of the graph turn this thread's autocast
/// off. LibTorch's interpreter leaves it on.
void honour_autocast_regions(torch::jit::Graph& graph);

/// Whether a scripted model is running that computes the same whatever its tensors' strides are.
bool may_use_channels_last();

/// A script that is called while one lives keeps for good the plan of that call, and so saves the
/// same tensors when it is called again.
class SettledScripts {
 public:
  SettledScripts();
  ~SettledScripts();
  SettledScripts(const SettledScripts&) = delete;
  SettledScripts& operator=(const SettledScripts&) = delete;
};

}  // namespace ampengine::detail
