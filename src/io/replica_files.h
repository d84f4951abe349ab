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
  /// Whether `same_weights` are all the ranks over which state is sharded.
  [[nodiscard]] bool have_all_shards() const {
    return same_weights->size() == get_world_size(ParallelMode::DATA);
  }

  distributed::Group* everyone;
  distributed::Group* same_weights;
};

/// Moves what is each rank's own, its random state and open window, out of `contents`.
Contents take_own_part(Contents& contents, const std::vector<OptimizerPart>& optimizers);
/// Adds every rank's part to the first rank's `contents`, under "rank.R.". Other ranks' windows are
/// stubs there, and in their own `contents`.
void gather_parts(distributed::Group& group, const Contents& own, Contents& contents,
                  const char* call);
/// The first rank writes its `contents`, and the others send it their shards, one tensor at a time.
void write_together(distributed::Group& group, const detail::OutputFile& file,
                    const Contents& contents, const char* call);

/// Finds this rank's part in a file. On another number of ranks, each gets the mean of the windows.
class OwnPart {
 public:
  OwnPart(const Texts& texts, const std::vector<OptimizerPart>& optimizers,
          const distributed::Group& group);

  [[nodiscard]] bool wants(const std::string& name) const;
  /// Adds a window's gradient to the mean, if that is needed, and says whether it has.
  bool add_to_mean(const std::string& name, const at::Tensor& gradient);
  /// Puts the part back where `take_own_part` found it.
  void restore(Contents& contents);

 private:
  [[nodiscard]] StateDict mean_window(const std::string& prefix, std::int64_t ranks) const;

  Contents saved_;  ///< The file's texts, and the sums of its windows' gradients.
  std::vector<std::string> windows_;
  std::string own_;
  bool same_ranks_;
  std::string misshapen_;
};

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
