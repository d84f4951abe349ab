// Parameter types that take a file, a model, an optimizer or a scheduler in any of its usual forms.
#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

#include <concepts>
#include <cstddef>
#include <filesystem>
#include <iosfwd>
#include <optional>
#include <utility>

#include "ampengine/amp/amp_optimizer.h"
#include "ampengine/detail/module_handle.h"
#include "ampengine/io/damaged_file.h"

namespace ampengine::detail {

// NOLINTBEGIN(google-explicit-constructor,modernize-pass-by-value): these types exist to convert

/// A path or a stream.
template <class Stream>
struct FileRef {
  template <std::convertible_to<std::filesystem::path> Path>
  FileRef(const Path& file) : path(file) {}
  FileRef(Stream& open) : stream(&open) {}
  FileRef(Stream&& open) : stream(&open) {}

  std::filesystem::path path;
  Stream* stream = nullptr;
};
using InputFile = FileRef<std::istream>;
using OutputFile = FileRef<std::ostream>;

/// No optimizer, one of LibTorch's by reference or `shared_ptr`, or one of ampengine's wrappers.
struct AnyOptimizer {
  AnyOptimizer(std::nullptr_t /*none*/ = nullptr) {}
  AnyOptimizer(torch::optim::Optimizer& plain) : inner(&plain) {}
  template <std::derived_from<torch::optim::Optimizer> Derived>
  AnyOptimizer(const std::shared_ptr<Derived>& plain) : inner(&*OptimizerRef(plain)) {}
  AnyOptimizer(const AMPOptimizer& amp) : inner(&amp.inner()), wrapper(&impl_of(amp)) {}

  torch::optim::Optimizer* inner = nullptr;
  AMPOptimizerImpl* wrapper = nullptr;
};

/// A pointer to either of LibTorch's kinds of scheduler, which have no common base.
class AnyScheduler {
 public:
  using Plateau = torch::optim::ReduceLROnPlateauScheduler;

  AnyScheduler(torch::optim::LRScheduler* scheduler = nullptr) : stepped_(scheduler) {}
  template <std::derived_from<Plateau> Derived>
  AnyScheduler(Derived* plateau) : plateau_(plateau) {}

  [[nodiscard]] torch::optim::LRScheduler* stepped() const { return stepped_; }
  [[nodiscard]] Plateau* plateau() const { return plateau_; }
  [[nodiscard]] bool is_set() const { return stepped_ != nullptr || plateau_ != nullptr; }

 private:
  torch::optim::LRScheduler* stepped_ = nullptr;
  Plateau* plateau_ = nullptr;
};

// NOLINTEND(google-explicit-constructor,modernize-pass-by-value)

}  // namespace ampengine::detail
