#include "ops/channel_norm.h"

#include <ATen/ops/batch_norm.h>
#include <ATen/ops/group_norm.h>

#include <cmath>

#include "hooks/dispatch.h"
#include "ops/channel_passes.h"
#include "ops/kernel_op.h"

namespace ampengine::detail {
namespace {

at::Tensor as_fp32_tensor(const std::vector<double>& values) {
  at::Tensor tensor = empty_output({std::ssize(values)}, at::kFloat);
  std::ranges::transform(values, tensor.mutable_data_ptr<float>(),
                         [](double value) { return static_cast<float>(value); });
  return tensor;
}

/// A weight or a bias, by the number of a slot.
class PerChannel {
 public:
  PerChannel(const at::Tensor& tensor, float otherwise)
      : values_(dense(tensor)),
        data_(address_of<float>(values_)),
        size_(tensor.defined() ? static_cast<std::size_t>(tensor.numel()) : 0),
        otherwise_(otherwise) {}
  float operator[](std::size_t slot) const {
    return data_ == nullptr ? otherwise_ : data_[slot < size_ ? slot : slot % size_];
  }

 private:
  at::Tensor values_;
  const float* data_;
  std::size_t size_;
  float otherwise_;
};

/// Both norms: runs of slots share a mean and a variance. In a batch norm a run is one slot.
struct ChannelNorm {
  std::int64_t groups = 0;  ///< Of a group norm; 0 for a batch norm.
  bool measures = true;     ///< False if the running statistics normalise.
  double eps = 0;

  [[nodiscard]] std::size_t run(const ChannelPasses& passes) const {
    return groups > 0 ? static_cast<std::size_t>(passes.channels() / groups) : 1;
  }

  /// Sets each slot's mean and variance.
  void measure(const ChannelPasses& passes, std::span<float> means,
               std::span<float> variances) const {
    const std::size_t length = run(passes);
    const double count = static_cast<double>(length) * static_cast<double>(passes.values_in_slot());
    for (std::size_t first = 0; first < means.size(); first += length)
      std::ranges::fill(means.subspan(first, length), passes.first_value(first));
    // One pass sums the distances from any of the values, and their squares. If that value was far
    // from the mean, the variance has lost digits, and a second pass starts from the mean.
    for (int pass = 0, is_exact = 0; pass < 2 && is_exact == 0; ++pass) {
      const ChannelPasses::Sums sums = passes.sums(means);
      is_exact = 1;
      for (std::size_t first = 0; first < means.size(); first += length) {
        double shift = 0;
        double square = 0;
        for (std::size_t slot = first; slot < first + length; ++slot) {
          shift += sums.of_g[slot] / count;
          square += sums.of_gd[slot] / count;
        }
        const double variance = std::max(square - shift * shift, 0.0);  // it keeps a NaN
        constexpr double kMostLoss = 256;
        if (square > kMostLoss * variance) is_exact = 0;
        std::ranges::fill(means.subspan(first, length), static_cast<float>(means[first] + shift));
        std::ranges::fill(variances.subspan(first, length), static_cast<float>(variance));
      }
    }
  }

  /// `statistics` becomes (2, slots): the means, and the inverses of the standard deviations.
  at::Tensor forward(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                     const RunningStatistics& running, at::Tensor& statistics) const {
    const ChannelPasses passes(input, /*per_sample=*/groups > 0);
    const std::size_t slots = passes.slots();
    statistics = empty_output({2, static_cast<std::int64_t>(slots)}, at::kFloat);
    const std::span means(statistics.mutable_data_ptr<float>(), slots);
    const std::span spreads(means.data() + slots, slots);
    auto* const running_mean = address_of<float>(running.mean);
    auto* const running_variance = address_of<float>(running.variance);
    if (measures) {
      measure(passes, means, spreads);
      const auto count = static_cast<double>(passes.values_in_slot());
      const auto blend = [&](float& old, double now) {
        old = static_cast<float>(running.momentum * now + (1 - running.momentum) * old);
      };
      for (std::size_t slot = 0; running_mean != nullptr && slot < slots; ++slot) {
        blend(running_mean[slot], means[slot]);
        blend(running_variance[slot], spreads[slot] * count / (count - 1));
      }
    } else {
      std::copy_n(running_mean, slots, means.begin());
      std::copy_n(running_variance, slots, spreads.begin());
    }
    const PerChannel gain(weight, 1);
    const PerChannel shift(bias, 0);
    std::vector<float> factors(2 * slots);
    for (std::size_t slot = 0; slot < slots; ++slot) {
      // LibTorch's rule for a batch's constant channel without an eps.
      const float variance = spreads[slot] + static_cast<float>(eps);
      spreads[slot] = variance == 0 && measures && groups == 0 ? 0 : 1 / std::sqrt(variance);
      factors[slot] = gain[slot] * spreads[slot];
      factors[slots + slot] = shift[slot];
    }
    return passes.apply(means, {factors.data(), nullptr, factors.data() + slots});
  }

