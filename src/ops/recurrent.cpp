#include "ops/recurrent.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/zeros.h>

#include "hooks/direct_gradient.h"
#include "hooks/dispatch.h"
#include "ops/casts.h"
#include "ops/kernel_op.h"
#include "ops/linear.h"

namespace ampengine::detail {
namespace {

using kernels::cpu::Sequence;

/// The inputs of the recurrence, in the order of its autograd function, and what else it saves. A
/// GRU's memory is its hidden state again, and is not used.
struct Recurrence {
  enum Tensors : std::uint8_t { kGates, kWeight, kBias, kHidden, kMemory, kIncoming, kActivations };

  /// A contiguous fp32 copy for a kernel to write to, or zeros in place of an undefined tensor.
  static at::Tensor working_copy(const at::Tensor& tensor, at::IntArrayRef sizes) {
    at::Tensor copy = empty_output(sizes, at::kFloat);
    return tensor.defined() ? copy.copy_(tensor) : copy.zero_();
  }

  /// Returns the output and the last state. Unless `saved` is null, it gets what backward will
  /// need.
  [[nodiscard]] std::vector<at::Tensor> forward(const std::vector<at::Tensor>& in,
                                                std::vector<at::Tensor>* saved) const {
    const std::int64_t rows = in[kGates].size(0);
    const std::int64_t width = in[kHidden].size(1);
    const at::Tensor weight = saved != nullptr ? cast_to_save(in[kWeight], dtype) : in[kWeight];
    const at::Tensor bias = dense_fp32(in[kBias]);
    const at::Tensor incoming = empty_output({rows, width}, dtype);
    at::Tensor activations;
    if (saved != nullptr) {
      activations = empty_output({rows, kernels::cpu::kSavedPerUnit * width}, at::kFloat);
      // The copies are for `create_graph`, and leave the program free to write to its own tensors.
      *saved = {in[kGates],          weight,   in[kBias].clone(), in[kHidden].clone(),
                in[kMemory].clone(), incoming, activations};
    }
    std::vector<at::Tensor> out = {empty_output({rows, width}, at::kFloat),
                                   working_copy(in[kHidden], in[kHidden].sizes())};
    if (cell == Cell::kLstm) out.push_back(working_copy(in[kMemory], in[kHidden].sizes()));
    kernels::cpu::run_recurrence(cpu_instruction_set(), libtorch_threads(), sequence,
                                 MatrixRef(weight).for_kernel(),
                                 {.cell = cell,
                                  .dtype = dtype_of(incoming),
                                  .width = width,
                                  .hidden = address_of<float>(out[1]),
                                  .memory = address_of<float>(out.back()),
                                  .output = address_of<float>(out[0]),
                                  .input_gates = address_of(in[kGates]),
                                  .saved = address_of<float>(activations),
                                  .bias = address_of<float>(bias),
                                  .operand = address_of(incoming)});
    return out;
  }

  [[nodiscard]] std::vector<at::Tensor> backward(const std::vector<at::Tensor>& saved,
                                                 const std::vector<at::Tensor>& grads,
                                                 torch::autograd::AutogradContext* context) const {
    const at::IntArrayRef state_sizes = saved[kHidden].sizes();
    const at::Tensor grad_output = dense(grads[0]);
    std::vector<at::Tensor> result(kIncoming);
    result[kGates] = empty_output(saved[kGates].sizes(), dtype);
    result[kHidden] = working_copy(grads[1], state_sizes);
    if (cell == Cell::kLstm) result[kMemory] = working_copy(grads[2], state_sizes);
    const at::Tensor grad_sums =
        cell == Cell::kLstm ? result[kGates] : empty_output(saved[kGates].sizes(), dtype);
    const at::Tensor activations = dense(saved[kActivations]);
    kernels::cpu::run_recurrence_backward(cpu_instruction_set(), libtorch_threads(), sequence,
                                          MatrixRef(saved[kWeight]).for_kernel(),
                                          {.cell = cell,
                                           .dtype = dtype_of(grad_sums),
                                           .width = state_sizes[1],
                                           .hidden = address_of<float>(result[kHidden]),
                                           .memory = address_of<float>(result[kMemory]),
                                           .output = address_of<float>(grad_output),
                                           .input_gates = address_of(result[kGates]),
                                           .saved = address_of<float>(activations),
                                           .operand = address_of(grad_sums)});
    if (context->needs_input_grad(kWeight)) {
      result[kWeight] = deliver_weight_gradient(
          kWeight,
          LinearProducts{saved[kWeight], dtype}.weight_gradient(grad_sums, saved[kIncoming]));
    }
    if (context->needs_input_grad(kBias))
      result[kBias] = as_product_gradient(sum_of_rows(grad_sums), dtype);
    return result;
  }

