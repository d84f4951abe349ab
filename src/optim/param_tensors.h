// Turns parameters of any layout into the dense, matching arrays that kernels need.
#pragma once

#include <torch/optim/optimizer.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "kernels/tables.h"
#include "runtime/layout.h"

namespace ampengine::detail {

class FusedOptions;
class SparseRows;
struct CachedRow;
struct FusedParamState;

/// One parameter's tensors: dense, with their elements in the same order. Only `grad` is defined
/// unless they are for a fused update.
struct ParamTensors {
  std::size_t parameter = 0;  ///< Its index in the list of parameters that was gathered.
  std::int32_t group = 0;
  double norm_share = 1;           ///< See `kernels::ParamRow`.
  std::int64_t first_element = 0;  ///< See `kernels::ParamRow`.
  bool is_sparse = false;          ///< The tensors are those of a `SparseRows`.
  at::Tensor grad = {};
  at::Tensor weight = {};
  at::Tensor master = {};     ///< An fp32 copy of a 16-bit `weight`, whose `grad` may be fp32.
  at::Tensor remainder = {};  ///< 8 more mantissa bits of a bf16 weight, in a master's place.
  at::Tensor average = {};    ///< If one is kept; see `kernels::ParamRow`.
  kernels::OverflowCount* overflows = nullptr;
  const FusedParamState* state = nullptr;
  const FusedOptions* options = nullptr;  ///< Its group's.
  /// If set, it stands for all the tensors above, and the weight is the only user of its storage.
  const CachedRow* ready = nullptr;

  /// What the kernels need to know of all this.
  [[nodiscard]] kernels::ParamRow row() const;
  [[nodiscard]] c10::Device device() const;
};

struct StepTensors {
  std::vector<ParamTensors> params = {};
  std::vector<kernels::GroupOptions> groups = {};
  double max_grad_norm = HUGE_VAL;  ///< The optimizer's own option, if it has one.
  double average_share = 0;         ///< See `kernels::ParamRow`.
  /// Tensors that kernels cannot address, each with the dense copy that they get instead.
  std::vector<std::pair<at::Tensor, at::Tensor>> dense_copies = {};
  std::vector<std::shared_ptr<SparseRows>> sparse_rows = {};

  /// Sets each `norm_share` for a norm over all ranks, of which `shards` hold one copy together.
  void share_among_ranks(const std::vector<at::Tensor>& parameters, int shards = 1);
  /// Call before the kernels write to the gradients, in case one is a lazy clone.
  void own_gradients() const;
  /// Call after the kernels wrote: writes all copies back, and tells autograd of the writes.
  void finish_writing() const;
};

/// The indices of parameters whose `member` overlaps an earlier one's in memory.
std::vector<std::size_t> overlapping(const std::vector<ParamTensors>& params,
                                     at::Tensor ParamTensors::* member);

enum class Access : std::uint8_t { kRead, kWrite };

/// The gradients that exist. For writing, a sparse gradient is replaced by its coalesced form, and
/// one that shares memory with another by a copy, so that each value is multiplied once.
StepTensors gather_gradients(const std::vector<at::Tensor>& parameters, Access access,
                             const char* call);

/// Makes a 16-bit gradient fp32. Autograd then adds later gradients to it in fp32.
void widen_gradient(const at::Tensor& parameter);

/// In place. `factor` is one number, on any device.
void multiply_gradients(const std::vector<at::Tensor>& parameters, const at::Tensor& factor);

/// Throws for a type that the kernels lack.
void require_supported(const at::Tensor& tensor, std::size_t parameter, const char* call);

}  // namespace ampengine::detail
