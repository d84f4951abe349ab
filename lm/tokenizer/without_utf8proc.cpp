#include <stdexcept>

#include "tokenizer/nfc.h"

std::string ampengine::lm::to_nfc(std::string_view /*text*/) {
  throw std::runtime_error(
      "this build has no utf8proc, which the model's tokenizer needs; install it and configure "
      "again");
}
