#include <malloc.h>

#include "support/fixtures.h"

namespace ampengine::test {
namespace {

// In a process of its own, as the setting cannot be undone.
TEST(MemoryDeathTest, FreedTensorsStayInTheHeap) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto free_tensors = [] {
    constexpr std::int64_t kBytes = 24 << 20;
    const bool accepted = keep_freed_memory();
    std::vector<torch::Tensor> tensors(8);
    for (torch::Tensor& tensor : tensors) tensor = torch::empty(kBytes, torch::kUInt8);
    tensors.clear();
    std::_Exit(accepted && mallinfo2().fordblks >= 8 * kBytes ? 0 : 1);
  };
  EXPECT_EXIT(free_tensors(), testing::ExitedWithCode(0), "");
}

// Each such allocation can keep a freed tensor's block from being used again.
TEST(Memory, ScopesSeldomLeaveAnAllocationBehind) {
  const torch::Tensor x = torch::ones(1).requires_grad_();
  int grew = 0;
  for (int step = 0; step < 1000; ++step) {
    const std::size_t before = mallinfo2().uordblks;
    {
      const torch::Tensor outside = x * x;
      const Autocast scope(torch::kCPU, torch::kBFloat16);
      const torch::Tensor inside = x * x;
    }
    grew += mallinfo2().uordblks > before ? 1 : 0;
  }
  EXPECT_LT(grew, 50);
}

}  // namespace
}  // namespace ampengine::test
