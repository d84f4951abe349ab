// The models and optimizers of a checkpoint: the main ones, and those in `CheckpointOptions::also`.
#pragma once

#include <string>
#include <vector>

#include "ampengine/io/checkpoint_file.h"
#include "io/model_match.h"

namespace ampengine::io {

struct OptimizerPart {
  std::string name;    ///< Empty for the main one.
  std::string prefix;  ///< Of its keys in the file.
  detail::AnyOptimizer optimizer;
};

struct Parts {
  /// Checks the arguments.
  Parts(const detail::ModuleRef& model, detail::AnyOptimizer optimizer,
        const CheckpointOptions& options, const char* call);

  /// Whether a name in the file belongs to none of these models, and is no mistake if unused.
  [[nodiscard]] bool is_foreign(const std::string& name) const;

  /// Of all the models. A further model's names start with "#NAME.".
  std::vector<NamedTensor> tensors;
  std::vector<OptimizerPart> optimizers;

 private:
  std::vector<std::string> prefixes_;
};

}  // namespace ampengine::io
