#include "io/bytes.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <istream>
#include <ostream>
#include <random>
#include <string>
#include <system_error>

namespace ampengine::io {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(const char* doing) {
  throw std::system_error(errno, std::generic_category(), doing);
}

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { reset(-1); }

  void reset(int number) {
    if (number_ >= 0) ::close(number_);
    number_ = number;
  }
  [[nodiscard]] int get() const { return number_; }

 private:
  int number_;
};

class FileSource final : public Source {
 public:
  explicit FileSource(const fs::path& path) : file_(::open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
    struct stat status{};
    if (file_.get() < 0 || fstat(file_.get(), &status) != 0) fail("cannot open it");
    if (S_ISREG(status.st_mode)) size = static_cast<std::uint64_t>(status.st_size);
    may_go_on = false;
  }

  std::size_t read(std::span<std::byte> to) override {
    std::size_t done = 0;
    while (done < to.size()) {
      const ssize_t count = ::read(file_.get(), to.data() + done, to.size() - done);
      if (count == 0) break;
      if (count < 0 && errno != EINTR) fail("cannot read it");
      if (count > 0) done += static_cast<std::size_t>(count);
    }
    return done;
  }

 private:
  Descriptor file_;
};

class StreamSource final : public Source {
 public:
  explicit StreamSource(std::istream& stream) : stream_(&stream) {
    if (!stream) throw std::runtime_error("it is not open, or has failed");
    std::streambuf& buffer = *stream.rdbuf();
    const std::streamoff start = buffer.pubseekoff(0, std::ios::cur, std::ios::in);
    const std::streamoff end =
        start < 0 ? -1 : std::streamoff(buffer.pubseekoff(0, std::ios::end, std::ios::in));
    if (end < 0) return;
    buffer.pubseekpos(start, std::ios::in);
    if (end >= start) size = static_cast<std::uint64_t>(end - start);
  }

  std::size_t read(std::span<std::byte> to) override {
    stream_->read(reinterpret_cast<char*>(to.data()), std::ssize(to));
    if (stream_->bad()) throw std::runtime_error("reading failed");
    return static_cast<std::size_t>(stream_->gcount());
  }

 private:
  std::istream* stream_;
};

class StreamSink final : public Sink {
 public:
  explicit StreamSink(std::ostream& stream) : stream_(&stream) {}

  void write(std::span<const std::byte> from) override {
    check(stream_->write(reinterpret_cast<const char*>(from.data()), std::ssize(from)));
  }
  void finish() override { check(stream_->flush()); }

 private:
  static void check(const std::ostream& stream) {
    if (!stream) throw std::runtime_error("writing failed; it must be open, with room left");
  }

  std::ostream* stream_;
};

/// The file that a chain of links ends in, whether it exists or not.
fs::path link_target(fs::path path) {
  constexpr int kMostLinks = 40;
  for (int i = 0; i < kMostLinks && fs::is_symlink(path); ++i) {
    path = path.parent_path() / fs::read_symlink(path);
  }
  return path;
}

class FileSink final : public Sink {
 public:
  explicit FileSink(const fs::path& path) {
    struct stat earlier{};
    const bool exists = stat(path.c_str(), &earlier) == 0;
    if (exists && !S_ISREG(earlier.st_mode)) {  // a device or a pipe must not be replaced
      file_.reset(::open(path.c_str(), O_WRONLY | O_CLOEXEC));
      if (file_.get() < 0) fail("cannot write it");
      return;
    }
    if (!exists && (errno != ENOENT || !path.has_filename())) fail("cannot write it");
    path_ = fs::absolute(link_target(path));
    temporary_ =
        path_.parent_path() / (".ampengine-" + std::to_string(std::random_device()()) + ".tmp");
    // A file that has no name yet leaves nothing behind if the process is killed. It can only be
    // given one through /proc, and not on every file system.
    const mode_t mode = exists ? earlier.st_mode & 0777U : 0666U;
    file_.reset(::open(path_.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode));
    if (file_.get() < 0 || access(own_link().c_str(), F_OK) != 0) {
      file_.reset(::open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode));
      if (file_.get() < 0) fail("cannot write in its folder");
      named_ = true;
    }
    if (exists) fchmod(file_.get(), mode);
  }

  FileSink(const FileSink&) = delete;
  FileSink& operator=(const FileSink&) = delete;
  ~FileSink() override {
    if (named_) unlink(temporary_.c_str());
  }

  void write(std::span<const std::byte> from) override {
    while (!from.empty()) {
      const ssize_t count = ::write(file_.get(), from.data(), from.size());
      if (count < 0 && errno != EINTR) fail("cannot write it");
      if (count <= 0) continue;
      from = from.subspan(static_cast<std::size_t>(count));
      written_ += count;
    }
    // The disk starts on these bytes while the next are copied. Any failure shows in fsync.
    constexpr off_t kStartEvery = off_t{16} << 20U;
    if (written_ - started_ < kStartEvery) return;
    sync_file_range(file_.get(), started_, written_ - started_, SYNC_FILE_RANGE_WRITE);
    started_ = written_;
  }

  void finish() override {
    if (path_.empty()) return;
    if (fsync(file_.get()) != 0) fail("cannot sync it");
    if (!named_ && linkat(AT_FDCWD, own_link().c_str(), AT_FDCWD, temporary_.c_str(),
                          AT_SYMLINK_FOLLOW) != 0) {
      fail("cannot write in its folder");
    }
    named_ = true;
    if (rename(temporary_.c_str(), path_.c_str()) != 0) fail("cannot replace it");
    named_ = false;
    // Some file systems cannot sync a folder, and the file is in place either way.
    const Descriptor folder(
        ::open(path_.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (folder.get() >= 0) fsync(folder.get());
  }

 private:
  [[nodiscard]] std::string own_link() const {
    return "/proc/self/fd/" + std::to_string(file_.get());
  }

  fs::path path_;  ///< Empty for a device or a pipe.
  fs::path temporary_;
  Descriptor file_;
  bool named_ = false;
  off_t written_ = 0;
  off_t started_ = 0;
};

}  // namespace

std::unique_ptr<Source> open_source(const fs::path& path) {
  return std::make_unique<FileSource>(path);
}
std::unique_ptr<Source> open_source(std::istream& stream) {
  return std::make_unique<StreamSource>(stream);
}
std::unique_ptr<Sink> open_sink(const fs::path& path) { return std::make_unique<FileSink>(path); }
std::unique_ptr<Sink> open_sink(std::ostream& stream) {
  return std::make_unique<StreamSink>(stream);
}

}  // namespace ampengine::io
