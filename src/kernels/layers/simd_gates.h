// The gates of an LSTM and of a GRU, for one time step. recurrent.h describes the arrays.
#pragma once

#include "kernels/cpu/simd_team.h"
#include "kernels/layers/recurrent.h"
#include "kernels/layers/simd_activations.h"

namespace ampengine::kernels::cpu {

template <class Isa>
class SimdGates {
 public:
  static void forward(const RecurrentArrays& arrays, const GateStep& step) {
    over_units(arrays, step, step.rows.count, [&](const auto& at) {
      const Floats hidden = arrays.cell == Cell::kLstm ? lstm(at) : gru(at);
      at.store(at.state(at.arrays.hidden), hidden);
      at.store(at.of(at.arrays.output, 1), hidden);
      if (at.row < at.step.following.count) at.store(at.following_operand(), hidden);
    });
  }

  static void backward(const RecurrentArrays& arrays, const GateStep& step) {
    const std::int64_t rows =
        step.rows.count > step.following.count ? step.rows.count : step.following.count;
    over_units(arrays, step, rows, [&](const auto& at) {
      Floats grad = at.load(at.state(at.arrays.hidden));
      if (at.row < at.step.following.count) grad += at.sums(0);
      if (at.row < at.step.rows.count) {
        if (at.arrays.output != nullptr) grad += at.load(at.of(at.arrays.output, 1));
        grad = arrays.cell == Cell::kLstm ? lstm_backward(at, grad) : gru_backward(at, grad);
      }
      at.store(at.state(at.arrays.hidden), grad);
    });
  }

 private:
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;

  /// One vector of units of one row, in each of the arrays. `S` is the 16-bit type.
  template <class S, class Count>
  struct Units {
    AMPENGINE_INLINE Floats load(const auto* from) const { return Lanes::load(from, count, 0); }
    AMPENGINE_INLINE void store(auto* to, Floats values) const { Lanes::store(to, count, values); }

    AMPENGINE_INLINE float* state(float* array) const { return array + row * arrays.width + unit; }
    /// In run `part` of an array whose rows have `parts` runs of H.
    template <class T>
    AMPENGINE_INLINE T* of(T* array, std::int64_t parts, std::int64_t part = 0) const {
      return array + ((step.rows.first + row) * parts + part) * arrays.width + unit;
    }
    AMPENGINE_INLINE S* gate(void* array, std::int64_t number) const {
      return of(static_cast<S*>(array), static_cast<std::int64_t>(arrays.cell), number);
    }
    [[nodiscard]] AMPENGINE_INLINE S* following_operand() const {
      return static_cast<S*>(arrays.operand) + (step.following.first + row) * arrays.width + unit;
    }

    [[nodiscard]] AMPENGINE_INLINE Floats sums(std::int64_t number) const {
      return load(static_cast<const float*>(step.sums.data) + row * step.sums.row_stride +
                  number * step.sums.batch_stride + unit);
    }
    [[nodiscard]] AMPENGINE_INLINE Floats from_input(std::int64_t number) const {
      return load(gate(arrays.input_gates, number));
    }
    [[nodiscard]] AMPENGINE_INLINE Floats from_state(std::int64_t number) const {
      return sums(number) + load(arrays.bias + number * arrays.width + unit);
    }
    AMPENGINE_INLINE void save(const Floats (&values)[kSavedPerUnit]) const {
      if (arrays.saved == nullptr) return;
      AMPENGINE_UNROLL
      for (int i = 0; i < kSavedPerUnit; ++i) store(of(arrays.saved, kSavedPerUnit, i), values[i]);
    }
    [[nodiscard]] AMPENGINE_INLINE Floats saved(std::int64_t number) const {
      return load(of(arrays.saved, kSavedPerUnit, number));
    }

    const RecurrentArrays& arrays;
    const GateStep& step;
    std::int64_t row;
    std::int64_t unit;
    Count count;
  };

