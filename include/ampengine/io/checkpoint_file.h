#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "ampengine/io/arguments.h"

namespace ampengine {

/// The user's own values in a checkpoint, such as the position in the data. Names and texts are
/// UTF-8.
struct ExtraState {
  std::map<std::string, double> scalars = {};
  std::map<std::string, std::string> texts = {};
  std::map<std::string, at::Tensor> tensors = {};  ///< Loaded onto the CPU.
};

/// A further model in a checkpoint, such as a GAN's discriminator, and perhaps its optimizer.
struct CheckpointPart {
  std::string name;  ///< Without "." or "#".
  detail::ModuleRef model;
  detail::AnyOptimizer optimizer = {};
};

/// Further state. What is not null is read by a save and written by a load.
struct CheckpointOptions {
  /// A pointer to an `LRScheduler` or a `ReduceLROnPlateauScheduler`, whose progress is kept. An
  /// `AMPOptimizer`'s own schedule is saved without this.
  detail::AnyScheduler scheduler = nullptr;
  /// A scaler that is used alone. An `AMPOptimizer`'s is saved without this.
  GradScaler* scaler = nullptr;
  ExtraState* extra = nullptr;
  /// Off, a load goes on with a warning where names are missing or unexpected.
  bool strict = true;
  /// Off, a load leaves LibTorch's random generators alone.
  bool restore_random_state = true;
  /// After `init_distributed` every rank must make the call, unless this is on.
  bool this_rank_alone = false;
  /// A load may ask for fewer of them than were saved.
  std::vector<CheckpointPart> also = {};
  /// On, a save leaves out the parameters that need no gradient and have no optimizer state, such
  /// as a LoRA run's base model. The file says so, and a load then leaves the model's frozen
  /// parameters as they are.
  bool trainable_only = false;
  /// On, a load gives parameters and buffers the file's number of rows, as after `keep_rows`.
  bool resize = false;
};

/// Writes all that an exact resume needs, as one safetensors file, to a path or a stream. A path
/// keeps its earlier file until the new one is whole and on disk.
void save_checkpoint(const detail::OutputFile& file, std::int64_t epoch, detail::ModuleRef model,
                     detail::AnyOptimizer optimizer = {}, const CheckpointOptions& options = {});

/// Returns the epoch. Values go to the devices and types that the model has now. If it throws
/// `std::runtime_error`, for a damaged file or one that does not fit, nothing has changed.
std::int64_t load_checkpoint(const detail::InputFile& file, detail::ModuleRef model,
                             detail::AnyOptimizer optimizer = {},
                             const CheckpointOptions& options = {});

}  // namespace ampengine
