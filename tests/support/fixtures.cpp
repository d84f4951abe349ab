#include "support/fixtures.h"

#include <c10/util/env.h>

#include <map>

#include "kernels/cpu/backend.h"
#include "optim/optimizer_state.h"
#include "runtime/devices.h"
#include "support/host_grid.h"
#include "support/wide_vectors.h"

namespace ampengine::test {

void OnKernels::SetUp() {
  torch::manual_seed(1);
  set_logger([this](LogLevel level, const std::string& text) {
    if (level >= LogLevel::kWarning) warnings_.push_back(text);
  });
  const std::map<std::string, std::string> simd = {{"avx512_bf16", "AVX-512 BF16"},
                                                   {"wide_bf16", "wide bf16"},
                                                   {"avx512_vnni", "AVX-512 VNNI"},
                                                   {"avx512", "AVX-512"},
                                                   {"wide", "wide"},
                                                   {"avx_vnni", "AVX-VNNI"},
                                                   {"avx2", "AVX2"},
                                                   {"portable", "portable"}};
  const std::string& name = GetParam();
  if (device().is_cuda()) {
    if (torch::cuda::is_available() && detail::backend_for(device()) != nullptr) {
      at::globalContext().setAllowTF32CuDNN(false);
      return;
    }
    ASSERT_FALSE(c10::utils::has_env("AMPENGINE_REQUIRE_GPU")) << "no GPU, or no CUDA kernels";
    GTEST_SKIP() << "no GPU";
  }
  if (name == "aten") detail::override_cpu_backend(nullptr);
  if (name == "grid") detail::override_cpu_backend(&host_grid_backend());
  if (!simd.contains(name)) return;
  auto sets = kernels::cpu::supported_instruction_sets();
  sets.insert(sets.end(), {&kWideVectors, &kWideBf16});
  for (const auto* set : sets) {
    if (set->name != simd.at(name)) continue;
    backend_ = std::make_unique<kernels::cpu::CpuBackend>(*set, detail::libtorch_threads());
    detail::override_cpu_backend(backend_.get(), set);
    return;
  }
  GTEST_SKIP() << "this processor has no " << simd.at(name);
}

void OnKernels::TearDown() {
  detail::override_cpu_backend(std::nullopt);
  set_logger(nullptr);
}

torch::Tensor OnKernels::parameter(const std::vector<double>& values,
                                   const std::vector<double>& grad, torch::Dtype dtype) {
  torch::Tensor leaf = tensor(values, dtype).requires_grad_();
  if (!grad.empty()) leaf.mutable_grad() = tensor(grad, dtype);
  return leaf;
}

testing::AssertionResult close(const torch::Tensor& actual, const torch::Tensor& expected,
                               double relative, double absolute) {
  if (!actual.defined() || !expected.defined()) return testing::AssertionFailure() << "undefined";
  if (actual.sizes() != expected.sizes()) {
    return testing::AssertionFailure() << c10::str(actual.sizes(), " is not ", expected.sizes());
  }
  const torch::Tensor got = actual.detach().to(torch::kCPU, torch::kFloat64).flatten();
  const torch::Tensor want = expected.detach().to(torch::kCPU, torch::kFloat64).flatten();
  const torch::Tensor wrong = ~torch::isclose(got, want, relative, absolute);
  if (!wrong.any().item<bool>()) return testing::AssertionSuccess();
  const auto first = wrong.nonzero()[0].item<std::int64_t>();
  return testing::AssertionFailure()
         << wrong.sum().item<std::int64_t>() << " of " << got.numel() << " differ; element "
         << first << " is " << got[first].item<double>() << ", not " << want[first].item<double>();
}

testing::AssertionResult close(const torch::Tensor& actual, const std::vector<double>& expected,
                               double relative) {
  return close(actual.flatten(), torch::tensor(expected, torch::kFloat64), relative);
}

testing::AssertionResult identical(const torch::Tensor& actual, const torch::Tensor& expected) {
  if (actual.defined() && expected.defined() && actual.dtype() != expected.dtype()) {
    return testing::AssertionFailure() << c10::str(actual.dtype(), " is not ", expected.dtype());
  }
  if (auto result = close(actual, expected, 0); !result) return result;
  const auto signs = [](const torch::Tensor& x) { return in_fp64(x).signbit(); };
  if (!signs(actual).equal(signs(expected)))
    return testing::AssertionFailure() << "a zero has the other sign";
  return testing::AssertionSuccess();
}

testing::AssertionResult identical(const std::vector<torch::Tensor>& actual,
                                   const std::vector<torch::Tensor>& expected) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "the counts differ";
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (auto result = identical(actual[i], expected[i]); !result)
      return result << " in tensor " << i;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult identical(const StateDict& actual, const StateDict& expected) {
  if (actual.scalars != expected.scalars || actual.tensors.size() != expected.tensors.size()) {
    return testing::AssertionFailure() << "the scalars or the names differ";
  }
  for (const auto& [name, tensor] : expected.tensors) {
    if (auto result = identical(actual.tensors.at(name), tensor); !result)
      return result << " in " << name;
  }
  return testing::AssertionSuccess();
}

bool on_stand_in() {
  return torch::cuda::is_available() &&
         describe_kernels(torch::kCUDA, torch::kFloat32).find("stand-in") != std::string::npos;
}

double epsilon(torch::Dtype dtype) {
  if (dtype == torch::kFloat16) return 0x1p-10;
  if (dtype == torch::kBFloat16) return 0x1p-7;
  return dtype == torch::kFloat32 ? 0x1p-23 : 0x1p-52;
}

torch::Tensor moment(const torch::optim::Optimizer& optimizer, int index, const std::string& name) {
  return detail::optimizer_state(optimizer).tensors.at(c10::str("state.", index, ".", name));
}

double steps_taken(const torch::optim::Optimizer& optimizer, int index) {
  return detail::optimizer_state(optimizer).scalars.at(c10::str("state.", index, ".step"));
}

torch::Tensor in_fp64(const torch::Tensor& tensor) {
  return tensor.detach().to(torch::kCPU, torch::kFloat64, false, true);
}

std::vector<torch::Tensor> copies(const std::vector<torch::Tensor>& tensors) {
  return c10::fmap(tensors, [](const torch::Tensor& tensor) { return tensor.detach().clone(); });
}

std::vector<torch::Tensor> gradients(const std::vector<torch::Tensor>& parameters) {
  return c10::fmap(parameters, [](const torch::Tensor& tensor) { return tensor.grad().clone(); });
}

torch::nn::Sequential small_mlp(torch::Device device) {
  torch::manual_seed(7);
  torch::nn::Sequential net;
  net->push_back(torch::nn::Linear(8, 33));
  net->push_back(torch::nn::Tanh());
  net->push_back(torch::nn::Linear(33, 4));
  net->to(device);
  return net;
}

}  // namespace ampengine::test
