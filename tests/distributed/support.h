#pragma once

#include <c10/util/env.h>

#include "support/fixtures.h"

namespace ampengine::test {

/// A test that ranks_test.py runs in several processes at once. Every rank must reach each
/// collective, so these tests use no ASSERT before one.
class OnRanks : public OnKernels {
 protected:
  static void SetUpTestSuite() {
    static const bool started = [] {
      const auto setting = [](const char* name, int otherwise) {
        return std::stoi(c10::utils::get_env(name).value_or(std::to_string(otherwise)));
      };
      init_distributed({.timeout = std::chrono::seconds(setting("TEST_TIMEOUT", 60)),
                        .pipeline_size = setting("TEST_PIPELINE", 1),
                        .tensor_size = setting("TEST_TENSOR", 1)});
      return get_world_size() > 1;
    }();
    ASSERT_TRUE(started) << "ranks_test.py runs these tests";
  }

  const int rank_ = get_rank();
  const int size_ = get_world_size();
};

struct Parameters : torch::nn::Module {
  explicit Parameters(const std::vector<torch::Tensor>& values) {
    for (const torch::Tensor& value : values)
      p.push_back(register_parameter("p" + std::to_string(p.size()), value));
  }
  std::vector<torch::Tensor> p;
};

/// Plain descent at rate 1, so that each update subtracts the gradient.
inline std::shared_ptr<torch::optim::SGD> descent(const std::vector<torch::Tensor>& parameters) {
  return std::make_shared<torch::optim::SGD>(parameters, 1);
}

}  // namespace ampengine::test
