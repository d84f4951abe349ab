#include "ops/casts.h"

#include <atomic>
#include <map>
#include <tuple>

#include "ops/kernel_op.h"

namespace ampengine::detail {
namespace {

PendingCast fresh_cast(const at::Tensor& plain, c10::ScalarType type) {
  return {.cast = empty_output(plain.sizes(), plain.strides(), type), .source = plain};
}

at::Tensor filled(const PendingCast& pending) {
  if (!pending.source.defined()) return pending.cast;
  const auto& set = cpu_instruction_set();
  over_pieces(pending.source, [&](const Piece& piece) {
    set.cast({piece.of(pending.source), piece.dtype},
             {piece.of(pending.cast), dtype_of(pending.cast)}, piece.size);
  });
  return pending.cast;
}

bool is_cast_of(const at::Tensor& weight, const at::Tensor& cast) {
  const auto& set = cpu_instruction_set();
  std::atomic<bool> same = true;
  over_pieces(weight, [&](const Piece& piece) {
    if (same && !set.is_cast_of(static_cast<const float*>(piece.of(weight)),
                                {piece.of(cast), dtype_of(cast)}, piece.size)) {
      same = false;
    }
  });
  return same;
}

/// A global object's destructor runs after those of the main thread's `thread_local` objects.
thread_local bool casts_destroyed = false;

/// This thread's casts of weights. It keeps none of them alive.
class SharedCasts {
 public:
  SharedCasts() = default;
  SharedCasts(const SharedCasts&) = delete;
  SharedCasts& operator=(const SharedCasts&) = delete;
  ~SharedCasts() { casts_destroyed = true; }

  PendingCast get(const at::Tensor& weight, c10::ScalarType type) {
    const Key key{weight.const_data_ptr(), weight.numel(), type};
    if (const auto found = casts_.find(key); found != casts_.end()) {
      if (auto storage = found->second.lock()) {
        at::Tensor cast = at::empty({0}, type).set_(c10::Storage(std::move(storage)), 0,
                                                    weight.sizes(), weight.strides());
        // Writes through `data()` or a pointer bump no version counter, so compare the values.
        if (is_cast_of(weight, cast)) return {.cast = cast};
      }
    }
    if (casts_.size() >= next_sweep_) {
      std::erase_if(casts_, [](const auto& item) { return item.second.expired(); });
      next_sweep_ = 2 * casts_.size() + kFirstSweep;
    }
    PendingCast fresh = fresh_cast(weight, type);
    casts_.insert_or_assign(key, fresh.cast.storage().getWeakStorageImpl());
    return fresh;
  }

 private:
  using Key = std::tuple<const void*, std::int64_t, c10::ScalarType>;
  static constexpr std::size_t kFirstSweep = 256;

  std::map<Key, c10::weak_intrusive_ptr<c10::StorageImpl>> casts_;
  std::size_t next_sweep_ = kFirstSweep;
};

/// Whether this is an fp32 leaf of the autograd graph or a view of one, such as `weight.t()`.
bool is_fp32_weight(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat &&
         (tensor.is_view() ? tensor._base().is_leaf() : tensor.is_leaf());
}

struct SharedCast {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& weight,
                            c10::ScalarType type) {
    return cast_to_save(weight, type);
  }
  /// Autograd itself casts the gradient to the weight's type.
  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* /*context*/,
                                          const std::vector<at::Tensor>& grads) {
    return grads;
  }
};

}  // namespace

PendingCast plan_cast(const at::Tensor& tensor, c10::ScalarType type) {
  if (tensor.scalar_type() == type) return {.cast = tensor};
  const c10::NoGradGuard no_grad;
  if (!is_plain(tensor) || tensor.numel() == 0) return {.cast = tensor.to(type)};
  if (!is_fp32_weight(tensor)) return fresh_cast(tensor, type);
  thread_local SharedCasts shared;
  return casts_destroyed ? fresh_cast(tensor, type) : shared.get(tensor, type);
}

at::Tensor cast_operand(const at::Tensor& tensor, c10::ScalarType type) {
  if (tensor.scalar_type() == type) return tensor;
  return filled(is_plain(tensor) ? fresh_cast(tensor, type) : plan_cast(tensor, type));
}

at::Tensor cast_to_save(const at::Tensor& tensor, c10::ScalarType type) {
  return filled(plan_cast(tensor, type));
}

at::Tensor shared_cast(const at::Tensor& weight, c10::ScalarType type) {
  return LikeBuiltIn<SharedCast>::apply(weight, type);
}

}  // namespace ampengine::detail
