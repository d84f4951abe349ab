#include "data/records.h"

void ampengine::lm::read_table(const std::function<TextReader()>& /*open*/, RecordSink& /*sink*/) {
  throw std::runtime_error(
      "this build has no libcsv; install it and configure again, or export the table as JSON "
      "Lines");
}
