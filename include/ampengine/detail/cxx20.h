// Included by the headers that use C++20, before they do.
#pragma once

#if __cplusplus < 202002L
#error "ampengine needs C++20: compile with -std=c++20, or set CMAKE_CXX_STANDARD to 20"
// Compilers go on after an #error, but stop at a missing file.
#include <stopped at the error above>
#endif
