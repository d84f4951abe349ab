#include <gtest/gtest.h>

int main(int argc, char** argv) {
  constexpr int kAllSkipped = 77;  // ctest's SKIP_RETURN_CODE
  testing::InitGoogleTest(&argc, argv);
  if (RUN_ALL_TESTS() != 0) return 1;
  const testing::UnitTest& tests = *testing::UnitTest::GetInstance();
  return tests.skipped_test_count() > 0 && tests.successful_test_count() == 0 ? kAllSkipped : 0;
}
