#include "optim/aten_update.h"

#include <ATen/TensorOperators.h>

#include <cmath>

#include "optim/compact_state.h"
#include "optim/param_state.h"

namespace ampengine::detail {
namespace {

at::Tensor widened(const at::Tensor& tensor) {
  return tensor.to(moment_type(tensor.scalar_type()));
}

/// What a rule's body gets as `at`: `kernels::RuleOnChunk::Elements`, but on whole tensors.
struct AtenElements {
  struct Maths {
    static at::Tensor root(const at::Tensor& x) { return x.sqrt(); }
    static at::Tensor sign(const at::Tensor& x) { return x.where(x.isnan(), x.sign()); }
  };

  [[nodiscard]] at::Tensor grad() const { return factor(widened(param.grad)); }

  [[nodiscard]] at::Tensor weight() const {
    if (param.remainder.defined()) return join_remainder(param.weight, param.remainder);
    at::Tensor w = widened(param.weight);
    if (!param.master.defined()) return w;
    return param.master.where(param.master.to(param.weight.scalar_type()) == param.weight, w);
  }
  void set_weight(const at::Tensor& w) const {
    if (param.average.defined()) param.average.lerp_(w, row.average_share);
    if (param.remainder.defined())
      return split_with_dither(w, dither(), param.weight, param.remainder);
    param.weight.copy_(w);
    if (param.master.defined()) param.master.copy_(w);
  }

  [[nodiscard]] at::Tensor dither() const {
    return dither_like(param.weight, step, param.first_element);
  }

  [[nodiscard]] at::Tensor state(int n) const { return arrays.at(n); }
  void set_state(int n, const at::Tensor& x) const { arrays.at(n).copy_(x); }
  [[nodiscard]] at::Tensor scratch() const { return param.state->scratch.to(arrays[0].dtype()); }
  void set_scratch(const at::Tensor& x) const { param.state->scratch.copy_(x); }
  void add_squares(const at::Tensor& w, const at::Tensor& direction) {
    sums = {.squares = std::pow(norm_of(w, 2), 2),
            .direction_squares = std::pow(norm_of(direction, 2), 2)};
    if (shards == nullptr) return;
    const DeviceValue all(sums);
    shards->all_reduce(all.bytes().view(at::kDouble), ReduceOp::kSum, "step").wait();
    sums = all.read();
  }

  const ParamTensors& param;
  const kernels::ParamRow& row;
  kernels::GradFactor<double> factor;
  std::int64_t step;
  std::array<at::Tensor, kernels::kMaxState> arrays;
  distributed::Group* shards;
  kernels::Sums sums = {};
};

template <class Rule>
void run_passes(AtenElements& at, const kernels::StepDecision& decision) {
  const auto& options = at.param.options->values().as<typename Rule::Options>();
  auto factors = Rule::begin_step(options, at.row, at.step);
  Rule::Passes::for_each([&]<class Pass>() {
    if constexpr (Pass::kOver == kernels::Over::kHost) {
      orthogonalise({&at.param});
    } else if constexpr (Pass::kOver == kernels::Over::kSums) {
      Pass::Owner::use_sums(options, at.sums, factors);
    } else {
      typename Pass::template BodyFor<double>(options, factors, decision)(at);
    }
  });
}

}  // namespace

// Dividing by the largest value first keeps the powers in range, also on devices that lack fp64.
double norm_of(const at::Tensor& tensor, double p) {
  if (tensor.numel() == 0) return 0;
  const bool has_fp64 = tensor.is_cpu() || tensor.is_cuda();
  const at::Tensor sizes =
      tensor.abs().to(has_fp64 ? at::kDouble : moment_type(tensor.scalar_type()));
  const at::Tensor top = sizes.max();
  const auto peak = top.item<double>();
  if (std::isinf(p) || peak == 0 || !std::isfinite(peak)) return peak;
  return peak * std::pow(sizes.div_(top).pow_(p).sum().item<double>(), 1 / p);
}

kernels::Sums scan_with_aten(const ParamTensors& param) {
  return {.squares = std::pow(norm_of(param.grad, 2), 2) * param.norm_share,
          .peak = norm_of(param.grad, HUGE_VAL)};
}

void multiply_with_aten(const ParamTensors& param, double factor) {
  param.grad.copy_(kernels::GradFactor<double>(factor)(widened(param.grad)));
}

void update_with_aten(const ParamTensors& param, const kernels::ParamRow& row,
                      const kernels::StepDecision& decision, distributed::Group* shards) {
  const FusedParamState& state = *param.state;
  AtenElements at{.param = param,
                  .row = row,
                  .factor = kernels::GradFactor<double>(decision.grad_factor),
                  .step = state.step.add_(1).item<std::int64_t>(),
                  .arrays = state.arrays,
                  .shards = shards};
  kernels::Rules::visit(state.rule, [&]<class Rule>() {
    if constexpr (std::is_same_v<Rule, kernels::CompactAdam>) {
      std::tie(at.arrays[0], at.arrays[1]) = state.compact().expanded();
      run_passes<kernels::Adam>(at, decision);
      state.compact().store(at.arrays[0], at.arrays[1], param.options->get("beta2", 0), at.step,
                            param.first_element);
    } else {
      run_passes<Rule>(at, decision);
    }
  });
}

}  // namespace ampengine::detail
