#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "ampengine/io/arguments.h"

namespace ampengine {

/// What a load left out.
struct UnmatchedNames {
  std::vector<std::string> missing = {};     ///< In the model, not in the file.
  std::vector<std::string> unexpected = {};  ///< In the file, not in the model.
  std::vector<std::string> mismatched = {};  ///< In both, with different shapes.
};

/// Writes parameters and buffers as plain safetensors, under the names of PyTorch's `state_dict()`,
/// to a path or a stream. A tied weight is written under each of its names.
void save_weights(const detail::OutputFile& file, detail::ModuleRef model);

struct LoadWeightsOptions {
  /// Off, missing and unexpected names are returned, and are no error.
  bool strict = true;
  /// On, a tensor of another shape is left out, as a new head's is, and listed as mismatched.
  /// That is no error even with `strict`.
  bool skip_mismatched = false;
};

/// Reads a safetensors file, a Hugging Face folder, sharded or not, or the model in a checkpoint.
/// One of a tied weight's names is enough. Masters and weight averages follow. If it throws
/// `std::runtime_error`, nothing has changed.
UnmatchedNames load_weights(const detail::InputFile& file, detail::ModuleRef model,
                            const LoadWeightsOptions& options = {});

/// These two save and load tensors by name, for files whose names or layouts are not the model's.
void save_weights(const detail::OutputFile& file, const std::map<std::string, at::Tensor>& tensors);
std::map<std::string, at::Tensor> load_weights(const detail::InputFile& file);

using ConvertWeight = std::function<at::Tensor(const std::string& name, const at::Tensor& tensor)>;
/// Loads tensors by name, and keeps what `convert` returns for each tensor, such as a quantized
/// one's data, unless that is undefined. Of a plain safetensors file or folder, only one tensor at
/// a time is in memory as it is stored.
std::map<std::string, at::Tensor> load_converted_weights(const detail::InputFile& file,
                                                         const ConvertWeight& convert);

}  // namespace ampengine
