#include "ampengine/data/sample_generator.h"

#include <ATen/CPUGeneratorImpl.h>

#include <random>
#include <utility>

#include "base/log.h"
#include "hooks/random_draws.h"

namespace ampengine {
namespace detail {
namespace {
thread_local const FetchScope* fetching = nullptr;
}  // namespace

FetchScope::FetchScope(std::uint64_t seed, std::int64_t epoch, std::atomic<bool>* warns)
    : seed_(seed),
      epoch_(epoch),
      warns_(warns),
      draws_before_(default_draws_on_this_thread()),
      outer_(std::exchange(fetching, this)) {}

FetchScope::~FetchScope() { fetching = outer_; }

void FetchScope::finish() const {
  const bool drew = default_draws_on_this_thread() != draws_before_;
  if (!drew || warns_ == nullptr || !warns_->exchange(false)) return;
  log(LogLevel::kWarning,
      "get_dataloader: the workers draw from LibTorch's default generator, in no fixed order, so "
      "the random numbers of augmentations and of dropout are not restored by a resume; draw from "
      "ampengine::sample_generator(index) in the dataset's get()");
}

// LibTorch's seeding keeps only 32 bits, with which samples of a large dataset would share their
// numbers. So the whole state of the Mersenne Twister is filled.
at::Generator FetchScope::generator(std::size_t index) const {
  const auto epoch = static_cast<std::uint64_t>(epoch_);
  const std::uint64_t sample = index;
  std::seed_seq seeds{seed_, seed_ >> 32U, epoch, epoch >> 32U, sample, sample >> 32U};
  at::mt19937 engine(seed_);
  at::mt19937_data_pod data = engine.data();
  seeds.generate(data.state_.begin(), data.state_.end());
  engine.set_data(data);
  at::Generator generator = at::detail::createCPUGenerator();
  generator.get<at::CPUGeneratorImpl>()->set_engine(engine);
  return generator;
}

}  // namespace detail

at::Generator sample_generator(std::size_t index) {
  if (detail::fetching == nullptr) {
    throw std::logic_error(
        "sample_generator: this thread is fetching no batch; call it in a dataset's get(), under a "
        "loader from ampengine::get_dataloader");
  }
  return detail::fetching->generator(index);
}

}  // namespace ampengine
