// LibTorch's LSTM and GRU, and their cells, under 16-bit autocast on the CPU. See serve.h.
#include <ATen/ATen.h>

#include "amp/serve.h"
#include "ops/recurrent.h"
#include "runtime/gemm.h"

namespace ampengine::detail {
namespace {

bool fits_cell(Cell cell, const RecurrentWeights& weights, std::int64_t inputs,
               std::int64_t width) {
  const std::int64_t gates = static_cast<std::int64_t>(cell) * width;
  return is_served(weights.input_weight, {gates, inputs}) &&
         is_served(weights.state_weight, {gates, width}) &&
         is_absent_or(weights.input_bias, gates) && is_absent_or(weights.state_bias, gates);
}

/// Whether these are the one or two tensors of such a cell's state, with these leading sizes.
bool is_state(Cell cell, at::TensorList state, at::IntArrayRef leading) {
  return state.size() == (cell == Cell::kLstm ? 2U : 1U) && is_served(state[0]) &&
         state[0].dim() == std::ssize(leading) + 1 &&
         state[0].sizes().slice(0, leading.size()) == leading &&
         is_served(state.back(), state[0].sizes());
}

/// The arguments that `lstm` and `gru` have besides their input.
struct RecurrentStack {
  Cell cell;
  c10::ScalarType dtype;
  at::TensorList state;
  at::TensorList parameters;
  bool has_biases;
  std::int64_t layers;
  double dropout;
  bool trains;
  bool bidirectional;

  [[nodiscard]] std::int64_t directions() const { return bidirectional ? 2 : 1; }
  [[nodiscard]] RecurrentWeights weights(std::int64_t number) const {
    const at::Tensor* own = parameters.data() + number * (has_biases ? 4 : 2);
    return has_biases ? RecurrentWeights{own[0], own[1], own[2], own[3]}
                      : RecurrentWeights{own[0], own[1], {}, {}};
  }

  /// An LSTM with `proj_size` has other shapes, and so does not.
  [[nodiscard]] bool fits(std::int64_t batch, std::int64_t inputs) const {
    const std::int64_t count = layers * directions();
    if (!has_own_matmul(dtype) || !is_state(cell, state, {count, batch}) ||
        std::ssize(parameters) != count * (has_biases ? 4 : 2)) {
      return false;
    }
    const std::int64_t width = state[0].size(2);
    for (std::int64_t i = 0; i < count; ++i) {
      if (!fits_cell(cell, weights(i), i < directions() ? inputs : directions() * width, width))
        return false;
    }
    return true;
  }

  /// For the rows of a packed sequence. The last state stays in fp32, so that a program which feeds
  /// it back loses nothing. The output has the type of the state that was given.
  [[nodiscard]] RecurrentResult run(at::Tensor rows,
                                    std::span<const std::int64_t> batch_sizes) const {
    std::vector<at::Tensor> hidden;
    std::vector<at::Tensor> memory;
    for (std::int64_t layer = 0; layer < layers; ++layer) {
      if (layer > 0 && trains && dropout != 0) rows = at::dropout(rows, dropout, trains);
      std::vector<at::Tensor> outputs;
      for (std::int64_t direction = 0; direction < directions(); ++direction) {
        const std::int64_t i = layer * directions() + direction;
        const RecurrentState first{state[0][i], cell == Cell::kLstm ? state[1][i] : at::Tensor()};
        const RecurrentResult result = own_recurrent_layer(
            cell, rows, {batch_sizes, direction == 1}, first, weights(i), dtype);
        outputs.push_back(result.output);
        hidden.push_back(result.last.hidden);
        memory.push_back(result.last.memory);
      }
      rows = bidirectional ? at::cat(outputs, 1) : outputs[0];
    }
    const NoAutocast no_autocast;
    return {rows.to(state[0].scalar_type()),
            {at::stack(hidden), cell == Cell::kLstm ? at::stack(memory) : at::Tensor()}};
  }

  [[nodiscard]] RecurrentResult run_dense(const at::Tensor& input, bool batch_first) const {
    if (!is_served(input) || input.dim() != 3) return {};
    const at::Tensor by_time = batch_first ? input.transpose(0, 1) : input;
    const std::int64_t steps = by_time.size(0);
    const std::int64_t batch = by_time.size(1);
    if (!fits(batch, input.size(2))) return {};
    RecurrentResult result =
        run(by_time.flatten(0, 1), std::vector(static_cast<std::size_t>(steps), batch));
    const at::Tensor output = result.output.view({steps, batch, -1});
    result.output = as_no_view(batch_first ? output.transpose(0, 1) : output);
    return result;
  }

