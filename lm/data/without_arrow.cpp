#include "data/records.h"

void ampengine::lm::read_parquet(const std::filesystem::path& /*file*/, RecordSink& /*sink*/) {
  throw std::runtime_error(
      "this build has no Arrow, which reads Parquet; install it and configure again, or export the "
      "table as JSON Lines");
}
