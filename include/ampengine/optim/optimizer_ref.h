#pragma once

#include <torch/optim/optimizer.h>

#include <concepts>
#include <memory>
#include <stdexcept>
#include <utility>

#include "ampengine/detail/cxx20.h"

namespace ampengine::detail {

/// An argument that takes any LibTorch optimizer, by reference or by `shared_ptr`.
class OptimizerRef {
 public:
  // NOLINTBEGIN(google-explicit-constructor): converting is this type's purpose
  OptimizerRef(torch::optim::Optimizer& optimizer)
      : optimizer_(std::shared_ptr<void>(), &optimizer) {}

  template <std::derived_from<torch::optim::Optimizer> Derived>
  OptimizerRef(std::shared_ptr<Derived> optimizer) : optimizer_(std::move(optimizer)) {
    if (!optimizer_) {
      throw std::invalid_argument("ampengine: the optimizer is a null pointer; pass an optimizer");
    }
  }
  // NOLINTEND(google-explicit-constructor)

  torch::optim::Optimizer& operator*() const { return *optimizer_; }
  torch::optim::Optimizer* operator->() const { return optimizer_.get(); }

 private:
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
};

}  // namespace ampengine::detail
