#include "data/scratch_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/environment.h"
#include "base/text.h"

namespace ampengine::lm {

ScratchFile::ScratchFile() : folder_(variable("TMPDIR").value_or("/var/tmp")) {
  std::string name = folder_ / "ampengine-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  check(descriptor >= 0 && unlink(name.c_str()) == 0);
  std::FILE* stream = fdopen(descriptor, "w+b");
  check(stream != nullptr);
  stream_.reset(stream, std::fclose);
}

void ScratchFile::check(bool fine) const {
  if (fine) return;
  throw std::system_error(
      errno, std::generic_category(),
      "cannot keep the data in " + in_quotes(folder_) + ", which TMPDIR can change");
}

void ScratchFile::append(std::string_view bytes) {
  check(std::fwrite(bytes.data(), 1, bytes.size(), stream_.get()) == bytes.size());
  size_ += bytes.size();
}

std::filesystem::path ScratchFile::path() const {
  check(std::fflush(stream_.get()) == 0);
  return "/proc/self/fd/" + std::to_string(fileno(stream_.get()));
}

std::shared_ptr<const unsigned char> ScratchFile::map() const {
  if (size_ == 0) return nullptr;
  check(std::fflush(stream_.get()) == 0);
  void* start = mmap(nullptr, size_, PROT_READ, MAP_SHARED, fileno(stream_.get()), 0);
  check(start != MAP_FAILED);
  madvise(start, size_, MADV_RANDOM);
  return {static_cast<unsigned char*>(start),
          [size = size_](unsigned char* mapped) { munmap(mapped, size); }};
}

}  // namespace ampengine::lm
