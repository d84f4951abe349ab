#include "ampengine/amp/naive_amp.h"

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/instancenorm.h>
#include <torch/nn/modules/normalization.h>
#include <torch/nn/modules/rnn.h>

#include <algorithm>
#include <unordered_set>

#include "amp/wrappers.h"
#include "hooks/thread_modes.h"
#include "runtime/layout.h"

namespace ampengine {
namespace detail {
namespace {

namespace nn = torch::nn;

constexpr const char* kCall = "convert_to_naive_amp";

void check_dtype(const NaiveAMPOptions& options) {
  require(options.dtype == at::kHalf || options.dtype == at::kBFloat16, kCall, ": dtype is ",
          options.dtype, "; choose torch::kFloat16 or torch::kBFloat16");
}

AMPOptions amp_options(const NaiveAMPOptions& naive) {
  check_dtype(naive);
  require(naive.clip_grad_norm >= 0, kCall, ": clip_grad_norm is ", naive.clip_grad_norm,
          "; it must be above 0, or 0 for no clipping");
  AMPOptions options{.accumulation_steps = naive.accumulation_steps,
                     .scaler = naive.scaler,
                     .data_parallel = naive.data_parallel};
  if (naive.clip_grad_norm > 0) options.max_norm = naive.clip_grad_norm;
  options.scaler.growth_interval = naive.scaler.growth_interval.value_or(1000);
  options.scaler.hysteresis = naive.scaler.hysteresis.value_or(2);
  options.scaler.dynamic = naive.scaler.dynamic && naive.dynamic_grad_scale;
  return options;
}

template <class... Types>
bool is_one_of(const nn::Module& module) {
  return ((dynamic_cast<const Types*>(&module) != nullptr) || ...);
}

/// LibTorch's layers, and users' own classes with a name such as RMSNorm or RMSNormImpl.
bool is_normalisation(const nn::Module& module) {
  std::string_view name = module.name();
  // A script has Python's names, such as BatchNorm2d.
  if (is_one_of<ScriptedModule>(module)) return name.find("Norm") != std::string_view::npos;
  if (name.ends_with('>')) name = name.substr(0, name.find('<'));
  return name.ends_with("Norm") || name.ends_with("NormImpl") ||
         is_one_of<nn::LayerNormImpl, nn::GroupNormImpl, nn::BatchNorm1dImpl, nn::BatchNorm2dImpl,
                   nn::BatchNorm3dImpl, nn::InstanceNorm1dImpl, nn::InstanceNorm2dImpl,
                   nn::InstanceNorm3dImpl>(module);
}

std::unordered_set<const void*> kept_parameters(const nn::Module& model,
                                                const NaiveAMPOptions& options) {
  std::unordered_set<const void*> kept;
  const auto keep = [&](const std::vector<at::Tensor>& parameters) {
    for (const at::Tensor& parameter : parameters) kept.insert(parameter.unsafeGetTensorImpl());
  };
  model.apply([&](const nn::Module& module) {
    if (is_normalisation(module)) keep(module.parameters(/*recurse=*/false));
  });
  const auto modules = model.named_modules("", /*include_self=*/false);
  const auto parameters = model.named_parameters();
  for (const std::string& name : options.keep_fp32) {
    require(modules.contains(name) || parameters.contains(name), kCall, ": keep_fp32 names \"",
            name,
            "\", which the model lacks; use a name from named_modules() or named_parameters(), "
            "such as \"",
            parameters.is_empty() ? "" : parameters.back().key(), "\"");
    if (modules.contains(name)) keep(modules[name]->parameters());
    if (parameters.contains(name)) kept.insert(parameters[name].unsafeGetTensorImpl());
  }
  return kept;
}

/// Each parameter to convert, once.
std::vector<at::Tensor> parameters_to_narrow(const nn::Module& model,
                                             const NaiveAMPOptions& options) {
  check_dtype(options);
  check_mode({.dtype = options.dtype, .matmul_dtype = options.matmul_dtype}, model, kCall);
  std::unordered_set<const void*> done = kept_parameters(model, options);
  std::unordered_set<const void*> addresses;
  std::vector<at::Tensor> chosen;
  for (const auto& item : model.named_parameters()) {
    const at::Tensor& parameter = item.value();
    const c10::ScalarType type = parameter.scalar_type();
    if (!done.insert(parameter.unsafeGetTensorImpl()).second || type == options.dtype ||
        c10::isIntegralType(type, /*includeBool=*/true)) {
      continue;
    }
    require((type == at::kFloat || is_narrow(parameter)) && parameter.layout() == at::kStrided,
            kCall, ": \"", item.key(), "\" is a ", parameter.layout(), " tensor of type ", type,
            "; make it a dense fp32 tensor first, or name it in keep_fp32");
    if (parameter.numel() > 0 && !parameter.is_meta()) {
      require(addresses.insert(parameter.const_data_ptr()).second, kCall, ": \"", item.key(),
              "\" shares memory with another parameter, and would be parted from it; tie weights "
              "by using one tensor in both places");
      require(stays_finite(parameter.detach(), options.dtype), kCall, ": \"", item.key(),
              "\" has a value too large for ", options.dtype,
              "; use torch::kBFloat16, or name it in keep_fp32");
    }
    chosen.push_back(parameter);
  }
  return chosen;
}

/// cuDNN wants a recurrent layer's weights in one block of memory.
template <class... Recurrent>
void flatten_recurrent(nn::Module& module) {
  const auto flatten = [](auto* layer) {
    if (layer != nullptr) layer->flatten_parameters();
  };
  (flatten(dynamic_cast<Recurrent*>(&module)), ...);
}

}  // namespace

void check_narrowing(const nn::Module& model, const NaiveAMPOptions& options) {
  const OrdinaryThread ordinary;
  parameters_to_narrow(model, options);
}

// Not Module::to, which would also round the buffers, integer ones included.
void narrow_weights(nn::Module& model, const NaiveAMPOptions& options) {
  const OrdinaryThread ordinary;
  const std::vector<at::Tensor> parameters = parameters_to_narrow(model, options);
  const std::vector<Commit> commits = c10::fmap(parameters, [&](const at::Tensor& parameter) {
    return prepare_narrowing(parameter, options.dtype);
  });
  for (const Commit& commit : commits) commit();
  model.apply(flatten_recurrent<nn::LSTMImpl, nn::GRUImpl, nn::RNNImpl>);
}

void settle_masters(const NaiveAMPOptimizer& optimizer) {
  const OrdinaryThread ordinary(optimizer.inner());
  impl_of(optimizer).step().params().settle(kCall);
}

void TensorCaster::cast(at::Tensor& tensor) {
  if (!tensor.defined() || tensor.scalar_type() != from_ || from_ == to_) return;
  const auto same = [&](const auto& pair) { return pair.first.is_same(tensor); };
  auto found = std::ranges::find_if(done_, same);
  if (found == done_.end()) found = done_.emplace(found, tensor, tensor.to(to_));
  tensor = found->second;
}

}  // namespace detail

NaiveAMPOptimizer::NaiveAMPOptimizer(detail::OptimizerRef optimizer, const NaiveAMPOptions& options,
                                     std::shared_ptr<torch::nn::Module> model)
    : AMPOptimizer(std::make_shared<detail::AMPOptimizerImpl>(
          std::move(optimizer), options.dtype, detail::amp_options(options),
          options.update_in_backward, std::move(model), detail::kCall)) {
  if (options.verbose) detail::impl_of(scaler()).scale->log_changes();
}

}  // namespace ampengine
