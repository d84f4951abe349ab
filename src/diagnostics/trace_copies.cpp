#include <nlohmann/json.hpp>

#include <istream>
#include <stdexcept>

#include "diagnostics/recording.h"

namespace ampengine::detail {

std::map<std::string, TransferProfile> copies_in_trace(std::istream& trace) {
  using Json = nlohmann::json;
  std::map<std::string, TransferProfile> copies;
  // Each event is dropped once it is read: a trace can be gigabytes.
  const auto take = [&](int depth, Json::parse_event_t kind, const Json& event) {
    if (depth != 2 || kind != Json::parse_event_t::object_end) return true;
    if (event.value("cat", "") != "gpu_memcpy") return false;
    const std::string name = event.value("name", "");
    const bool to_device = name.find("HtoD") != std::string::npos;
    if (!to_device && name.find("DtoH") == std::string::npos) return false;
    TransferProfile& sum = copies[to_device ? "host to device" : "device to host"];
    ++sum.count;
    sum.seconds += event.value("dur", 0.0) / 1e6;
    sum.bytes += event.at("args").value("bytes", 0.0);
    return false;
  };
  try {
    [[maybe_unused]] const Json rest = Json::parse(trace, take);
  } catch (const Json::exception& error) {
    throw std::runtime_error(std::string("Profiler: LibTorch's trace cannot be read: ") +
                             error.what());
  }
  return copies;
}

}  // namespace ampengine::detail
