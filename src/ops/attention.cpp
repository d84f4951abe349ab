#include "ampengine/ops/attention.h"

#include <cmath>
#include <unordered_map>

#include "kernels/layers/attention.h"
#include "ops/arguments.h"
#include "ops/kernel_op.h"
#include "ops/stock_layers.h"

namespace ampengine::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

kernels::cpu::Heads heads_of(const at::Tensor& tensor, std::int64_t shared_by = 1) {
  return {.matrix = {.data = address_of(tensor),
                     .dtype = dtype_of(tensor),
                     .row_stride = tensor.stride(2),
                     .column_stride = tensor.stride(3),
                     .batch_stride = tensor.stride(0)},
          .head_stride = tensor.stride(1),
          .shared_by = shared_by};
}

/// With time outside the heads in memory, so that joining the heads afterwards copies nothing.
at::DimVector strides_by_time(const at::Tensor& tensor) {
  const std::int64_t width = tensor.size(3);
  return {tensor.size(2) * tensor.size(1) * width, width, tensor.size(1) * width, 1};
}

/// The kernel's form of `documents`: each position gets the first position of its document.
at::Tensor labels_of(const at::Tensor& documents) {
  if (!documents.defined()) return documents;
  const at::Tensor plain = dense(documents);
  const std::int64_t time = plain.size(1);
  at::Tensor labels = at::zeros({plain.size(0), time + kernels::cpu::kAttentionBlock}, at::kInt);
  for (std::int64_t batch = 0; batch < plain.size(0); ++batch) {
    const std::int64_t* numbers = plain.const_data_ptr<std::int64_t>() + batch * time;
    std::int32_t* to = labels.mutable_data_ptr<std::int32_t>() + batch * labels.size(1);
    std::unordered_map<std::int64_t, std::int32_t> starts;
    for (std::int32_t i = 0; i < time; ++i) to[i] = starts.try_emplace(numbers[i], i).first->second;
  }
  return labels;
}

/// Which keys each query sees in causal attention, to be broadcast to [batch, heads, queries,
/// keys]. `documents` may be undefined, and longer than the keys.
at::Tensor visible_keys(const at::Tensor& query, std::int64_t keys, std::int64_t past,
                        const at::Tensor& documents) {
  const std::int64_t queries = query.size(2);
  at::Tensor seen = at::ones({queries, keys}, query.options().dtype(at::kBool)).tril(past);
  if (!documents.defined()) return seen;
  const at::Tensor of_queries = documents.narrow(1, past, queries).unsqueeze(2);
  return (of_queries.eq(documents.narrow(1, 0, keys).unsqueeze(1)) & seen).unsqueeze(1);
}

/// `tensors`: the query, key and value with dense rows, the mask, and the documents' labels.
kernels::cpu::Attention describe(const variable_list& tensors, AutogradContext* context) {
  auto& saved = context->saved_data;
  const std::int64_t group = tensors[0].size(1) / tensors[1].size(1);
  return {.query = heads_of(tensors[0]),
          .key = heads_of(tensors[1], group),
          .value = heads_of(tensors[2], group),
          .mask = tensors[3].defined() ? heads_of(tensors[3]) : kernels::cpu::Heads{},
          .batches = tensors[0].size(0),
          .heads = tensors[0].size(1),
          .queries = tensors[0].size(2),
          .keys = tensors[1].size(2),
          .width = tensors[0].size(3),
          .causal = saved["causal"].toBool(),
          .past = saved["past"].toInt(),
          .labels = address_of<std::uint32_t>(tensors[4]),
          .scale = static_cast<float>(saved["scale"].toDouble()),
          .dropout = saved["dropout"].toDouble(),
          .seed = static_cast<std::uint64_t>(saved["seed"].toInt())};
}

/// The factors by which the kernel's dropout multiplies the attention weights.
at::Tensor dropout_factors(const kernels::cpu::Attention& in) {
  at::Tensor factors = at::ones({in.batches, in.heads, in.queries, in.keys}, at::kFloat);
  auto* row = factors.mutable_data_ptr<float>();
  for (std::int64_t i = 0; i < in.batches * in.heads * in.queries; ++i, row += in.keys)
    cpu_instruction_set().dropout(kernels::Dtype::kF32, row, row, in.keys,
                                  {in.dropout, in.seed, i});
  return factors;
}

