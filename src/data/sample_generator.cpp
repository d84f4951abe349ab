#include "ampengine/data/sample_generator.h"

#include <ATen/CPUGeneratorImpl.h>

#include <random>
#include <utility>

#include "hooks/random_draws.h"

namespace ampengine {
namespace detail {
namespace {
thread_local const FetchScope* fetching = nullptr;
}  // namespace

FetchScope::FetchScope(std::uint64_t seed, std::int64_t epoch)
    : seed_(seed), epoch_(epoch), outer_(std::exchange(fetching, this)) {}

FetchScope::~FetchScope() { fetching = outer_; }

void FetchScope::replace_default_generator(std::vector<std::uint64_t> numbers) {
  replacement_ = std::make_unique<OwnGenerator>(
      [this, numbers = std::move(numbers)] { return generator(numbers); });
}

// LibTorch's seeding keeps only 32 bits, with which samples of a large dataset would share their
// numbers. So the whole state of the Mersenne Twister is filled.
at::Generator FetchScope::generator(std::vector<std::uint64_t> numbers) const {
  numbers.insert(numbers.begin(), {seed_, static_cast<std::uint64_t>(epoch_)});
  std::vector<std::uint64_t> words;
  for (const std::uint64_t number : numbers) words.insert(words.end(), {number, number >> 32U});
  std::seed_seq seeds(words.begin(), words.end());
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
  return detail::fetching->generator({index});
}

}  // namespace ampengine
