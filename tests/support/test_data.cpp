// Only this file knows the checkout's path, so that ccache serves the others in any checkout.
#include "support/test_data.h"

#include <cstdlib>

std::string ampengine::test::data_file(const std::string& name) {
  const char* folder = std::getenv("AMPENGINE_TEST_DATA");
  return (folder != nullptr ? folder : AMPENGINE_TEST_DATA) + ("/" + name);
}
