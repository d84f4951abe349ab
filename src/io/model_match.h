// Pairs a model's tensors with a file's.
#pragma once

#include <torch/nn/module.h>

#include <set>
#include <string>
#include <vector>

#include "ampengine/io/weights.h"
#include "io/tensor_file.h"
#include "optim/state_reader.h"

namespace ampengine::io {

/// A parameter or buffer. A tied one has several names.
struct NamedTensor {
  at::Tensor tensor;
  std::vector<std::string> names;
  bool frozen = false;  ///< A parameter that needs no gradient.
};

std::vector<NamedTensor> tensors_of(const torch::nn::Module& model);
/// The tensors of several models, each with a prefix for its names. They may share tensors.
std::vector<NamedTensor> tensors_of(
    const std::vector<std::pair<std::string, const torch::nn::Module*>>& models);

/// Gives tensors the number of rows that a file has for them, with values yet to be loaded. Unless
/// `keep` is called, its end puts them back as they were.
class Resizing {
 public:
  Resizing(const std::vector<NamedTensor>& targets, const Header& header,
           const std::string& prefix);
  ~Resizing();
  Resizing(const Resizing&) = delete;
  Resizing& operator=(const Resizing&) = delete;

  [[nodiscard]] bool changed(const at::Tensor& tensor) const {
    return before_.contains(tensor.unsafeGetTensorImpl());
  }
  void keep() { before_.clear(); }

 private:
  struct Before {
    at::Tensor tensor, values, grad;
  };
  std::map<const void*, Before> before_;
};

/// The names that keep a file from fitting.
struct Mismatch {
  UnmatchedNames unmatched;
  std::vector<std::string> misshapen;

  /// Empty if there are none.
  [[nodiscard]] std::string describe() const;
  /// Throws for a misshapen tensor and, if `strict`, for any other name.
  void check(bool strict) const;
};

class ModelMatch {
 public:
  /// Looks at the file's tensors whose names start with `prefix`, and adds to `mismatch`.
  ModelMatch(std::vector<NamedTensor> targets, const Header& header, const std::string& prefix,
             Mismatch& mismatch, bool skip_mismatched = false);

  [[nodiscard]] bool wants(const std::string& name) const { return wanted_.contains(name); }
  /// The target's name in the file, if it has just one, which serves no other target.
  [[nodiscard]] std::optional<std::string> only_source_of(const at::Tensor& target) const;

  /// Each target that the file has, and its values. Throws if they cannot be taken.
  [[nodiscard]] std::vector<std::pair<NamedTensor, at::Tensor>> pairs(const Tensors& loaded) const;

 private:
  std::vector<NamedTensor> targets_;
  std::vector<std::vector<std::string>> sources_;  ///< For each target, its names in the file.
  std::multiset<std::string> wanted_;
  std::map<const void*, std::size_t> places_;  ///< Of the targets.
};

/// The result copies the values into the model's own memory, unless they are stubs, and into what
/// optimizers keep of it. The tensors in `with_masters` get a master even if they have none.
[[nodiscard]] detail::Commit prepare_values(
    const std::vector<std::pair<NamedTensor, at::Tensor>>& pairs,
    const std::set<const void*>& with_masters = {});

}  // namespace ampengine::io
