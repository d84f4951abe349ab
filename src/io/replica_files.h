// Checkpoints with several ranks. The ranks that hold the same weights share one file, which only
// the first of them touches.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "distributed/group.h"
#include "io/checkpoint_format.h"
#include "io/parts.h"

namespace ampengine::io {

struct Replicas {
  /// A barrier for all ranks. With `alone`, both groups are this rank by itself.
  Replicas(const std::vector<NamedTensor>& model, bool alone, const char* call);

  /// Throws if ranks with different weights would write one path.
  void require_own_path(const detail::OutputFile& file, const char* call) const;

  distributed::Group* everyone;
  distributed::Group* same_weights;
};

/// Moves what is each rank's own, its random state and open window, out of `contents`.
Contents take_own_part(Contents& contents, const std::vector<OptimizerPart>& optimizers);
/// Adds every rank's part to the first rank's `contents`, under "rank.R.".
void gather_parts(distributed::Group& group, const Contents& own, Contents& contents,
                  const char* call);

inline constexpr const char* kRankPrefix = "rank.";
/// Whether a name in the file is needed by this rank.
bool is_needed_part(const std::string& name, const Texts& texts, const distributed::Group& group);
/// Puts this rank's part back where `take_own_part` found it. On another number of ranks, each gets
/// the mean of the saved windows.
void restore_own_part(Contents& contents, const std::vector<OptimizerPart>& optimizers,
                      const distributed::Group& group);

/// Lets all ranks read what the first one reads.
class SharedFile {
 public:
  SharedFile(distributed::Group& group, const char* call) : group_(&group), call_(call) {}

  /// Calls `use` on every rank. They return together, however much each has read.
  void read(const detail::InputFile& file, const std::function<void(std::unique_ptr<Source>)>& use);

 private:
  std::unique_ptr<Source> open(const detail::InputFile& file);
  class Sending;
  class Receiving;
  std::string exchange(const std::string& message);

  distributed::Group* group_;
  const char* call_;
  bool ended_ = false;
};

}  // namespace ampengine::io