  /// The three results, one below the other, through LibTorch's operators.
  [[nodiscard]] at::Tensor plain_form(const std::vector<at::Tensor>& in) const {
    const at::IntArrayRef sizes(sequence.batch_sizes.data(), sequence.batch_sizes.size());
    std::vector<at::Tensor> steps = in[kGates].split_with_sizes(sizes);
    at::Tensor hidden = in[kHidden];
    at::Tensor memory = in[kMemory];
    for (std::size_t turn = 0; turn < steps.size(); ++turn) {
      at::Tensor& step = steps[sequence.reverse ? steps.size() - 1 - turn : turn];
      const std::int64_t rows = step.size(0);
      const at::Tensor old = hidden.slice(0, 0, rows);
      const at::Tensor sums = at::linear(old, in[kWeight], in[kBias]);
      if (cell == Cell::kLstm) {
        const std::vector<at::Tensor> gate = (step + sums).chunk(4, 1);
        const at::Tensor kept =
            gate[1].sigmoid() * memory.slice(0, 0, rows) + gate[0].sigmoid() * gate[2].tanh();
        memory = at::cat({kept, memory.slice(0, rows)});
        step = gate[3].sigmoid() * kept.tanh();
      } else {
        const std::vector<at::Tensor> x = step.chunk(3, 1);
        const std::vector<at::Tensor> h = sums.chunk(3, 1);
        const at::Tensor candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh();
        step = candidate + (x[1] + h[1]).sigmoid() * (old - candidate);
      }
      hidden = at::cat({step, hidden.slice(0, rows)});
    }
    steps.insert(steps.end(), {hidden, memory});
    return at::cat(steps);
  }

  /// The gradients for `create_graph`.
  [[nodiscard]] std::vector<at::Tensor> by_operators(const std::vector<at::Tensor>& saved,
                                                     std::vector<at::Tensor> grads) const {
    std::vector<at::Tensor> inputs(kIncoming);
    for (std::size_t i = 0; i < kIncoming; ++i) inputs[i] = with_history_of(i, saved[i]);
    grads.resize(3);
    for (std::size_t i = 0; i < grads.size(); ++i) {
      if (!grads[i].defined())
        grads[i] = at::zeros(saved[i == 0 ? kIncoming : kHidden].sizes(), at::kFloat);
    }
    return differentiate(inputs, at::cat(grads), [&](const auto& in) { return plain_form(in); });
  }

  Cell cell;
  Sequence sequence;
  c10::ScalarType dtype;
};

struct RecurrenceFunction : torch::autograd::Function<RecurrenceFunction> {
  static std::vector<at::Tensor> forward(torch::autograd::AutogradContext* context,
                                         at::TensorList in, const Recurrence& recurrence) {
    context->set_materialize_grads(false);
    std::vector<at::Tensor> saved;
    std::vector<at::Tensor> out = recurrence.forward(in.vec(), &saved);
    context->save_for_backward(std::move(saved));
    const auto [sizes, reverse] = recurrence.sequence;
    context->saved_data["batch_sizes"] = std::vector(sizes.begin(), sizes.end());
    context->saved_data["reverse"] = reverse;
    return out;
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          std::vector<at::Tensor> grads) {
    const NoAutocast no_autocast;
    std::vector<at::Tensor> result;
    bool is_ordinary = !at::GradMode::is_enabled();
    for (at::Tensor& grad : grads) {
      if (grad.defined()) is_ordinary &= is_ordinary_cpu_tensor(grad = grad.to_dense());
    }
    if (std::ranges::any_of(grads, &at::Tensor::defined)) {
      const std::vector<at::Tensor> saved = context->get_saved_variables();
      const std::vector<std::int64_t> sizes = context->saved_data["batch_sizes"].toIntVector();
      const Recurrence recurrence{.cell = grads.size() == 3 ? Cell::kLstm : Cell::kGru,
                                  .sequence = {sizes, context->saved_data["reverse"].toBool()},
                                  .dtype = saved[Recurrence::kGates].scalar_type()};
      result = is_ordinary ? recurrence.backward(saved, grads, context)
                           : recurrence.by_operators(saved, grads);
    }
    result.resize(Recurrence::kIncoming + 1);  // and none for the last argument
    return result;
  }
};

}  // namespace

RecurrentResult own_recurrent_layer(Cell cell, const at::Tensor& input, const Sequence& sequence,
                                    const RecurrentState& first, const RecurrentWeights& weights,
                                    c10::ScalarType dtype) {
  const NoAutocast no_autocast;
  const at::Tensor gates = own_linear({.input = input,
                                       .weight = weights.input_weight,
                                       .bias = weights.input_bias,
                                       .dtype = dtype,
                                       .int8 = false});
  const std::vector<at::Tensor> in = {
      gates, weights.state_weight,
      weights.state_bias.defined() ? weights.state_bias : at::zeros({gates.size(1)}, at::kFloat),
      first.hidden, cell == Cell::kLstm ? first.memory : first.hidden};
  note_reads(in[0], in[1], in[2], in[3], in[4]);
  const Recurrence recurrence{cell, sequence, dtype};
  std::vector<at::Tensor> out = needs_history(in[0], in[1], in[2], in[3], in[4])
                                    ? RecurrenceFunction::apply(at::TensorList(in), recurrence)
                                    : recurrence.forward(in, nullptr);
  out.resize(3);
  return {out[0], {out[1], out[2]}};
}

}  // namespace ampengine::detail
