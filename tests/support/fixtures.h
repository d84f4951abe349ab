#pragma once

#include <c10/util/env.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ampengine/ampengine.h"
#include "kernels/backend.h"

namespace ampengine::test {

/// A test that runs once for each named set of kernels, and is skipped where they cannot run.
class OnKernels : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  void TearDown() override;

  [[nodiscard]] static torch::Device device() {
    return GetParam().starts_with("cuda") ? torch::Device(torch::kCUDA, 0) : torch::kCPU;
  }
  [[nodiscard]] static torch::Tensor tensor(const std::vector<double>& values,
                                            torch::Dtype dtype = torch::kFloat32) {
    return torch::tensor(values, torch::kFloat64).to(device(), dtype);
  }
  /// A leaf, with a gradient unless `grad` is empty.
  [[nodiscard]] static torch::Tensor parameter(const std::vector<double>& values,
                                               const std::vector<double>& grad = {},
                                               torch::Dtype dtype = torch::kFloat32);

  /// What the library has logged as a warning or an error during this test.
  std::vector<std::string> warnings_;

 private:
  std::unique_ptr<kernels::Backend> backend_;
};

#define AMPENGINE_TEST_ON(suite, ...)                             \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(__VA_ARGS__), \
                           [](const auto& test) { return test.param; })
/// "grid" is the CUDA kernels' code run on the host; "wide" is `kWideVectors`.
#define AMPENGINE_TEST_ON_ALL_KERNELS(suite) \
  AMPENGINE_TEST_ON(suite, "avx512", "wide", "avx2", "portable", "aten", "grid", "cuda")
/// For the layers and the matrix product. "wide_bf16" is `kWideBf16`.
#define AMPENGINE_TEST_ON_CPU_SETS(suite, ...)                                   \
  AMPENGINE_TEST_ON(suite, "avx512_bf16", "wide_bf16", "avx512", "wide", "avx2", \
                    "portable" __VA_OPT__(, ) __VA_ARGS__)
#define AMPENGINE_TEST_ON_DEVICES(suite) AMPENGINE_TEST_ON(suite, "cpu", "cuda")

/// Whether |actual - expected| <= absolute + relative |expected| for every element.
testing::AssertionResult close(const torch::Tensor& actual, const torch::Tensor& expected,
                               double relative, double absolute = 0);
testing::AssertionResult close(const torch::Tensor& actual, const std::vector<double>& expected,
                               double relative = 1e-6);
/// The same type and values, with -0 apart from 0. A NaN is identical to nothing.
testing::AssertionResult identical(const torch::Tensor& actual, const torch::Tensor& expected);
testing::AssertionResult identical(const std::vector<torch::Tensor>& actual,
                                   const std::vector<torch::Tensor>& expected);
testing::AssertionResult identical(const StateDict& actual, const StateDict& expected);

/// While one lives, the stand-in for a GPU lets `step()` wait for the device.
struct StepMayWait {
  StepMayWait() { c10::utils::set_env("AMPENGINE_TEST_MAY_WAIT", "1"); }
  ~StepMayWait() { unsetenv("AMPENGINE_TEST_MAY_WAIT"); }  // NOLINT(concurrency-mt-unsafe)
  StepMayWait(const StepMayWait&) = delete;
  StepMayWait& operator=(const StepMayWait&) = delete;
};

/// Whether `action` throws an `Error` whose message contains `part`.
template <class Error = std::invalid_argument>
testing::AssertionResult throws(const std::function<void()>& action, const std::string& part) {
  try {
    action();
  } catch (const Error& error) {
    if (std::string(error.what()).find(part) != std::string::npos)
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the message was: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

/// Whether tests/cuda/stand_in takes the place of a GPU.
bool on_stand_in();

/// The distance from 1 to the next value of the type.
double epsilon(torch::Dtype dtype);

/// One of a fused optimizer's saved values, by the parameter's number.
torch::Tensor moment(const torch::optim::Optimizer& optimizer, int index,
                     const std::string& name = "exp_avg");
double steps_taken(const torch::optim::Optimizer& optimizer, int index);

/// A copy on the CPU.
torch::Tensor in_fp64(const torch::Tensor& tensor);
std::vector<torch::Tensor> copies(const std::vector<torch::Tensor>& tensors);
std::vector<torch::Tensor> gradients(const std::vector<torch::Tensor>& parameters);

/// 8 inputs, 4 outputs, and the same weights on every call.
torch::nn::Sequential small_mlp(torch::Device device);

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

}  // namespace ampengine::test
