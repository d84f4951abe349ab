// Times many small and odd products in one process, each in turn with its fp32 twin or, in int8,
// with LibTorch's product of operands that are quantized already.
#include <ampengine/amp/autocast.h>
#include <torch/utils.h>

#include <algorithm>
#include <chrono>

#include "cases.h"

namespace bench {
namespace {

/// The mean time of a call, in microseconds.
double time_of(const std::function<void()>& work, int repeats) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < repeats; ++i) work();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
             .count() /
         repeats;
}

torch::Tensor draw(std::int64_t rows, std::int64_t columns, bool transposed) {
  const torch::Tensor values = torch::empty({rows * columns}).uniform_(-1, 1);
  return transposed ? values.view({columns, rows}).t() : values.view({rows, columns});
}

}  // namespace

Json matmul_sweep(const Json& spec) {
  constexpr double kSampleMicroseconds = 1000;
  const int rounds = spec.at("rounds");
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
    const int repeats = 1 + static_cast<int>(kSampleMicroseconds / std::max(ours(1), theirs(1)));
    double best[2] = {HUGE_VAL, HUGE_VAL};
    for (int round = 0; round < rounds; ++round) {
      best[0] = std::min(best[0], ours(repeats));
      best[1] = std::min(best[1], theirs(repeats));
    }
    times.push_back({{"ours", best[0]}, {"peer", best[1]}});
  }
  return {{"microseconds", times}};
}

}  // namespace bench