  /// The two structs are copies, so that the compiler knows that no store changes their pointers.
  __attribute__((flatten, noinline)) static void over_units(const RecurrentArrays arrays,
                                                            const GateStep step, std::int64_t rows,
                                                            const auto& body) {
    with_type(arrays.input_gates, arrays.dtype, [&]<class S>(S* /*gates*/) {
      if constexpr (!std::is_same_v<S, float>) {
        for (std::int64_t row = 0; row < rows; ++row) {
          Lanes::over_vectors(step.units, [&]<class Count>(std::int64_t i, Count count) {
            body(Units<S, Count>{arrays, step, row, step.first_unit + i, count});
          });
        }
      }
    });
  }

  static AMPENGINE_INLINE Floats sigmoid(Floats x) { return Sigmoid<SimdTeam<Isa>>(x).value; }
  static AMPENGINE_INLINE Floats tanh(Floats x) { return Activations<Isa>::tanh_of(x); }

  /// These two return the new hidden state.
  static AMPENGINE_INLINE Floats lstm(const auto& at) {
    const Floats input = sigmoid(at.from_input(0) + at.from_state(0));
    const Floats forget = sigmoid(at.from_input(1) + at.from_state(1));
    const Floats candidate = tanh(at.from_input(2) + at.from_state(2));
    const Floats output = sigmoid(at.from_input(3) + at.from_state(3));
    const Floats old_memory = at.load(at.state(at.arrays.memory));
    const Floats memory = forget * old_memory + input * candidate;
    at.store(at.state(at.arrays.memory), memory);
    at.save({input, forget, candidate, output, old_memory});
    return output * tanh(memory);
  }

  static AMPENGINE_INLINE Floats gru(const auto& at) {
    const Floats reset = sigmoid(at.from_input(0) + at.from_state(0));
    const Floats update = sigmoid(at.from_input(1) + at.from_state(1));
    const Floats from_state = at.from_state(2);
    const Floats candidate = tanh(at.from_input(2) + reset * from_state);
    const Floats old_hidden = at.load(at.state(at.arrays.hidden));
    at.save({reset, update, candidate, from_state, old_hidden});
    return candidate + update * (old_hidden - candidate);
  }

  /// These two return the part of the old hidden state's gradient that bypasses the weight.
  static AMPENGINE_INLINE Floats lstm_backward(const auto& at, Floats grad) {
    const Floats input = at.saved(0);
    const Floats forget = at.saved(1);
    const Floats candidate = at.saved(2);
    const Floats output = at.saved(3);
    const Floats old_memory = at.saved(4);
    const Floats squashed = tanh(forget * old_memory + input * candidate);
    const Floats grad_memory =
        at.load(at.state(at.arrays.memory)) + grad * output * (1 - squashed * squashed);
    at.store(at.state(at.arrays.memory), grad_memory * forget);
    void* const gates = at.arrays.input_gates;
    at.store(at.gate(gates, 0), grad_memory * candidate * input * (1 - input));
    at.store(at.gate(gates, 1), grad_memory * old_memory * forget * (1 - forget));
    at.store(at.gate(gates, 2), grad_memory * input * (1 - candidate * candidate));
    at.store(at.gate(gates, 3), grad * squashed * output * (1 - output));
    return Floats{};
  }

  static AMPENGINE_INLINE Floats gru_backward(const auto& at, Floats grad) {
    const Floats reset = at.saved(0);
    const Floats update = at.saved(1);
    const Floats candidate = at.saved(2);
    const Floats of_candidate = grad * (1 - update) * (1 - candidate * candidate);
    const Floats of_reset = of_candidate * at.saved(3) * reset * (1 - reset);
    const Floats of_update = grad * (at.saved(4) - candidate) * update * (1 - update);
    const auto store_gates = [&](void* gates, Floats third) {
      at.store(at.gate(gates, 0), of_reset);
      at.store(at.gate(gates, 1), of_update);
      at.store(at.gate(gates, 2), third);
    };
    store_gates(at.arrays.input_gates, of_candidate);
    store_gates(at.arrays.operand, of_candidate * reset);
    return grad * update;
  }
};

}  // namespace ampengine::kernels::cpu
