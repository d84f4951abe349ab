#pragma once

#include <torch/optim/optimizer.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "ampengine/detail/cxx20.h"
#include "ampengine/optim/config.h"

namespace ampengine {
namespace detail {

/// What the fused optimizers share.
class FusedOptimizer : public torch::optim::Optimizer {
 public:
  FusedOptimizer(FusedOptimizer&& other) noexcept;
  FusedOptimizer& operator=(FusedOptimizer&& other) noexcept;
  ~FusedOptimizer() override;

  /// Updates every parameter that has a gradient, and leaves the gradients as they are. Like
  /// LibTorch's optimizers it does not look for NaN; `GradScaler` and `AMPOptimizer` do.
  at::Tensor step(LossClosure closure = nullptr) final;

  /// Refuses options, which LibTorch's method may drop; `ampengine::add_param_group` keeps them.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): LibTorch's is not virtual
  void add_param_group(const torch::optim::OptimizerParamGroup& group);

  /// A group's present options.
  [[nodiscard]] OptimizerConfig config(std::size_t group = 0) const;
  /// Changes those of a group's options that are set in `config`.
  void configure(std::size_t group, const OptimizerConfig& config);

  void save(torch::serialize::OutputArchive& archive) const final;
  void load(torch::serialize::InputArchive& archive) final;

 protected:
  FusedOptimizer(const char* name, const std::vector<ParamGroup>& groups,
                 const OptimizerConfig& config);

 private:
  struct Buffers;
  std::unique_ptr<Buffers> buffers_;
};

/// A string as a template argument.
template <std::size_t Size>
struct ClassName {
  constexpr ClassName(const char (&name)[Size]) {  // NOLINT(google-explicit-constructor)
    for (std::size_t i = 0; i < Size; ++i) text[i] = name[i];
  }
  char text[Size] = {};
};

/// `Name` is "Fused" and the `kName` of a rule in src/kernels/rules.
template <ClassName Name>
class FusedOptimizerFor : public FusedOptimizer {
 public:
  explicit FusedOptimizerFor(const std::vector<ParamGroup>& groups,
                             const OptimizerConfig& config = {})
      : FusedOptimizer(Name.text, groups, config) {}
  explicit FusedOptimizerFor(const std::vector<at::Tensor>& parameters,
                             const OptimizerConfig& config = {})
      : FusedOptimizer(Name.text, {ParamGroup{.params = parameters}}, config) {}
};

}  // namespace detail

/// Adam or AdamW in one pass over all parameters, with fp32 arithmetic and moments (fp64 for fp64
/// weights). Construct it from parameters or `ParamGroup`s, and an `OptimizerConfig`.
class FusedAdam : public detail::FusedOptimizerFor<"FusedAdam"> {
 public:
  using FusedOptimizerFor::FusedOptimizerFor;
};

/// LAMB: Adam's direction, with each tensor's step sized by |weight| / |direction|. It is
/// constructed as `FusedAdam` is.
class FusedLAMB : public detail::FusedOptimizerFor<"FusedLAMB"> {
 public:
  using FusedOptimizerFor::FusedOptimizerFor;
};

/// `torch.optim.Muon` for the groups that set `use_muon`, of which there must be one, and AdamW for
/// the rest. It is constructed as `FusedAdam` is.
class FusedMuon : public detail::FusedOptimizerFor<"FusedMuon"> {
 public:
  using FusedOptimizerFor::FusedOptimizerFor;
};

/// `torch::optim::SGD` without dampening. It is constructed as `FusedAdam` is.
class FusedSGD : public detail::FusedOptimizerFor<"FusedSGD"> {
 public:
  using FusedOptimizerFor::FusedOptimizerFor;
};

/// Lion: every weight moves by the same distance. It is constructed as `FusedAdam` is.
class FusedLion : public detail::FusedOptimizerFor<"FusedLion"> {
 public:
  using FusedOptimizerFor::FusedOptimizerFor;
};

/// `torch.optim.SparseAdam` for sparse gradients, and `FusedAdam` for dense ones. It is constructed
/// as `FusedAdam` is.
class FusedSparseAdam : public detail::FusedOptimizerFor<"FusedSparseAdam"> {
 public:
  using FusedOptimizerFor::FusedOptimizerFor;
};

/// `torch.optim.Adagrad`. It is constructed as `FusedAdam` is.
class FusedAdagrad : public detail::FusedOptimizerFor<"FusedAdagrad"> {
 public:
  using FusedOptimizerFor::FusedOptimizerFor;
};

/// `torch.optim.RMSprop`. It is constructed as `FusedAdam` is.
class FusedRMSprop : public detail::FusedOptimizerFor<"FusedRMSprop"> {
 public:
  using FusedOptimizerFor::FusedOptimizerFor;
};

}  // namespace ampengine