at::Tensor plain_attention(const variable_list& qkv, const at::Tensor& mask,
                           const at::Tensor& labels, const kernels::cpu::Attention& in) {
  const auto shared = [&](const at::Tensor& x) { return x.repeat_interleave(in.key.shared_by, 1); };
  at::Tensor scores = qkv[0].matmul(shared(qkv[1]).mT()) * in.scale;
  if (mask.defined()) scores = scores + mask;
  if (in.causal)
    scores = scores.masked_fill(~visible_keys(qkv[0], in.keys, in.past, labels), -HUGE_VAL);
  const at::Tensor weights = at::_safe_softmax(scores, -1);
  return (in.dropout > 0 ? weights * dropout_factors(in) : weights).matmul(shared(qkv[2]));
}

struct AttentionFunction {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& query,
                            const at::Tensor& key, const at::Tensor& value,
                            const AttentionCall& call) {
    const variable_list tensors = {query, key, value, call.mask, labels_of(call.documents)};
    context->save_for_backward(tensors);
    context->saved_data["causal"] = call.causal;
    context->saved_data["past"] = call.past;
    context->saved_data["scale"] = call.scale;
    context->saved_data["dropout"] = call.dropout;
    context->saved_data["seed"] = call.dropout > 0 ? draw_seed() : 0;
    at::Tensor out = empty_output(query.sizes(), call.output_strides, query.scalar_type());
    kernels::cpu::attend(cpu_instruction_set(), libtorch_threads(), describe(tensors, context),
                         heads_of(out));
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list tensors = context->get_saved_variables();
    const kernels::cpu::Attention attention = describe(tensors, context);
    variable_list result(tensors.begin(), tensors.begin() + 3);
    if (at::GradMode::is_enabled() || !is_ordinary_cpu_tensor(grads[0])) {
      result = differentiate(result, grads[0].to_dense(), [&](const variable_list& qkv) {
        return plain_attention(qkv, tensors[3], tensors[4], attention);
      });
    } else {
      for (at::Tensor& tensor : result)
        tensor = empty_output(tensor.sizes(), strides_by_time(tensor), tensor.scalar_type());
      kernels::cpu::attend_backward(cpu_instruction_set(), libtorch_threads(), attention,
                                    heads_of(with_dense_rows(grads[0])),
                                    {.query = heads_of(result[0]),
                                     .key = heads_of(result[1], attention.key.shared_by),
                                     .value = heads_of(result[2], attention.key.shared_by)});
    }
    return result;
  }
};

/// A mask of visible keys as one that is added to the scores. The memory-efficient kernel needs it
/// expanded, with rows that start at a multiple of 8 elements.
at::Tensor additive_mask(const at::Tensor& visible, const at::Tensor& query) {
  at::DimVector shape(visible.sizes());
  const std::int64_t keys = std::exchange(shape.back(), (shape.back() + 7) / 8 * 8);
  return query.new_zeros(shape)
      .narrow(-1, 0, keys)
      .masked_fill_(~visible, -HUGE_VAL)
      .expand({query.size(0), query.size(1), query.size(2), keys});
}

