// Most tests never reach a choice that AMPENGINE_CPU_16BIT changes. The run in the processor's own
// mode lists those that do, in the file AMPENGINE_TEST_MODE_USERS, as a flag for the forced runs.
#include <c10/util/env.h>
#include <gtest/gtest.h>

#include <fstream>

#include "runtime/devices.h"

namespace {

class ModeUsers final : public testing::EmptyTestEventListener {
 public:
  void OnTestStart(const testing::TestInfo& /*test*/) override {
    ampengine::detail::take_use_of_16_bit_mode();
  }

  void OnTestEnd(const testing::TestInfo& test) override {
    // A death test does its work in another process.
    const std::string name = std::string(test.test_suite_name()) + "." + test.name();
    if (ampengine::detail::take_use_of_16_bit_mode() || name.find("Death") != std::string::npos)
      filter_ += name + ":";
  }

  void OnTestProgramEnd(const testing::UnitTest& /*tests*/) override {
    if (const auto file = c10::utils::get_env("AMPENGINE_TEST_MODE_USERS"))
      std::ofstream(*file) << "--gtest_filter=" << filter_ << '\n';
  }

 private:
  std::string filter_;
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
const bool kListens = (testing::UnitTest::GetInstance()->listeners().Append(new ModeUsers), true);

}  // namespace
