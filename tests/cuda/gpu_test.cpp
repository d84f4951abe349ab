// Streams, devices, waiting, and the choice of attention.
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/Sleep.h>
#include <ATen/record_function.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>
#include <dlfcn.h>

#include <filesystem>
#include <set>

#include "cuda/support.h"
#include "hooks/write_watch.h"
#include "runtime/devices.h"
#include "runtime/gemm.h"

namespace ampengine::test {
namespace {

class Gpu : public OnGpu {};
AMPENGINE_TEST_ON(Gpu, "cuda");

TEST_P(Gpu, AProductOfBf16IsAddedToFp32Unrounded) {
  const torch::Tensor a = torch::randn({24, 600}, device()).to(torch::kBFloat16);
  const torch::Tensor b = torch::randn({600, 40}, device()).to(torch::kBFloat16);
  const torch::Tensor product = in_fp64(a).mm(in_fp64(b));
  const torch::Tensor sums = torch::full({40, 24}, kNaN, device()).t();
  detail::gemm({.a = a, .b = b, .dtype = torch::kBFloat16}, sums);
  detail::gemm({.a = a, .b = b, .dtype = torch::kBFloat16, .addend = sums, .alpha = 2}, sums);
  EXPECT_TRUE(close(sums, 3 * product, 0, 2e-3));  // bf16 would be off by 0.25
}

// It needs no GPU. A toolkit that the loader knows would hide the fault from a test that compiles.
TEST(Nvrtc, TheWheelsBuiltinsAreLoaded) {
  Dl_info cublas{};
  dladdr(dlsym(RTLD_DEFAULT, "cublasLtMatmul"), &cublas);
  const std::filesystem::path folder =
      std::filesystem::path(cublas.dli_fname != nullptr ? cublas.dli_fname : "/").parent_path();
  if (folder.native().find("/nvidia/") == std::string::npos)
    GTEST_SKIP() << "this LibTorch is not the wheel's";
  int loaded = 0;
  for (const auto& file : std::filesystem::recursive_directory_iterator(folder / "../..")) {
    if (file.path().filename().native().starts_with("libnvrtc-builtins.so"))
      loaded += dlopen(file.path().c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr ? 1 : 0;
  }
  EXPECT_EQ(loaded, 1);
}

// Data parallelism watches each rank's gradients from backward until the step.
TEST_P(Gpu, RecordStreamWorksOnAWatchedTensorAndIsNoWrite) {
  if (c10::utils::has_env("PYTORCH_NO_CUDA_MEMORY_CACHING")) GTEST_SKIP() << "no cache of blocks";
  const c10::cuda::CUDAStream side = c10::cuda::getStreamFromPool();
  torch::Tensor grad = torch::zeros({(1 << 22) + 7}, device());
  const void* address = grad.const_data_ptr();
  {
    const detail::WriteWatch watch(grad);
    grad.record_stream(side);
    EXPECT_FALSE(watch.differs_from(grad));
    EXPECT_EQ(grad.const_data_ptr(), address);
    grad.data().fill_(1);
    EXPECT_TRUE(watch.differs_from(grad));
  }
  {
    const c10::cuda::CUDAStreamGuard guard(side);
    at::cuda::sleep(kLongSleep);
  }
  grad.reset();
  EXPECT_NE(torch::empty({(1 << 22) + 7}, device()).const_data_ptr(), address);
  side.synchronize();
}

TEST_P(Gpu, KernelsRunOnTheCurrentStream) {
  const torch::Tensor weight = parameter({0}, {0});
  FusedAdam adam({weight}, {.lr = 0});
  AMPOptimizer optimizer(adam, std::nullopt);
  optimizer.step();
  weight.grad().fill_(0);
  torch::cuda::synchronize();

  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  at::cuda::sleep(kLongSleep);
  weight.grad().fill_(2);  // a kernel on any other stream would still see 0
  EXPECT_EQ(optimizer.step().grad_norm(), 2);
  EXPECT_TRUE(close(moment(adam, 0), {0.2}));
}

TEST_P(Gpu, KernelsRunOnTheTensorsDevice) {
  if (torch::cuda::device_count() < 2) GTEST_SKIP() << "needs two GPUs";
  const torch::Tensor far = torch::zeros(1, torch::Device(torch::kCUDA, 1));
  far.mutable_grad() = torch::full_like(far, 4);
  FusedAdam adam({far, parameter({0}, {3})});
  EXPECT_EQ(AMPOptimizer(adam, std::nullopt, {.max_norm = 1}).step().grad_norm(), 5);
  EXPECT_TRUE(close(moment(adam, 0), {0.08}));
  EXPECT_TRUE(close(moment(adam, 1), {0.06}));
}

TEST_P(Gpu, OneStepCoversCpuAndGpuTensors) {
  const torch::Tensor host = torch::zeros(1);
  host.mutable_grad() = torch::full_like(host, 4);
  FusedAdam adam({host, parameter({0}, {3})});
  AMPOptimizer optimizer(adam, std::nullopt, {.max_norm = 1});
  EXPECT_EQ(optimizer.step().grad_norm(), 5);
  host.grad().fill_(kNaN);
  EXPECT_TRUE(optimizer.step().skipped());
  EXPECT_TRUE(close(moment(adam, 0), {0.08}));
  EXPECT_TRUE(close(moment(adam, 1), {0.06}));
}

TEST_P(Gpu, AFusedStepNeverWaits) {
  for (const char* name : kNames) {
    const torch::Tensor weight = row();
    AMPOptimizer optimizer(named(name, weight), torch::kFloat16, {.max_norm = 1});
    optimizer.set_schedule(cosine_schedule(2, 10));
    const auto run_behind_a_sleep = [&] {
      at::cuda::sleep(kLongSleep);
      c10::Event slept(torch::kCUDA);
      slept.record(c10::cuda::getCurrentCUDAStream());
      for (const double factor : {1.0, kInf, 1.0}) {
        optimizer.zero_grad();
        optimizer.backward(weight.sum() * factor);
        optimizer.step();
      }
      const bool waited = slept.query();
      torch::cuda::synchronize();
      return waited;
    };
    run_behind_a_sleep();  // CUDA may wait while it loads kernels and allocates
    run_behind_a_sleep();
    EXPECT_FALSE(run_behind_a_sleep()) << name;
  }
}

TEST_P(Gpu, CausalAttentionIsFlashAttentionAtEveryLength) {
  if (at::cuda::getCurrentDeviceProperties()->major < 8) GTEST_SKIP() << "needs sm_80";
  static std::set<std::string> seen;
  const at::CallbackHandle watch = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        if (std::string_view(call.name()).starts_with("aten::_scaled_dot"))
          seen.insert(call.name());
        return nullptr;
      }));
  const auto stop = c10::make_scope_exit([&] { at::removeCallback(watch); });
  for (const std::int64_t time : {1, 2, 37, 128}) {
    const torch::Tensor exact =
        torch::randn({3, 2, 2, time, 64}).to(torch::kBFloat16).to(torch::kFloat64).requires_grad_();
    const torch::Tensor expected =
        at::scaled_dot_product_attention(exact[0], exact[1], exact[2], {}, 0, true);
    expected.sum().backward();

    seen.clear();
    const torch::Tensor qkv = exact.detach().to(device(), torch::kFloat32).requires_grad_();
    const torch::Tensor mixed = [&] {
      const Autocast autocast(device(), torch::kBFloat16);
      return causal_attention(qkv[0], qkv[1], qkv[2]);
    }();
    EXPECT_EQ(seen, std::set<std::string>{"aten::_scaled_dot_product_flash_attention"}) << time;
    mixed.sum().backward();
    // The softmax's weights and the results are each rounded to bf16, and values reach about 4.
    EXPECT_TRUE(close(mixed, expected, 0x1p-7, 0x1p-6)) << time;
    EXPECT_TRUE(close(qkv.grad(), exact.grad(), 0x1p-6, 0x1p-4)) << time;
  }
}

