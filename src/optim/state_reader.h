#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <set>
#include <string>

#include "ampengine/optim/state_dict.h"
#include "base/require.h"
#include "distributed/sharding.h"

namespace ampengine::detail {

enum class Copy : std::uint8_t { kNo, kYes };

inline at::Tensor saved_form(const at::Tensor& tensor, Copy copy) {
  return copy == Copy::kYes ? tensor.detach().clone() : tensor.detach();
}

/// The second half of a load, which makes the changes that the first half has checked.
using Commit = std::function<void()>;

/// Reads a `StateDict` with checks, and remembers which names were never asked for.
class StateReader {
 public:
  /// With `Copy::kNo` the tensors are no one else's, and may be taken as they are.
  StateReader(const StateDict& state, const char* call, Copy copy = Copy::kYes)
      : state_(&state), call_(call), copy_(copy) {}

  [[nodiscard]] const char* call() const { return call_; }

  [[nodiscard]] bool has_prefix(const std::string& prefix) const {
    const auto in = [&](const auto& map) {
      const auto found = map.lower_bound(prefix);
      return found != map.end() && found->first.starts_with(prefix);
    };
    return in(state_->tensors) || in(state_->scalars);
  }
  [[nodiscard]] bool has_tensor(const std::string& name) const {
    return state_->tensors.contains(name);
  }

  [[nodiscard]] bool has_scalar(const std::string& name) const {
    return state_->scalars.contains(name);
  }

  const at::Tensor& tensor(const std::string& name) {
    const at::Tensor& value = find(state_->tensors, name);
    require(value.defined(), call_, ": \"", name, "\" is an undefined tensor");
    return value;
  }

  /// A saved tensor that must have exactly this type and shape.
  const at::Tensor& exactly(const std::string& name, c10::ScalarType type, at::IntArrayRef shape) {
    const at::Tensor& saved = tensor(name);
    require(saved.scalar_type() == type && saved.sizes() == shape, call_, ": \"", name, "\" is ",
            saved.scalar_type(), " of shape ", saved.sizes(), "; it must be ", type, " of shape ",
            shape);
    return saved;
  }

  /// A saved tensor that must have the shape of `parameter`.
  const at::Tensor& tensor_for(const std::string& name, const at::Tensor& parameter) {
    const at::Tensor& saved = tensor(name);
    require(saved.sizes() == parameter.sizes(), call_, ": \"", name, "\" has shape ", saved.sizes(),
            ", but its parameter has ", parameter.sizes());
    require(saved.is_complex() == parameter.is_complex(), call_, ": \"", name, "\" has type ",
            saved.scalar_type(), ", but its parameter has ", parameter.scalar_type());
    return saved;
  }
  /// A copy of `tensor_for`'s result on the device of `parameter`. A stub gives its
  /// shard.
  at::Tensor copy_for(const std::string& name, const at::Tensor& parameter, c10::ScalarType type) {
    return distributed::held_values(tensor_for(name, parameter))
        .detach()
        .to(parameter.device(), type, /*non_blocking=*/false, copy_ == Copy::kYes);
  }
  /// Set if the tensor is a stub.
  std::optional<distributed::Sharding> sharding(const std::string& name) {
    if (!distributed::is_stub(tensor(name))) return std::nullopt;
    return distributed::shard_of(tensor(name))->sharding;
  }

  double scalar(const std::string& name) { return find(state_->scalars, name); }
  /// These are for values that are at least 0.
  void read(const std::string& name, double& to) {
    to = scalar(name);
    require(to >= 0, call_, ": \"", name, "\" is ", to, "; it must be at least 0");
  }
  void read(const std::string& name, std::int64_t& to) {
    double value = 0;
    read(name, value);
    require(value == std::floor(value) && value <= 0x1p63, call_, ": \"", name, "\" is ", value,
            "; it must be a whole number");
    // The largest int64, which an option may hold for "never", is rounded up when it is saved.
    to = value == 0x1p63 ? INT64_MAX : static_cast<std::int64_t>(value);
  }
  void read(const std::string& name, bool& to) {
    std::int64_t value = 0;
    read(name, value);
    require(value <= 1, call_, ": \"", name, "\" is ", value, "; it must be 0 or 1");
    to = value == 1;
  }

  void require_all_read() const {
    const auto check = [&](const auto& map) {
      for (const auto& item : map) {
        require(read_.contains(&item), call_, ": unexpected \"", item.first,
                "\"; the state must come from the same kind of optimizer, with the same groups");
      }
    };
    check(state_->tensors);
    check(state_->scalars);
  }

 private:
  template <class Map>
  const typename Map::mapped_type& find(const Map& map, const std::string& name) {
    const auto found = map.find(name);
    require(found != map.end(), call_, ": \"", name,
            "\" is missing; the state must come from state_dict() of the same kind of object");
    read_.insert(&*found);
    return found->second;
  }

  const StateDict* state_;
  const char* call_;
  Copy copy_;
  std::set<const void*> read_;
};

}  // namespace ampengine::detail
