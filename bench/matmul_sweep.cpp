// Times many small and odd products in one process, each in turn with its fp32 twin or, in int8,
// with LibTorch's product of operands that are quantized already.
#include <ampengine/amp/autocast.h>
#include <torch/utils.h>

#include "cases.h"
#include "short_times.h"

namespace bench {
namespace {

torch::Tensor draw(std::int64_t rows, std::int64_t columns, bool transposed) {
  const torch::Tensor values = torch::empty({rows * columns}).uniform_(-1, 1);
  return transposed ? values.view({columns, rows}).t() : values.view({rows, columns});
}

}  // namespace

Json matmul_sweep(const Json& spec) {
  Json times = Json::array();
  for (const Json& product : spec.at("products")) {
    const torch::Tensor a = draw(product.at("m"), product.at("k"), product.at("a_transposed"));
    const torch::Tensor b = draw(product.at("k"), product.at("n"), product.at("b_transposed"));
    const torch::Tensor narrow_a = a.to(torch::kBFloat16);
    const torch::Tensor narrow_b = product.at("b_in_fp32") ? b : b.to(torch::kBFloat16);
    const bool int8 = product.value("int8", false);
    const torch::Tensor peer_a = int8 ? (a * 127).to(torch::kInt8) : a;
    const torch::Tensor peer_b = int8 ? (b * 127).to(torch::kInt8) : b;
    const auto ours = [&](int repeats) {
      const ampengine::Autocast scope(
          torch::kCPU, torch::kBFloat16,
          {.matmul_dtype = int8 ? std::optional(torch::kInt8) : std::nullopt});
      return time_of([&] { torch::mm(narrow_a, narrow_b); }, repeats);
    };
    const auto theirs = [&](int repeats) {
      return time_of([&] { int8 ? torch::_int_mm(peer_a, peer_b) : torch::mm(peer_a, peer_b); },
                     repeats);
    };
    times.push_back(best_times(ours, theirs, spec.at("rounds")));
  }
  return {{"microseconds", times}};
}

}  // namespace bench
