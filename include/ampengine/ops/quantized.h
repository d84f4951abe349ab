#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>

namespace ampengine {

/// A frozen [rows, columns] matrix in 8 or 4 bits. `linear`, `lora_linear`, `embedding` and
/// `linear_cross_entropy` take one in place of a weight. Copies share their memory.
class QuantizedWeight {
 public:
  /// From the `data()` and `columns()` of one that was saved.
  QuantizedWeight(at::Tensor data, std::int64_t columns);

  /// All that it stores, as bytes. Registered as a parameter without a gradient, it follows the
  /// module's `to(device)`, `save_weights` and `load_weights`.
  [[nodiscard]] const at::Tensor& data() const { return data_; }
  [[nodiscard]] std::int64_t rows() const { return data_.size(0); }
  [[nodiscard]] std::int64_t columns() const { return columns_; }
  [[nodiscard]] int bits() const;
  [[nodiscard]] std::size_t nbytes() const { return data_.nbytes(); }

  /// In fp32.
  [[nodiscard]] at::Tensor dequantize() const;
  [[nodiscard]] QuantizedWeight to(c10::Device device) const {
    return {data_.to(device), columns_};
  }

 private:
  at::Tensor data_;
  std::int64_t columns_;
};

/// `weight` is a finite matrix that needs no gradient, and `bits` is 8 or 4. The scales add half a
/// bit to each value. The result is on the weight's device.
QuantizedWeight quantize(const at::Tensor& weight, int bits);

/// `torch::linear` with `weight.dequantize()` in the type of `x`, or in autocast's. No such copy is
/// kept for backward.
at::Tensor linear(const at::Tensor& x, const QuantizedWeight& weight, const at::Tensor& bias = {});

/// `torch::embedding` with `weight.dequantize()`. Only the rows that are looked up are decoded.
at::Tensor embedding(const QuantizedWeight& weight, const at::Tensor& indices);

}  // namespace ampengine
