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

}  // namespace
}  // namespace ampengine::test
