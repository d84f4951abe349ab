// Sees each random operator on each thread, so that one thread's draws can be made again without
// rewinding the generator that all threads share. Tested on LibTorch 2.11 and 2.16.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <vector>

namespace ampengine::detail {

/// While it lives, this thread's operators draw from a generator of its own in place of the CPU's
/// default one. `make` is called at the first draw.
class OwnGenerator {
 public:
  explicit OwnGenerator(std::function<at::Generator()> make);
  ~OwnGenerator();
  OwnGenerator(const OwnGenerator&) = delete;
  OwnGenerator& operator=(const OwnGenerator&) = delete;

  /// False once `manual_seed` has given the default generator a seed, whose numbers are then
  /// wanted.
  [[nodiscard]] bool applies() const;
  const at::Generator& get();

 private:
  std::function<at::Generator()> make_;
  at::Generator generator_;
  std::uint64_t seed_;
  OwnGenerator* outer_;
};

/// The generator's state at each random operator that a function ran.
///
/// The function may also have used a default generator in ways that no operator shows, as
/// `manual_seed` and custom kernels do. Only then does a replay rewind that generator.
class DrawLog {
 public:
  /// While it lives, this thread's draws go into the log. They are what they would be without it.
  class Recording {
   public:
    explicit Recording(DrawLog& log);
    ~Recording();
    Recording(const Recording&) = delete;
    Recording& operator=(const Recording&) = delete;

   private:
    friend DrawLog;
    DrawLog* log_;
    const Recording* outer_;
  };

  /// Call when the function has returned. `result` may be undefined.
  void finish(const at::Tensor& result);
  /// Runs `work`, whose random operators draw what the recorded ones drew, in their order.
  void replay(const std::function<void()>& work);
  /// Other threads that draw are taken to be unrelated, unless a replay shows that they drew for
  /// the function, as a pool's threads may. On a GPU only then is its `result` compared, with a
  /// wait.
  [[nodiscard]] bool misses_draws(const at::Tensor& result) const;
  /// Returns whether that changes the next replay.
  bool rewind_for_other_threads();

  /// The rest is for the kernel that sees the operators.
  struct Draw {
    c10::Device device;
    at::Tensor state;
  };
  /// Adds a draw to each log that this thread is recording. `after` is the state in which it left
  /// the default generator, and undefined if it did not advance that one.
  static void record(const Draw& draw, const at::Tensor& after);
  /// An undefined tensor past the end of the log.
  [[nodiscard]] at::Tensor state_at(std::size_t index, c10::Device device) const;
  [[nodiscard]] bool rewinds(c10::Device device) const;

 private:
  /// What has happened to one default generator since the recording began.
  struct Track {
    c10::Device device;
    at::Tensor start;
    at::Tensor expected;          ///< Its state, if only logged draws have changed it.
    std::int64_t expected_draws;  ///< All threads' count of draws, if all were logged.
    bool changed_otherwise = false;
    bool others_drew = false;
    bool rewinds = false;
  };
  void decide_on_rewinding();

  std::vector<Draw> draws_;
  std::vector<Track> tracks_;
  at::Tensor sample_;  ///< Of the result, if other threads drew on its GPU.
  bool finished_ = false;
};

}  // namespace ampengine::detail
