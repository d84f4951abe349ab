#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <optional>
#include <string>

namespace ampengine {

/// A line for people, naming the code that training on `device` in `dtype` will run, such as
/// "optimizer AVX2, matmuls AVX2 (16-bit operands, int16 arithmetic), attention AVX2".
std::string describe_kernels(c10::Device device, c10::ScalarType dtype = c10::kFloat,
                             std::optional<c10::ScalarType> matmul_dtype = std::nullopt);

}  // namespace ampengine
