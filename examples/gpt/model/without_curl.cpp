#include <stdexcept>

#include "model/download.h"

void gpt::download(const std::string& /*url*/, const std::string& /*token*/,
                   const std::filesystem::path& /*file*/) {
  throw std::runtime_error(
      "this build has no libcurl, so it cannot download; give --init-from a folder");
}