  [[nodiscard]] RecurrentResult run_packed(const at::Tensor& rows,
                                           const at::Tensor& batch_sizes) const {
    if (!is_served(rows) || rows.dim() != 2 || !batch_sizes.defined() || !batch_sizes.is_cpu() ||
        batch_sizes.scalar_type() != at::kLong || batch_sizes.dim() != 1 ||
        batch_sizes.numel() == 0 || !batch_sizes.is_contiguous()) {
      return {};
    }
    const std::span sizes(batch_sizes.const_data_ptr<std::int64_t>(),
                          static_cast<std::size_t>(batch_sizes.numel()));
    const bool is_packed = std::ranges::is_sorted(sizes, std::greater()) && sizes.back() > 0 &&
                           fits(sizes[0], rows.size(1)) &&
                           c10::sum_integers(sizes.begin(), sizes.end()) == rows.size(0);
    return is_packed ? run(rows, sizes) : RecurrentResult();
  }
};

using TwoTensors = std::tuple<at::Tensor, at::Tensor>;
using ThreeTensors = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

ThreeTensors of_lstm(const RecurrentResult& result) {
  return {result.output, result.last.hidden, result.last.memory};
}
TwoTensors of_gru(const RecurrentResult& result) { return {result.output, result.last.hidden}; }

ThreeTensors serve_lstm(c10::ScalarType type, const at::Tensor& input, at::TensorList state,
                        at::TensorList parameters, bool has_biases, std::int64_t layers,
                        double dropout, bool trains, bool bidirectional, bool batch_first) {
  return of_lstm(RecurrentStack{Cell::kLstm, type, state, parameters, has_biases, layers, dropout,
                                trains, bidirectional}
                     .run_dense(input, batch_first));
}

ThreeTensors serve_packed_lstm(c10::ScalarType type, const at::Tensor& rows,
                               const at::Tensor& batch_sizes, at::TensorList state,
                               at::TensorList parameters, bool has_biases, std::int64_t layers,
                               double dropout, bool trains, bool bidirectional) {
  return of_lstm(RecurrentStack{Cell::kLstm, type, state, parameters, has_biases, layers, dropout,
                                trains, bidirectional}
                     .run_packed(rows, batch_sizes));
}

TwoTensors serve_gru(c10::ScalarType type, const at::Tensor& input, const at::Tensor& state,
                     at::TensorList parameters, bool has_biases, std::int64_t layers,
                     double dropout, bool trains, bool bidirectional, bool batch_first) {
  return of_gru(RecurrentStack{Cell::kGru, type, state, parameters, has_biases, layers, dropout,
                               trains, bidirectional}
                    .run_dense(input, batch_first));
}

TwoTensors serve_packed_gru(c10::ScalarType type, const at::Tensor& rows,
                            const at::Tensor& batch_sizes, const at::Tensor& state,
                            at::TensorList parameters, bool has_biases, std::int64_t layers,
                            double dropout, bool trains, bool bidirectional) {
  return of_gru(RecurrentStack{Cell::kGru, type, state, parameters, has_biases, layers, dropout,
                               trains, bidirectional}
                    .run_packed(rows, batch_sizes));
}

RecurrentState run_cell(Cell cell, c10::ScalarType type, const at::Tensor& input,
                        at::TensorList state, const RecurrentWeights& weights) {
  if (!has_own_matmul(type) || !is_served(input) || input.dim() != 2 ||
      !is_state(cell, state, input.size(0)) ||
      !fits_cell(cell, weights, input.size(1), state[0].size(1))) {
    return {};
  }
  const std::array batch_sizes = {input.size(0)};
  return own_recurrent_layer(cell, input, {batch_sizes, false}, {state[0], state.back()}, weights,
                             type)
      .last;
}

TwoTensors serve_lstm_cell(c10::ScalarType type, const at::Tensor& input, at::TensorList state,
                           const at::Tensor& input_weight, const at::Tensor& state_weight,
                           const MaybeTensor& input_bias, const MaybeTensor& state_bias) {
  const RecurrentState last =
      run_cell(Cell::kLstm, type, input, state,
               {input_weight, state_weight, input_bias.value_or(at::Tensor()),
                state_bias.value_or(at::Tensor())});
  return {last.hidden, last.memory};
}

at::Tensor serve_gru_cell(c10::ScalarType type, const at::Tensor& input, const at::Tensor& state,
                          const at::Tensor& input_weight, const at::Tensor& state_weight,
                          const MaybeTensor& input_bias, const MaybeTensor& state_bias) {
  return run_cell(Cell::kGru, type, input, state,
                  {input_weight, state_weight, input_bias.value_or(at::Tensor()),
                   state_bias.value_or(at::Tensor())})
      .hidden;
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
AMPENGINE_BEFORE_AUTOCAST(library) {
  namespace ops = at::_ops;
  serve_op<ops::lstm_input, serve_lstm>(library);
  serve_op<ops::lstm_data, serve_packed_lstm>(library);
  serve_op<ops::gru_input, serve_gru>(library);
  serve_op<ops::gru_data, serve_packed_gru>(library);
  serve_op<ops::lstm_cell, serve_lstm_cell>(library);
  serve_op<ops::gru_cell, serve_gru_cell>(library);
}

}  // namespace
}  // namespace ampengine::detail
