#include "ops/layer_case.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

/// An LSTM or a GRU as a layer of its input, its first state and its weights, in that order.
struct RecurrentCase {
  bool is_lstm;
  std::vector<std::int64_t> batch_sizes;  ///< If they differ, the sequence is packed.
  std::int64_t inputs;
  std::int64_t width;
  std::int64_t layers = 1;
  bool bidirectional = false;
  bool has_biases = true;
  bool batch_first = false;

  [[nodiscard]] bool is_packed() const { return batch_sizes.front() != batch_sizes.back(); }
  [[nodiscard]] std::int64_t rows() const { return c10::sum_integers(batch_sizes); }

  /// fp32 tensors whose values are exact in `dtype`.
  [[nodiscard]] Tensors operands(torch::Dtype dtype) const {
    const auto draw = [&](at::IntArrayRef sizes, double spread) {
      return (torch::randn(sizes) * spread).to(dtype).to(torch::kFloat32);
    };
    const std::int64_t directions = bidirectional ? 2 : 1;
    const std::int64_t gates = (is_lstm ? 4 : 3) * width;
    Tensors in = {draw({rows(), inputs}, 1)};
    if (!is_packed()) in[0] = in[0].view({-1, batch_sizes[0], inputs});
    if (batch_first) in[0] = in[0].transpose(0, 1).contiguous();
    for (int i = 0; i < (is_lstm ? 2 : 1); ++i)
      in.push_back(draw({layers * directions, batch_sizes[0], width}, 0.5));
    for (std::int64_t i = 0; i < layers * directions; ++i) {
      for (const std::int64_t k : {i < directions ? inputs : directions * width, width})
        in.push_back(draw({gates, k}, 1 / std::sqrt(k + 1)));
      if (has_biases) in.insert(in.end(), {draw({gates}, 0.3), draw({gates}, 0.3)});
    }
    return in;
  }

  Tensors operator()(const Tensors& in) const {
    const at::TensorList weights = at::TensorList(in).slice(is_lstm ? 3 : 2);
    const Tensor sizes = torch::tensor(batch_sizes);
    const auto as_list = [](const auto& tuple) {
      return std::apply([](const auto&... each) { return Tensors{each...}; }, tuple);
    };
    if (is_lstm) {
      return as_list(is_packed() ? at::lstm(in[0], sizes, {in[1], in[2]}, weights, has_biases,
                                            layers, 0, true, bidirectional)
                                 : at::lstm(in[0], {in[1], in[2]}, weights, has_biases, layers, 0,
                                            true, bidirectional, batch_first));
    }
    return as_list(is_packed() ? at::gru(in[0], sizes, in[1], weights, has_biases, layers, 0, true,
                                         bidirectional)
                               : at::gru(in[0], in[1], weights, has_biases, layers, 0, true,
                                         bidirectional, batch_first));
  }
};

class Recurrent : public LayerCase {
 protected:
  /// The operands of each product are rounded, so an element is off by a few roundings of the
  /// largest one.
  static void expect_within(double roundings, torch::Dtype dtype, const Layer& layer,
                            const Layer& formula, const Tensors& in) {
    const Tensors got = outcome(layer, in);
    const Tensors want = outcome(formula, c10::fmap(in, in_fp64));
    for (std::size_t i = 0; i < got.size(); ++i) {
      EXPECT_TRUE(close(got[i], want[i], 0,
                        roundings * epsilon(dtype) / 2 * want[i].abs().max().item<double>()))
          << c10::str("result ", i, ", ", dtype, " ", in[0].sizes(), " ", in.back().sizes());
    }
  }
};
AMPENGINE_TEST_ON(Recurrent, "avx512_bf16", "wide_bf16", "avx512_vnni", "avx512", "wide", "avx2");

