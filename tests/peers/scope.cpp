// Opens an `Autocast` scope for operator_test.py, which loads this file as a shared library.
#include <optional>

#include "ampengine/amp/autocast.h"

namespace {
std::optional<ampengine::Autocast> scope;
}  // namespace

extern "C" {
__attribute__((visibility("default"))) void open_scope(bool fp16) {
  scope.emplace(c10::kCPU, fp16 ? c10::kHalf : c10::kBFloat16);
}
__attribute__((visibility("default"))) void close_scope() { scope.reset(); }
}
