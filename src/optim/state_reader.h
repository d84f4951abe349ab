#pragma once

#include <cmath>
#include <cstdint>
#include <set>
#include <string>

#include "ampengine/optim/state_dict.h"
#include "diagnostics/require.h"

namespace ampengine::detail {

/// Reads a `StateDict` with checks, and remembers which names were never asked for.
class StateReader {
 public:
  StateReader(const StateDict& state, const char* call) : state_(&state), call_(call) {}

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

  const at::Tensor& tensor(const std::string& name) {
    const at::Tensor& value = find(state_->tensors, name);
    require(value.defined(), call_, ": \"", name, "\" is an undefined tensor");
    return value;
  }

  /// Every saved scalar is at least 0.
  void read(const std::string& name, double& to) {
    to = find(state_->scalars, name);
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
  std::set<const void*> read_;
};

}  // namespace ampengine::detail
