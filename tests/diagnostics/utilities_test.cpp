#include <malloc.h>

#include <thread>

#include "diagnostics/host_memory.h"
#include "diagnostics/recording.h"
#include "io/support.h"

namespace ampengine::test {
namespace {

using std::logic_error;
using torch::Tensor;

constexpr std::int64_t kMiB = std::int64_t{1} << 20U;

class Utilities : public WithFiles {
 protected:
  static Tensor mebibytes(std::int64_t count) {
    return torch::empty({count * kMiB}, torch::dtype(torch::kUInt8).device(device()));
  }
  void put(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((folder_ / name).parent_path());
    std::ofstream(folder_ / name) << text << '\n';
  }
};
AMPENGINE_TEST_ON_DEVICES(Utilities);

TEST_P(Utilities, DevicesAndTheirMemory) {
  EXPECT_EQ(get_current_device().is_cuda(), torch::cuda::is_available());
  std::vector modules = {small_mlp(torch::kCPU), small_mlp(torch::kCPU)};
  EXPECT_EQ(set_to_cuda(modules)[1]->parameters()[0].device(), get_current_device());
  EXPECT_EQ(set_to_cuda(std::vector{torch::ones(1)})[0].device(), get_current_device());
  synchronize();
  empty_cache();

  malloc_trim(0);  // or the block could be memory that is already resident
  const std::int64_t before = device_memory_used(device());
  const Tensor block = mebibytes(64).fill_(1);
  EXPECT_NEAR(static_cast<double>(device_memory_used(device()) - before) / kMiB, 64, 4);
  const std::int64_t capacity = device_memory_capacity(device());
  EXPECT_GT(capacity, before);
  set_process_memory_fraction(0.5);
  EXPECT_NEAR(static_cast<double>(device_memory_capacity(device())) / static_cast<double>(capacity),
              device().is_cuda() ? 0.5 : 1, 1e-3);
  set_process_memory_fraction(1);
  EXPECT_TRUE(throws([] { set_process_memory_fraction(1.5); }, "ratio is 1.5"));
  EXPECT_TRUE(
      throws([] { device_memory_used(torch::Device("cuda:99")); }, "the device is cuda:99"));

  std::string line;
  report_memory_usage(
      "after {} loading", [&](LogLevel /*level*/, const std::string& text) { line = text; }, true);
  EXPECT_TRUE(line.starts_with("after {} loading:") &&
              line.find("the CPU holds") != std::string::npos)
      << line;
}

TEST_P(Utilities, ContainerLimitsOfBothVersionsCount) {
  put("proc/meminfo", "MemFree: 1 kB\nMemTotal:    1000 kB");
  EXPECT_EQ(detail::host_memory_limit(folder_), 1024000);
  put("proc/self/cgroup", "0::/pod/job");
  put("sys/fs/cgroup/pod/job/memory.max", "max");
  EXPECT_EQ(detail::host_memory_limit(folder_), 1024000);
  put("sys/fs/cgroup/pod/memory.max", "5000");
  EXPECT_EQ(detail::host_memory_limit(folder_), 5000);

  put("proc/self/cgroup", "5:cpu:/other\n4:blkio,memory:/docker/not-mounted\n0::/");
  put("sys/fs/cgroup/memory/other/memory.limit_in_bytes", "1");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712");
  EXPECT_EQ(detail::host_memory_limit(folder_), 1024000);
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "7000");
  EXPECT_EQ(detail::host_memory_limit(folder_), 7000);
}

TEST_P(Utilities, Timers) {
  Timer timer;
  EXPECT_TRUE(throws<logic_error>([&] { timer.stop(); }, "call start() first"));
  timer.start();
  std::this_thread::sleep_for(std::chrono::milliseconds(2));
  EXPECT_TRUE(
      throws<logic_error>([&] { static_cast<void>(timer.get_elapsed_time()); }, "is running"));
  const double lap = timer.lap();
  const double first = timer.stop(true);
  EXPECT_TRUE(lap >= 0.002 && first >= lap);
  timer.start();
  timer.stop();
  {
    const TimerScope scope(timer);
  }
  EXPECT_EQ(timer.get_history_sum(), first + timer.get_elapsed_time());
  EXPECT_EQ(timer.get_history_mean(), timer.get_history_sum() / 2);

  MultiTimer timers(false);
  {
    const TimerScope scope(timers, "a");
  }
  EXPECT_EQ(timers.stop("a"), 0);
  EXPECT_TRUE(throws([&] { timers.get_timer("a"); }, "no timer \"a\""));
  timers.set_status(true);
  for (const char* name : {"a", "b"}) const TimerScope scope(timers, name);
  timers.reset("a");
  EXPECT_TRUE(!timers.get_timer("a").has_history() && timers.get_timer("b").has_history());
  timers.reset();
  EXPECT_TRUE(throws<logic_error>(
      [&] { static_cast<void>(timers.get_timer("b").get_history_mean()); }, "is empty"));
}

TEST_P(Utilities, MonitorsSeeAShortPeakOnAnyThread) {
  MemoryMonitor outer(device());
  MemoryMonitor inner(device());
  EXPECT_TRUE(throws<logic_error>([&] { outer.finish(); }, "before start()"));
  outer.start();
  Tensor kept = mebibytes(8);
  inner.start();
  std::thread([] { mebibytes(64); }).join();
  kept.reset();
  kept = mebibytes(60);
  EXPECT_EQ(inner.finish(), 64 * kMiB);
  EXPECT_EQ(outer.finish(), 72 * kMiB);
}

TEST_P(Utilities, TheDetectorNamesWhatItCanAndCountsSharedMemoryOnce) {
  torch::nn::Module net;
  const Tensor weight = net.register_parameter("weight", torch::ones({4, 8}, device()));
  net.register_buffer("view", weight.detach()[1]);
  TensorDetector detector(net);
  const auto lines = [&] { return c10::Join("\n", detector.detect()); };
  EXPECT_EQ(lines(), c10::str("+ 128 B on ", device(), ": weight, Float [4, 8]"));

  mebibytes(1);
  Tensor leak = mebibytes(64).narrow(0, 5, 1);
  weight.mutable_grad() = torch::empty_like(weight);
  EXPECT_EQ(lines(), c10::str("+ 64.0 MiB on ", device(), "\n+ 128 B on ", device(),
                              ": weight.grad, Float [4, 8]"));
  EXPECT_EQ(lines(), "");
  leak.reset();
  EXPECT_EQ(lines(), c10::str("- 64.0 MiB on ", device()));
}

TEST_P(Utilities, TheProfilerHasPhasesCopiesAndATrace) {
  const auto net = small_mlp(device());
  auto [model, optimizer, criterion] = initialize(
      net, get_optimizer("adam", net->parameters(), 0.1), torch::nn::MSELoss(), torch::kBFloat16);
  std::string table;
  Profiler profiler({.trace = file_,
                     .logger = [&](LogLevel /*level*/, const std::string& text) { table = text; }});
  EXPECT_TRUE(throws<logic_error>([] { const Profiler second; }, "another profiler"));
  const Tensor x = torch::ones({2, 8}, device());
  for (int step = 0; step < 3; ++step) {
    optimizer.backward(model(x).sum());
    optimizer.step();
  }
  {
    const ProfileScope scope("my \"big\" \\ block\n");
    mebibytes(64).cpu().to(device());
  }
  const Profile profile = profiler.finish();
  for (const char* phase : {"forward", "backward", "step"})
    EXPECT_EQ(profile.phases.at(phase).count, 3);
  EXPECT_EQ(profile.phases.at("my \"big\" \\ block\n").peak_bytes,
            (device().is_cuda() ? 128 : 64) * kMiB);
  EXPECT_NE(table.find("backward"), std::string::npos);
  EXPECT_NE(contents().find("\"aten::addmm\""), std::string::npos);
  std::ifstream trace(file_);
  // This also shows that the trace is valid JSON. Only a real GPU's driver reports copies.
  EXPECT_EQ(detail::copies_in_trace(trace).size(), device().is_cuda() && !on_stand_in() ? 2 : 0);
  for (const auto& [direction, copies] : profile.copies)
    EXPECT_NEAR(copies.bytes / kMiB, 64, 0.1) << direction;
  EXPECT_TRUE(throws<std::runtime_error>(
      [&] { const Profiler lost({.trace = folder_ / "no/trace"}); }, "cannot write"));
}

TEST(Trace, CopiesAreSummedByDirection) {
  std::istringstream trace(R"json({"deviceProperties": [{"id": 0}], "traceEvents": [
    {"cat": "gpu_memcpy", "name": "Memcpy HtoD (Pinned -> Device)", "dur": 1.5, "args": {"bytes": 1000}},
    {"cat": "gpu_memcpy", "name": "Memcpy HtoD (Pageable -> Device)", "dur": 2.5, "args": {"bytes": 3000}},
    {"cat": "gpu_memcpy", "name": "Memcpy DtoD (Device -> Device)", "dur": 1, "args": {"bytes": 7}},
    {"cat": "user_annotation", "name": "DtoH"}]})json");
  const auto copies = detail::copies_in_trace(trace);
  ASSERT_EQ(copies.size(), 1);
  EXPECT_EQ(copies.at("host to device").count, 2);
  EXPECT_DOUBLE_EQ(copies.at("host to device").bytes_per_second(), 1e9);
}

}  // namespace
}  // namespace ampengine::test
