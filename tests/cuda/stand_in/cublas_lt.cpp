// cuBLASLt's matmul with a GELU epilogue, as its manual describes it. The descriptors are the real
// library's, which needs no GPU for them, so it checks each attribute's name and size.
#if __has_include(<cublasLt.h>)
#include <c10/util/BFloat16.h>
#include <c10/util/Exception.h>
#include <c10/util/Half.h>
#include <cublasLt.h>

#include <cmath>
#include <numbers>

#include "cuda/stand_in/device.h"

#pragma weak cublasLtMatmulDescGetAttribute
#pragma weak cublasLtMatrixLayoutGetAttribute

namespace stand_in {
namespace {

template <class T, class Get, class Descriptor, class Name>
T attribute(Get* get, Descriptor descriptor, Name name) {
  T value{};
  std::size_t written = 0;
  TORCH_CHECK(get(descriptor, name, static_cast<void*>(&value), sizeof(value), &written) ==
              CUBLAS_STATUS_SUCCESS);
  return value;
}

struct ColumnMajor {
  ColumnMajor(const void* address, cublasLtMatrixLayout_t layout)
      : data(const_cast<void*>(address)),
        type(attribute<cudaDataType>(cublasLtMatrixLayoutGetAttribute, layout,
                                     CUBLASLT_MATRIX_LAYOUT_TYPE)),
        rows(size(layout, CUBLASLT_MATRIX_LAYOUT_ROWS)),
        columns(size(layout, CUBLASLT_MATRIX_LAYOUT_COLS)),
        pitch(size(layout, CUBLASLT_MATRIX_LAYOUT_LD)) {}

  static std::int64_t size(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name) {
    return attribute<std::int64_t>(cublasLtMatrixLayoutGetAttribute, layout, name);
  }
  template <class T>
  [[nodiscard]] T& at(std::int64_t row, std::int64_t column) const {
    return static_cast<T*>(data)[row + column * pitch];
  }

  void* data;
  cudaDataType type;
  std::int64_t rows, columns, pitch;
};

/// d = gelu(a^T b + bias), and `aux` gets GELU's input.
struct GeluMatmul {
  template <class T>
  void run() const {
    for (std::int64_t i = 0; i < d.rows; ++i) {
      for (std::int64_t j = 0; j < d.columns; ++j) {
        double x = bias != nullptr ? static_cast<float>(static_cast<const T*>(bias)[i]) : 0;
        for (std::int64_t k = 0; k < a.rows; ++k)
          x += static_cast<float>(a.at<T>(k, i)) * static_cast<float>(b.at<T>(k, j));
        if (aux.data != nullptr) aux.at<T>(i, j) = static_cast<float>(x);
        const double inner = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
        d.at<T>(i, j) = static_cast<float>(x / 2 * (1 + std::tanh(inner)));
      }
    }
  }

  ColumnMajor a, b, d, aux;
  const void* bias;
};

}  // namespace
}  // namespace stand_in

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  *handle = reinterpret_cast<cublasLtHandle_t>(&stand_in::Device::get());
  return CUBLAS_STATUS_SUCCESS;
}

/// It finds no kernel for a single row, so that the tests also reach the way around it.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t /*operation*/, cublasLtMatrixLayout_t /*a*/,
    cublasLtMatrixLayout_t /*b*/, cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t /*preference*/, int /*wanted*/,
    cublasLtMatmulHeuristicResult_t results[], int* found) {
  results[0] = {};
  *found = stand_in::ColumnMajor(nullptr, d).columns > 1 ? 1 : 0;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* /*c*/, cublasLtMatrixLayout_t /*c_layout*/, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* /*algo*/,
                              void* /*workspace*/, std::size_t /*workspace_bytes*/,
                              cudaStream_t stream) {
  const auto read = [&]<class T>(cublasLtMatmulDescAttributes_t name, T /*of_this_type*/) {
    return stand_in::attribute<T>(cublasLtMatmulDescGetAttribute, operation, name);
  };
  constexpr void* kNull = nullptr;
  const unsigned epilogue = read(CUBLASLT_MATMUL_DESC_EPILOGUE, 0U);
  const auto has = [&](unsigned bits) { return (epilogue & bits) == bits; };
  stand_in::GeluMatmul matmul{
      .a = {a, a_layout},
      .b = {b, b_layout},
      .d = {d, d_layout},
      .aux = {has(CUBLASLT_EPILOGUE_GELU_AUX)
                  ? read(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, kNull)
                  : kNull,
              d_layout},
      .bias = has(CUBLASLT_EPILOGUE_BIAS) ? read(CUBLASLT_MATMUL_DESC_BIAS_POINTER, kNull) : kNull};
  matmul.aux.pitch = read(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, std::int64_t{0});
  if (!has(CUBLASLT_EPILOGUE_GELU) || *static_cast<const float*>(alpha) != 1 ||
      *static_cast<const float*>(beta) != 0 ||
      read(CUBLASLT_MATMUL_DESC_TRANSA, 0) != CUBLAS_OP_T ||
      read(CUBLASLT_MATMUL_DESC_TRANSB, 0) != CUBLAS_OP_N) {
    return CUBLAS_STATUS_INTERNAL_ERROR;  // "not supported" would only make the library go around
                                          // it
  }
  if (matmul.a.rows != matmul.b.rows || matmul.a.columns != matmul.d.rows ||
      matmul.b.columns != matmul.d.columns ||
      (matmul.aux.data != nullptr &&
       (matmul.aux.pitch % 8 != 0 || matmul.aux.pitch < matmul.d.rows))) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  stand_in::Locked()->enqueue(stream, [=] {
    stand_in::Device::get().memory.while_open([&] {
      matmul.d.type == CUDA_R_16F ? matmul.run<c10::Half>() : matmul.run<c10::BFloat16>();
    });
  });
  return CUBLAS_STATUS_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
#endif
