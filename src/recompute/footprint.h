// What a checkpointed function touches besides its arguments and its own results. Its replay must
// read the same parameters, and must not update anything a second time.
#pragma once

#include <ATen/core/Tensor.h>

#include <exception>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "hooks/write_watch.h"

namespace ampengine::detail {

class Footprint {
 public:
  /// For each tensor that an operator of the forward takes.
  void add(const at::Tensor& tensor, bool is_written);
  /// Call after the forward: forgets its temporaries.
  void drop_freed();

  /// Follows one replay. Its end undoes the writes to what the forward has already written.
  class Replay {
   public:
    Replay(const Footprint& forward, const std::vector<at::Tensor>& arguments);
    ~Replay();
    Replay(const Replay&) = delete;
    Replay& operator=(const Replay&) = delete;

    void add(const at::Tensor& tensor, bool is_written) noexcept;
    /// Call once the replay's graph is freed. Throws if it read a parameter that the forward did
    /// not, or one that has been changed since.
    void check() const;

   private:
    struct Undo {
      at::Tensor target;
      at::Tensor earlier;
      VersionWatch version;
    };
    const Footprint& forward_;
    std::unordered_set<const void*> other_storages_;  ///< Those that hold no parameter.
    std::vector<Undo> undos_;
    /// Leaves that the function makes itself are among them, but do not outlive its graph.
    std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> unknown_;
    bool read_changed_ = false;
    std::exception_ptr failure_;
  };

 private:
  // The weak pointers keep the addresses from being used again, but not the values alive.
  struct Leaf {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    VersionWatch version;
  };
  std::unordered_map<const void*, Leaf> leaves_;
  std::unordered_map<const void*, c10::weak_intrusive_ptr<c10::StorageImpl>> written_;
};

}  // namespace ampengine::detail
