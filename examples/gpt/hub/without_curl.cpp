#include <stdexcept>

#include "hub/download.h"

std::optional<std::string> gpt::download(const Download& /*request*/) {
  throw std::runtime_error(
      "this build has no libcurl, so it cannot download; give --init-from a folder");
}
