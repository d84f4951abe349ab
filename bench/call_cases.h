// Each public call beside the plain LibTorch way to the same result, on a small and a large input.
#pragma once

#include <torch/types.h>

#include <functional>
#include <string>
#include <vector>

namespace bench {

struct CallPair {
  std::function<void()> ours;
  std::function<void()> plain;
};

struct CallCase {
  std::string name;
  /// A layer's input is (4 x width, width), and a model has 8 layers of that width.
  std::function<CallPair(std::int64_t width)> make;
};

std::vector<CallCase> layer_calls();

}  // namespace bench