/// Faults that the stand-in must notice. A GPU would not.
class PlantedFault : public OnGpu {
 protected:
  void SetUp() override {
    OnGpu::SetUp();
    if (!on_stand_in()) GTEST_SKIP() << "only for the stand-in";
  }
};
AMPENGINE_TEST_ON(PlantedFault, "cuda");

TEST_P(PlantedFault, ALaunchOnTheWrongStream) {
  const auto launch_on_the_default_stream = [] {
    const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
    detail::backend_for(device())->decide({}, c10::cuda::getDefaultCUDAStream().stream());
  };
  EXPECT_TRUE(throws<c10::Error>(launch_on_the_default_stream, "another stream"));
}

TEST_P(PlantedFault, AWaitInsideTheStep) {
  const torch::Tensor weight = row({3, 4});
  const auto adam = named("adam", weight);
  const auto wait = [](const at::RecordFunction& /*call*/) -> std::unique_ptr<at::ObserverContext> {
    const at::DisableRecordFunctionGuard once;
    torch::ones({}, device()).item<float>();
    return nullptr;
  };
  const auto remove =
      c10::make_scope_exit([handle = at::addThreadLocalCallback(at::RecordFunctionCallback(wait))] {
        at::removeCallback(handle);
      });
  EXPECT_TRUE(throws<c10::Error>([&] { GradScaler().step(adam); }, "waited for the device"));
}

TEST_P(PlantedFault, AReadWithoutAWait) {
  const torch::Tensor copy = torch::zeros(1, torch::TensorOptions().pinned_memory(true));
  copy.copy_(tensor({5}), /*non_blocking=*/true);
  EXPECT_EQ(copy.item<float>(), 0);
  torch::cuda::synchronize();
  EXPECT_EQ(copy.item<float>(), 5);
}

}  // namespace
}  // namespace ampengine::test
