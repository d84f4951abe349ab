// The chunk plan behind `multi_tensor_apply`.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

namespace ampengine::detail {

struct ApplyList {
  const std::vector<at::Tensor>* tensors;
  c10::ScalarType type;
  bool written;
};

/// In the memory of the tensors' device. A chunk has a row: its length, then its address in each
/// list.
struct ApplyTable {
  const std::int64_t* rows;
  std::int64_t chunk_count;
};

struct ApplyKernels {
  std::function<void(const ApplyTable&, std::int64_t chunk)> on_cpu;
  /// Takes a `cudaStream_t`, and returns an error's text or null. Empty outside a .cu file.
  std::function<const char*(const ApplyTable&, void* stream)> on_cuda;
};

void apply_to_lists(const std::vector<ApplyList>& lists, const ApplyKernels& user);

/// The elements `first`, `first + stride` and so on of one chunk.
template <class... Types, class Function, std::size_t... List>
C10_HOST_DEVICE void apply_to_chunk(const Function& function, const ApplyTable& table,
                                    std::int64_t chunk, int first, int stride,
                                    std::index_sequence<List...> /*lists*/) {
  const std::int64_t* row = table.rows + chunk * (1 + static_cast<std::int64_t>(sizeof...(Types)));
  const auto length = static_cast<int>(row[0]);
  const std::int64_t addresses[] = {row[1 + List]...};
  // The table holds addresses as integers, beside the length.
  for (int i = first; i < length; i += stride)
    function(reinterpret_cast<Types*>(addresses[List])[i]...);  // NOLINT(*-no-int-to-ptr)
}

#ifdef __CUDACC__
inline constexpr int kApplyThreads = 256;

/// A block for each chunk.
template <class Function, class... Types>
__global__ void __launch_bounds__(kApplyThreads)
    apply_kernel(const Function function, const ApplyTable table) {
  apply_to_chunk<Types...>(function, table, blockIdx.x, static_cast<int>(threadIdx.x),
                           kApplyThreads, std::index_sequence_for<Types...>());
}
#endif

}  // namespace ampengine::detail
