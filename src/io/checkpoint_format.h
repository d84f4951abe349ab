// The names in a checkpoint file. docs/checkpoints.md describes them.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "ampengine/io/checkpoint_file.h"
#include "ampengine/optim/state_dict.h"
#include "base/require.h"
#include "io/tensor_file.h"

namespace ampengine::io {

inline constexpr std::int64_t kFormatVersion = 2;
inline constexpr const char* kVersionKey = "ampengine_checkpoint";
inline constexpr const char* kTrainableOnlyKey = "trainable_only";
inline constexpr const char* kTrainedPrefix = "trained.";
inline constexpr const char* kModelPrefix = "model.";
inline constexpr const char* kRemainderPrefix = "remainder.";
inline constexpr const char* kOptimizerPrefix = "optimizer.";
inline constexpr const char* kAlsoPrefix = "also.";
inline constexpr const char* kScalerPrefix = "optimizer.grad_scaler.";
inline constexpr const char* kRandomPrefix = "random.";
inline constexpr const char* kExtraPrefix = "extra.";
inline constexpr const char* kExtraTextPrefix = "extra_text.";

/// Whether the file is a checkpoint rather than plain weights. If so, this checks its version and
/// has `reader` verify its checksum.
bool open_checkpoint(Reader& reader);

/// `read_tensors`, where a checkpoint's weight that has a remainder comes joined with it, in fp32.
Tensors read_joined(Reader& reader, bool is_checkpoint,
                    const std::function<bool(const std::string&)>& wanted, const Keep& keep = {});

/// A file's contents. Scalars are stored among the texts, in decimal digits that lose nothing.
struct Contents {
  Tensors tensors;
  Texts texts;

  void add(const std::string& prefix, const StateDict& state);
  /// All that lies under `prefix`, without it.
  [[nodiscard]] StateDict under(const std::string& prefix) const;
  [[nodiscard]] std::int64_t integer(const std::string& name) const;
};

/// The items of a map whose names start with `prefix`, without it.
template <class Map>
Map items_under(const Map& map, const std::string& prefix) {
  Map result;
  for (auto item = map.lower_bound(prefix); item != map.end() && item->first.starts_with(prefix);
       ++item) {
    result.emplace_hint(result.end(), item->first.substr(prefix.size()), item->second);
  }
  return result;
}

}  // namespace ampengine::io
