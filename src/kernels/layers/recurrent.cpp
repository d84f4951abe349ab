#include "kernels/layers/recurrent.h"

#include "kernels/gemm/repeated_gemm.h"

namespace ampengine::kernels::cpu {
namespace {

/// The steps in the order of forward, between two that have no rows.
std::vector<StepRows> steps_of(const Sequence& sequence) {
  std::vector<StepRows> steps(1);
  for (const std::int64_t size : sequence.batch_sizes)
    steps.push_back({steps.back().first + steps.back().count, size});
  steps.emplace_back();
  if (sequence.reverse) std::ranges::reverse(steps);
  return steps;
}

}  // namespace

void run_recurrence(const InstructionSet& set, const Threads& threads, const Sequence& sequence,
                    const Matrix& weight, const RecurrentArrays& arrays) {
  const std::int64_t width = arrays.width;
  const std::vector<StepRows> steps = steps_of(sequence);
  RepeatedGemm product(set, threads, arrays.dtype, weight,
                       {.most_rows = sequence.batch_sizes[0],
                        .gates = static_cast<std::int64_t>(arrays.cell),
                        .units = width,
                        .k = width,
                        .repeats = std::ssize(sequence.batch_sizes)});
  const Matrix state{arrays.hidden, Dtype::kF32, width, 1};
  const Matrix incoming{arrays.operand, arrays.dtype, width, 1};
  for (std::size_t i = 1; i + 1 < steps.size(); ++i) {
    // The last step has left the state of its own rows. Those that start here have the first state.
    if (const std::int64_t begun = steps[i - 1].count; begun < steps[i].count) {
      set.copy_matrix(state.from(begun, 0), incoming.from(steps[i].first + begun, 0),
                      static_cast<int>(steps[i].count - begun), static_cast<int>(width));
    }
    product.multiply(incoming.from(steps[i].first, 0), steps[i].count,
                     [&](std::int64_t first, std::int64_t count) {
                       set.gates(arrays, {steps[i], steps[i + 1], product.sums(), first, count});
                     });
  }
}

void run_recurrence_backward(const InstructionSet& set, const Threads& threads,
                             const Sequence& sequence, const Matrix& weight,
                             const RecurrentArrays& gradients) {
  const std::int64_t all_gates = static_cast<std::int64_t>(gradients.cell) * gradients.width;
  const std::vector<StepRows> steps = steps_of(sequence);
  RepeatedGemm product(set, threads, gradients.dtype, weight.t(),
                       {.most_rows = sequence.batch_sizes[0],
                        .gates = 1,
                        .units = gradients.width,
                        .k = all_gates,
                        .repeats = std::ssize(sequence.batch_sizes)});
  const Matrix grad_gates{gradients.operand, gradients.dtype, all_gates, 1};
  // The last turn has no rows of its own, and only completes the first state's gradient.
  for (std::size_t i = steps.size() - 1; i > 0; --i) {
    product.multiply(grad_gates.from(steps[i].first, 0), steps[i].count,
                     [&](std::int64_t first, std::int64_t count) {
                       set.gates_backward(gradients,
                                          {steps[i - 1], steps[i], product.sums(), first, count});
                     });
  }
}

}  // namespace ampengine::kernels::cpu
