#include <ampengine/ampengine.h>

#include "cases.h"

namespace bench {
namespace {

using Tensors = std::vector<torch::Tensor>;

constexpr double kLr = 1e-4;
constexpr double kDecay = 0.1;
constexpr double kMaxNorm = 1;

/// With `idle_steps`, the gradients are 0 after the first step, and that many steps come before the
/// timed ones.
Work ours(const std::string& name, const Tensors& parameters, int idle_steps) {
  ampengine::OptimizerConfig config{.weight_decay = kDecay, .use_muon = name == "muon"};
  if (name == "sgd") config = {.momentum = 0.9};  // weight decay would keep its momentum alive
  ampengine::AMPOptimizer optimizer(ampengine::get_optimizer(name, parameters, kLr, config),
                                    torch::kFloat16,
                                    {.max_norm = kMaxNorm, .scaler = {.init_scale = 2}});
  for (int step = 0; step < idle_steps; ++step) {
    optimizer.step();
    for (const torch::Tensor& parameter : parameters) parameter.grad().zero_();
  }
  return [optimizer]() mutable {
    optimizer.step();
    return torch::Tensor();
  };
}

Work ours_with_masters(const Tensors& parameters, const Json& spec) {
  const auto net = std::make_shared<torch::nn::ParameterListImpl>();
  for (const torch::Tensor& parameter : parameters) net->append(parameter);
  auto optimizer = std::get<1>(ampengine::convert_to_naive_amp(
      net,
      ampengine::get_optimizer(
          "adamw", parameters, kLr,
          {.weight_decay = kDecay, .compact_state = spec.value("compact", false)}),
      {.dtype = dtype_of(spec), .clip_grad_norm = kMaxNorm}));
  // As a backward pass leaves them: those of fp16 weights stay in fp32.
  for (const torch::Tensor& parameter : parameters) {
    if (parameter.dtype() == torch::kBFloat16)
      parameter.mutable_grad() = parameter.grad().to(torch::kBFloat16);
  }
  if (spec.contains("average")) optimizer.track_average(spec.at("average"));
  return [optimizer]() mutable {
    optimizer.step();
    return torch::Tensor();
  };
}

Work stock_libtorch(const Tensors& parameters) {
  auto adamw = std::make_shared<torch::optim::AdamW>(
      parameters, torch::optim::AdamWOptions(kLr).weight_decay(kDecay));
  return [=] {
    torch::nn::utils::clip_grad_norm_(parameters, kMaxNorm);
    adamw->step();
    return torch::Tensor();
  };
}

/// Steps made of ATen's fused operators. They write to the gradients, so their loss scale is 1:
/// the same work, without values that shrink into the slow subnormal range as the runs repeat.
class AtenStep {
 public:
  explicit AtenStep(const Tensors& parameters)
      : weights_(parameters), one_(parameters[0].new_ones({})) {
    for (const torch::Tensor& parameter : parameters) {
      grads_.push_back(parameter.grad());
      flat_grads_.push_back(parameter.grad().view(-1));
      exp_avgs_.push_back(torch::zeros_like(parameter));
      exp_avg_sqs_.push_back(torch::zeros_like(parameter));
      steps_.push_back(torch::zeros_like(one_));
    }
  }

  /// What PyTorch's GradScaler, clip_grad_norm_ and fused AdamW call, without Python's overhead.
  void pytorch_sequence() {
    torch::Tensor found_inf = torch::zeros_like(one_);
    at::_amp_foreach_non_finite_check_and_unscale_(grads_, found_inf, one_);
    at::_foreach_mul_(grads_, (kMaxNorm / (foreach_norm() + 1e-6)).clamp_max(1));
    update(std::nullopt, found_inf);
  }

  /// The same on masters, between a cast of the gradients and one of the weights. The fp32
  /// gradients are allocated once.
  void with_masters(torch::Dtype dtype) {
    if (narrow_weights_.empty()) {
      const auto narrow = [&](const torch::Tensor& tensor) { return tensor.to(dtype); };
      narrow_weights_ = c10::fmap(weights_, narrow);
      narrow_grads_ = c10::fmap(grads_, narrow);
    }
    at::_foreach_copy_(grads_, narrow_grads_);
    pytorch_sequence();
    at::_foreach_copy_(narrow_weights_, weights_);
  }

  /// One pass for the norm, which also finds overflows, and the rest inside the update.
  void folded(bool by_dot_products) {
    const torch::Tensor norm = by_dot_products ? dot_norm() : foreach_norm();
    update(((norm + 1e-6) / kMaxNorm).clamp_min(1),
           norm.isfinite().logical_not().to(torch::kFloat32));
  }

 private:
  torch::Tensor foreach_norm() { return torch::stack(at::_foreach_norm(grads_, 2)).norm(); }
  torch::Tensor dot_norm() {
    return torch::stack(c10::fmap(flat_grads_, [](const auto& g) { return g.dot(g); }))
        .sum()
        .sqrt();
  }
  void update(const std::optional<torch::Tensor>& divisor, const torch::Tensor& found_inf) {
    at::_foreach_add_(steps_, 1);
    at::_fused_adamw_(weights_, grads_, exp_avgs_, exp_avg_sqs_, {}, steps_, kLr, 0.9, 0.999,
                      kDecay, 1e-8, /*amsgrad=*/false, /*maximize=*/false, divisor, found_inf);
  }

  Tensors weights_;
  Tensors grads_;
  Tensors flat_grads_;
  Tensors exp_avgs_;
  Tensors exp_avg_sqs_;
  Tensors steps_;
  Tensors narrow_weights_;
  Tensors narrow_grads_;
  torch::Tensor one_;
};

}  // namespace

Tensors make_parameters(const Json& shapes, torch::Device device) {
  Tensors parameters;
  for (const Json& shape : shapes) {
    const auto sizes = shape.get<std::vector<std::int64_t>>();
    const auto draw = [&] { return torch::empty(sizes, device).uniform_(-0.05, 0.05); };
    parameters.push_back(draw().requires_grad_());
    parameters.back().mutable_grad() = draw();
  }
  return parameters;
}

Work optimizer_step(const Json& spec, torch::Device device) {
  const std::string method = spec.at("method");
  const Tensors parameters = make_parameters(spec.at("shapes"), device);
  if (spec.contains("dtype")) {
    if (method == "adamw") return ours_with_masters(parameters, spec);
    return [dtype = dtype_of(spec), step = AtenStep(parameters)]() mutable {
      const torch::NoGradGuard no_grad;
      step.with_masters(dtype);
      return torch::Tensor();
    };
  }
  if (method == "adamw" || method == "lamb" || method == "muon" || method == "sgd")
    return ours(method, parameters, spec.value("idle_steps", 0));
  if (method == "libtorch") return stock_libtorch(parameters);
  TORCH_CHECK(method == "pytorch" || method == "folded_norm" || method == "folded_dot",
              "unknown method ", method);
  return [method, step = AtenStep(parameters)]() mutable {
    const torch::NoGradGuard no_grad;
    method == "pytorch" ? step.pytorch_sequence() : step.folded(method == "folded_dot");
    return torch::Tensor();
  };
}

Work memory_pass(const Json& spec, torch::Device device) {
  const std::int64_t size = spec.at("elements");
  const torch::Tensor a = torch::ones(size, device);
  const torch::Tensor b = torch::ones(size, device);
  const std::string method = spec.at("method");
  return [=] {
    if (method == "scale") {
      a.mul_(-1);
    } else if (method == "add") {
      a.add_(b);
    } else {
      a.copy_(b);
    }
    return torch::Tensor();
  };
}

}  // namespace bench