/// LibTorch's choice, but not cuDNN's attention, which it prefers on an H100. cuDNN compiles a
/// kernel with NVRTC for each new length, so once a token in generation, and the other two kernels
/// take all that cuDNN is preferred for. A user who turns them off gets cuDNN.
at::Tensor attend_by_libtorch(const at::Tensor& query, at::Tensor key, at::Tensor value,
                              double dropout_p, const at::Tensor& documents) {
  const std::int64_t past = key.size(2) - query.size(2);
  // LibTorch's `is_causal` takes the queries to be the first positions. A last one sees every key.
  std::optional<at::Tensor> mask;
  if (documents.defined() || (past > 0 && query.size(2) > 1))
    mask = additive_mask(visible_keys(query, key.size(2), past, documents), query);
  const bool causal = past == 0 && !mask;
  const auto grouped = [&] { return key.size(1) != query.size(1); };
  const auto has_tangent = [](const at::Tensor& tensor) { return tensor._fw_grad(0).defined(); };
  if (has_tangent(query) || has_tangent(key) || has_tangent(value)) {
    // LibTorch's fused kernels have no forward derivative.
    return std::get<0>(at::_scaled_dot_product_attention_math(
        query, key, value, mask, dropout_p, causal, std::nullopt, std::nullopt, grouped()));
  }
  const auto choice = [&] {
    if (!query.is_cuda() || query.numel() == 0) return at::SDPBackend::math;
    return static_cast<at::SDPBackend>(
        at::_fused_sdp_choice(query, key, value, mask, dropout_p, causal, std::nullopt, grouped()));
  };
  // The memory-efficient kernel, which serves masks, fp32 and older GPUs, takes no grouped heads.
  if (grouped() &&
      (mask || query.scalar_type() == at::kFloat || choice() == at::SDPBackend::math)) {
    for (at::Tensor* tensor : {&key, &value})
      *tensor = tensor->repeat_interleave(query.size(1) / tensor->size(1), 1);
  }
  const bool has_other = at::globalContext().userEnabledFlashSDP() &&
                         (!mask || at::globalContext().userEnabledMemEfficientSDP());
  if (choice() != at::SDPBackend::cudnn_attention || !has_other)
    return at::scaled_dot_product_attention(query, key, value, mask, dropout_p, causal,
                                            std::nullopt, grouped());
  if (!mask)
    return std::get<0>(
        at::_scaled_dot_product_flash_attention(query, key, value, dropout_p, causal));
  return std::get<0>(at::_scaled_dot_product_efficient_attention(
      query, key, value, mask, /*compute_log_sumexp=*/at::GradMode::is_enabled(), dropout_p));
}

void check_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     double dropout_p, const at::Tensor& documents) {
  constexpr const char* kName = "causal_attention";
  require_floating(kName, "query", query);
  require_beside(query, kName, "key", key);
  require_beside(query, kName, "value", value);
  require(query.dim() == 4 && key.dim() == 4 && value.sizes() == key.sizes() &&
              key.size(0) == query.size(0) && key.size(3) == query.size(3) &&
              key.size(2) >= query.size(2) &&
              (key.size(1) == query.size(1) ||
               (key.size(1) > 0 && query.size(1) > 0 && query.size(1) % key.size(1) == 0)),
          kName, ": the shapes are ", query.sizes(), ", ", key.sizes(), " and ", value.sizes(),
          "; all must be [batch, heads, time, width], and keys and values may differ from the "
          "queries only in having fewer heads (a divisor) or more positions");
  const c10::ScalarType type = type_under_autocast(query);
  require(type_under_autocast(key) == type && type_under_autocast(value) == type, kName,
          ": the types are ", query.scalar_type(), ", ", key.scalar_type(), " and ",
          value.scalar_type(), "; outside autocast they must be the same");
  require(dropout_p >= 0 && dropout_p < 1, kName, ": dropout_p is ", dropout_p,
          "; it must be at least 0 and below 1");
  if (!documents.defined()) return;
  const std::array shape = {key.size(0), key.size(2)};
  require(documents.scalar_type() == at::kLong && documents.sizes() == at::IntArrayRef(shape) &&
              documents.device() == query.device(),
          kName, ": documents is ", documents.scalar_type(), " ", documents.sizes(), " on ",
          documents.device(), "; it must be Long ", at::IntArrayRef(shape), " on ", query.device(),
          ", with a number for each key");
}

}  // namespace

at::Tensor own_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const AttentionCall& call) {
  return LikeBuiltIn<AttentionFunction>::apply(with_dense_rows(query), with_dense_rows(key),
                                               with_dense_rows(value), call);
}

}  // namespace ampengine::detail

namespace ampengine {

at::Tensor causal_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            double dropout_p, const at::Tensor& documents) {
  detail::check_attention(query, key, value, dropout_p, documents);
  const c10::ScalarType type = detail::type_under_autocast(query);
  if (!detail::is_ordinary_cpu_tensor(query) || !detail::is_ordinary_cpu_tensor(key) ||
      !detail::is_ordinary_cpu_tensor(value) || query.numel() == 0) {
    return detail::attend_by_libtorch(query.to(type), key.to(type), value.to(type), dropout_p,
                                      documents);
  }
  return detail::own_attention(query.to(type), key.to(type), value.to(type),
                               {.causal = true,
                                .past = key.size(2) - query.size(2),
                                .documents = documents,
                                .scale = 1 / std::sqrt(static_cast<double>(query.size(3))),
                                .dropout = dropout_p,
                                .output_strides = detail::strides_by_time(query)});
}

}  // namespace ampengine
