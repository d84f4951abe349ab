#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string_view>

namespace ampengine::lm {

/// A file without a name, which the system removes however the process ends. It lies in `TMPDIR`
/// or else in /var/tmp, since /tmp is often memory.
class ScratchFile {
 public:
  ScratchFile();

  void append(std::string_view bytes);
  /// These two are for when all has been appended.
  [[nodiscard]] std::filesystem::path path() const;
  [[nodiscard]] std::shared_ptr<const unsigned char> map() const;
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  void check(bool fine) const;

  std::filesystem::path folder_;
  std::shared_ptr<std::FILE> stream_;
  std::size_t size_ = 0;
};

}  // namespace ampengine::lm
