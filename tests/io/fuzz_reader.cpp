// The fuzz target for the safetensors reader. `./run fuzz` links it to libFuzzer, and
// reader_test.cpp calls it on seeded mutations.
#include "io/fuzz_reader.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "io/safetensors.h"

namespace ampengine::test {
namespace {

class MemorySource final : public io::Source {
 public:
  MemorySource(std::string_view bytes, bool knows_size) : rest_(bytes) {
    if (knows_size) size = bytes.size();
    may_go_on = !knows_size;
  }

  std::size_t read(std::span<std::byte> to) override {
    const std::size_t count = rest_.copy(reinterpret_cast<char*>(to.data()), to.size());
    rest_.remove_prefix(count);
    return count;
  }

 private:
  std::string_view rest_;
};

/// A `std::logic_error` is a finding: only `std::runtime_error` is caught.
void expect(bool holds) {
  if (!holds) throw std::logic_error("the reader accepted an inconsistent file");
}

}  // namespace

std::string reader_error(std::string_view bytes, bool knows_size) {
  try {
    io::Reader reader(std::make_unique<MemorySource>(bytes, knows_size));
    if (reader.header().metadata.contains("ampengine_checkpoint")) reader.expect_seal();
    std::uint64_t reached = 0;
    for (const io::TensorInfo& tensor : reader.header().tensors) {
      expect(tensor.begin == reached && tensor.end >= tensor.begin &&
             tensor.shape.size() <= io::kMaxDimensions);
      reached = tensor.end;
      std::uint64_t elements = 1;
      for (const std::int64_t size : tensor.shape) elements *= static_cast<std::uint64_t>(size);
      const std::uint64_t length = tensor.end - tensor.begin;
      expect(elements / 2 <= length && length / 8 <= elements);
      if (reader.complete()) {
        expect(reached <= bytes.size());
        std::vector<std::byte> values(length);
        reader.read(values);
      } else {
        reader.skip(length);
      }
    }
    reader.finish();
    return {};
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace ampengine::test

// NOLINTNEXTLINE(readability-identifier-naming,misc-use-internal-linkage): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string bytes(data, data + size);
  // Also as a header under a true length, which mutation alone would seldom keep.
  const std::uint64_t length = std::min(bytes.find('\0'), size);
  const std::string framed =
      std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + bytes;
  for (const bool knows_size : {true, false}) {
    ampengine::test::reader_error(bytes, knows_size);
    ampengine::test::reader_error(framed, knows_size);
  }
  return 0;
}