TEST_P(Recurrent, MatchesFp64DenseAndPackedInBothDirections) {
  for (const bool is_lstm : {true, false}) {
    for (const RecurrentCase& call :
         {RecurrentCase{is_lstm, {1}, 9, 17}, RecurrentCase{is_lstm, {2, 2, 2, 2}, 3, 7, 2, true},
          RecurrentCase{is_lstm, {5, 5, 5}, 20, 33, 1, false, false, true},
          RecurrentCase{is_lstm, {13, 13, 7, 6, 1}, 11, 70, 2, true},
          RecurrentCase{is_lstm, {2, 1, 1}, 11, 19, 1, true, false},
          RecurrentCase{is_lstm, {19, 19, 19}, 5, 301}}) {
      for (const auto dtype : {torch::kFloat16, torch::kBFloat16}) {
        const Tensors in = call.operands(dtype);
        const Layer ours = under_autocast(dtype, call);
        expect_within(4, dtype, ours, call, in);
        const Tensors with_history = outcome(ours, in);
        const torch::NoGradGuard no_grad;
        const Tensors without = ours(in);
        const Tensors stock = call(in);
        for (std::size_t i = 0; i < stock.size(); ++i) {
          EXPECT_TRUE(identical(without[i], with_history[i]));
          EXPECT_EQ(without[i].strides(), stock[i].strides());
        }
      }
    }
  }
}

TEST_P(Recurrent, TheCellsMatchFp64) {
  const Layer lstm = [](const Tensors& in) {
    const auto [h, c] = at::lstm_cell(in[0][0], {in[1][0], in[2][0]}, in[3], in[4], in[5], in[6]);
    return Tensors{h, c};
  };
  const Layer gru = [](const Tensors& in) {
    return Tensors{at::gru_cell(in[0][0], in[1][0], in[2], in[3], in[4], in[5])};
  };
  for (const std::int64_t batch : {1, 7}) {
    for (const bool is_lstm : {true, false}) {
      const Layer& cell = is_lstm ? lstm : gru;
      expect_within(4, torch::kFloat16, under_autocast(torch::kFloat16, cell), cell,
                    RecurrentCase{is_lstm, {batch}, 9, 35}.operands(torch::kFloat16));
    }
  }
}

TEST_P(Recurrent, AMemoryThatGrowsByLittleIsNotRoundedAway) {
  // The gates are wide open, and each step adds tanh(1/512) to a memory of 1.
  const Tensor bias = torch::tensor({30.0, 30.0, 0x1p-9, 30.0});
  const Tensors in = {torch::zeros({500, 1, 1}), torch::zeros({1, 1, 1}), torch::ones({1, 1, 1}),
                      torch::zeros({4, 1}),      torch::zeros({4, 1}),    bias,
                      torch::zeros({4})};
  const Tensors out = under_autocast(torch::kBFloat16, RecurrentCase{true, {1}, 1, 1})(in);
  EXPECT_TRUE(close(out[2].flatten(), {1 + 500 * std::tanh(0x1p-9)}, 1e-4));
}

TEST_P(Recurrent, IsTheSameOnAnyThreadCountAndCanBeDifferentiatedTwice) {
  for (const bool is_lstm : {true, false}) {
    const RecurrentCase large{is_lstm, {33, 33, 20, 9}, 40, 200, 1, true};
    expect_same_on_any_thread_count(under_autocast(torch::kBFloat16, large),
                                    large.operands(torch::kBFloat16));
    const RecurrentCase small{is_lstm, {3, 3, 2}, 4, 5, 1, true};
    expect_within(16, torch::kFloat16, gradient_of(under_autocast(torch::kFloat16, small)),
                  gradient_of(small), small.operands(torch::kFloat16));
  }
}

TEST_P(Recurrent, AnOverflowStaysInItsSequenceAndReachesTheGradients) {
  for (const bool is_lstm : {true, false}) {
    const RecurrentCase call{is_lstm, {4, 4, 4}, 3, 20};
    const Tensors in = call.operands(torch::kBFloat16);
    in[0][1][2][0] = kNaN;
    const Tensors got = outcome(under_autocast(torch::kBFloat16, call), in);
    const Tensors want = outcome(call, c10::fmap(in, in_fp64));
    for (std::size_t i = 0; i < got.size(); ++i)
      EXPECT_TRUE(identical(got[i].isfinite(), want[i].isfinite())) << i;
  }
}

}  // namespace
}  // namespace ampengine::test