  /// The gradients of the input, if it is wanted, of the weight and of the bias.
  [[nodiscard]] std::vector<at::Tensor> backward(const at::Tensor& given, const at::Tensor& input,
                                                 const at::Tensor& weight,
                                                 const at::Tensor& statistics,
                                                 bool wants_input) const {
    const ChannelPasses passes(input, /*per_sample=*/groups > 0);
    const std::size_t slots = passes.slots();
    const std::size_t length = run(passes);
    const auto channels = static_cast<std::size_t>(passes.channels());
    const at::Tensor grad = passes.laid_out(given);
    const std::span means(statistics.const_data_ptr<float>(), slots);
    const float* const inverses = means.data() + slots;
    const ChannelPasses::Sums sums = passes.sums(means, grad);

    const PerChannel gain(weight, 1);
    const double count = static_cast<double>(length) * static_cast<double>(passes.values_in_slot());
    std::vector<double> grad_weight(channels);
    std::vector<double> grad_bias(channels);
    std::vector<float> factors(3 * slots);
    for (std::size_t first = 0; first < slots; first += length) {
      const double inverse = inverses[first];
      double through_mean = 0;
      double through_variance = 0;
      for (std::size_t slot = first; slot < first + length; ++slot) {
        grad_weight[slot % channels] += sums.of_gd[slot] * inverse;
        grad_bias[slot % channels] += sums.of_g[slot];
        if (!measures) continue;
        through_mean -= gain[slot] * sums.of_g[slot] * inverse / count;
        through_variance -= gain[slot] * sums.of_gd[slot] * inverse * inverse * inverse / count;
      }
      for (std::size_t slot = first; slot < first + length; ++slot) {
        factors[slot] = static_cast<float>(through_variance);
        factors[slots + slot] = static_cast<float>(gain[slot] * inverse);
        factors[2 * slots + slot] = static_cast<float>(through_mean);
      }
    }
    at::Tensor grad_input;
    if (wants_input && measures) {
      grad_input =
          passes.apply(means, {factors.data(), &factors[slots], &factors[2 * slots]}, grad);
    } else if (wants_input) {  // the input takes no part, so an inf in it must not become a NaN
      const std::vector<float> zeros(slots);
      grad_input = ChannelPasses(grad, /*per_sample=*/false)
                       .apply(zeros, {&factors[slots], nullptr, zeros.data()});
    }
    return {grad_input, as_fp32_tensor(grad_weight), as_fp32_tensor(grad_bias)};
  }

  /// The same through LibTorch's operators, for `create_graph`.
  [[nodiscard]] std::vector<at::Tensor> by_operators(const at::Tensor& grad,
                                                     const at::Tensor& input,
                                                     const at::Tensor& weight,
                                                     const at::Tensor& statistics) const {
    std::vector<at::Tensor> result = differentiate({input, weight}, grad, [&](const auto& in) {
      if (groups > 0) return at::group_norm(in[0], groups, in[1], {}, eps);
      if (measures) return at::batch_norm(in[0], in[1], {}, {}, {}, true, 0, eps, false);
      const at::Tensor scale = in[1].defined() ? in[1] * statistics[1] : statistics[1];
      return ((in[0].movedim(1, -1) - statistics[0]) * scale).movedim(-1, 1);
    });
    result.push_back(grad.transpose(0, 1).flatten(1).sum(1, false, at::kFloat));
    return result;
  }
};

struct ChannelNormFunction {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const std::optional<at::Tensor>& weight,
                            const std::optional<at::Tensor>& bias, const ChannelNorm& norm,
                            const RunningStatistics& running) {
    at::Tensor statistics;
    at::Tensor out = norm.forward(input, weight.value_or(at::Tensor()), bias.value_or(at::Tensor()),
                                  running, statistics);
    context->save_for_backward({input, weight.value_or(at::Tensor()), statistics});
    context->saved_data["settings"] =
        std::tuple(norm.groups, norm.measures, norm.eps, bias.has_value());
    return out;
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& grads) {
    const NoAutocast no_autocast;
    const std::vector<at::Tensor> saved = context->get_saved_variables();
    const auto [groups, measures, eps, has_bias] =
        context->saved_data["settings"].to<std::tuple<std::int64_t, bool, double, bool>>();
    const ChannelNorm norm{groups, measures, eps};
    const at::Tensor grad = grads[0].to_dense();
    std::vector<at::Tensor> result =
        at::GradMode::is_enabled() || !is_ordinary_cpu_tensor(grad)
            ? norm.by_operators(grad, saved[0], saved[1], saved[2])
            : norm.backward(grad, saved[0], saved[1], saved[2], context->needs_input_grad(0));
    if (!saved[1].defined()) result[1].reset();
    if (!has_bias) result[2].reset();
    return result;
  }
};

at::Tensor run_norm(const ChannelNorm& norm, const at::Tensor& input, const at::Tensor& weight,
                    const at::Tensor& bias, const RunningStatistics& running) {
  const NoAutocast no_autocast;
  note_reads(running.mean, running.variance);
  if (needs_history(input, weight, bias)) {
    return LikeBuiltIn<ChannelNormFunction>::apply(input, if_defined(weight), if_defined(bias),
                                                   norm, running);
  }
  note_reads(input, weight, bias);
  at::Tensor statistics;
  return norm.forward(input, weight, bias, running, statistics);
}

}  // namespace

at::Tensor own_batch_norm(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                          const RunningStatistics& running, bool training, double eps) {
  return run_norm({.measures = training, .eps = eps}, input, weight, bias, running);
}

at::Tensor own_group_norm(const at::Tensor& input, std::int64_t groups, const at::Tensor& weight,
                          const at::Tensor& bias, double eps) {
  // Backward gets the copy, as LibTorch's does, which leaves the program free to write to `input`.
  const at::Tensor x = input.contiguous(input.suggest_memory_format());
  return run_norm({.groups = groups, .eps = eps}, x, weight, bias, {});
}

at::Tensor sum_of_each_channel(const at::Tensor& input) {
  const ChannelPasses passes(input, /*per_sample=*/false);
  return as_fp32_tensor(passes.sums(std::vector<float>(passes.slots())).of_g);
}

}  // namespace ampengine::detail
