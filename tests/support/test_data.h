#pragma once

#include <string>

namespace ampengine::test {

/// The path of a file in tests/data. The variable AMPENGINE_TEST_DATA may name another folder.
std::string data_file(const std::string& name);

}  // namespace ampengine::test
