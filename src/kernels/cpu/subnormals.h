#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace ampengine::kernels::cpu {

/// While it lives, this thread takes subnormal numbers, those below 1.2e-38, for 0, and rounds to
/// nearest. Arithmetic on subnormal numbers is up to 100 times slower, and long runs meet them: in
/// decayed moments, and in the tails of a softmax.
///
/// It must never be alive while user code runs, or while a thread is started, which inherits the
/// mode.
class FlushSubnormals {
 public:
  FlushSubnormals() : before_(mode()) { set_mode(flushing(before_)); }
  ~FlushSubnormals() { set_mode(before_); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
#ifdef __x86_64__
  // MXCSR: flush to zero (bit 15), all exceptions masked (7 to 12), denormals are zero (6).
  static unsigned flushing(unsigned mode) { return (mode & 0x3fU) | 0x9fc0U; }
  static unsigned mode() { return _mm_getcsr(); }
  static void set_mode(unsigned mode) { _mm_setcsr(mode); }
  unsigned before_;
#elif defined(__aarch64__)
  // FPCR: flush to zero (bit 24), and the rounding mode (22 and 23).
  static std::uint64_t flushing(std::uint64_t mode) { return (mode & ~(3U << 22U)) | 1U << 24U; }
  static std::uint64_t mode() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set_mode(std::uint64_t mode) {
    asm volatile("msr fpcr, %0" : : "r"(mode) : "memory");
  }
  std::uint64_t before_;
#else
  static int flushing(int mode) { return mode; }
  static int mode() { return 0; }
  static void set_mode(int /*mode*/) {}
  int before_;
#endif
};

}  // namespace ampengine::kernels::cpu
