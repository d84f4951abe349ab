#include <stdexcept>

#include "hub/download.h"

std::optional<std::string> ampengine::lm::download(const Download& /*request*/) {
  throw std::runtime_error(
      "this build has no libcurl, so it cannot download; give the model's folder");
}
