#include "support/fixtures.h"

namespace ampengine::test {
namespace {

using Indices = std::vector<std::size_t>;

struct Numbers : torch::data::Dataset<Numbers> {
  torch::data::Example<> get(std::size_t index) override {
    const torch::Tensor number = torch::tensor(static_cast<std::int64_t>(index));
    return {number, number};
  }
  [[nodiscard]] std::optional<std::size_t> size() const override { return 10; }
};

Indices all_of(DataParallelSampler sampler) { return sampler.next(100).value_or(Indices()); }

auto numbers(const DataLoaderOptions& options) {
  return get_dataloader(Numbers().map(torch::data::transforms::Stack<>()), options);
}

/// Leaves the loop after `most` batches.
Indices taken(auto& loader, int most = -1) {
  Indices indices;
  for (auto& batch : loader) {
    for (const torch::Tensor& number : batch.data.unbind())
      indices.push_back(static_cast<std::size_t>(number.item<std::int64_t>()));
    if (--most == 0) break;
  }
  return indices;
}

TEST(Sampler, SharesOutACyclicOrCutOrder) {
  const std::vector<Indices> expected = {{0, 4, 8}, {1, 5, 9}, {2, 6, 0}, {3, 7, 1}};
  for (int rank = 0; rank < 4; ++rank)
    EXPECT_EQ(all_of(DataParallelSampler(10, false, 0, false, rank, 4)), expected[rank]);
  EXPECT_EQ(all_of(DataParallelSampler(10, false, 0, true, 3, 4)), (Indices{3, 7}));
  EXPECT_EQ(all_of(DataParallelSampler(2, false, 0, false, 4, 5)), Indices{0});
  EXPECT_EQ(all_of(DataParallelSampler(0, true)), Indices());
  EXPECT_TRUE(throws([] { DataParallelSampler(1, false, 0, false, 2, 2); }, "rank is 2 of 2"));
}

TEST(Sampler, OnlyTheEpochChangesTheOrderAndItCanBeSaved) {
  DataParallelSampler sampler(Numbers(), /*shuffle=*/true);
  sampler.next(4);
  sampler.reset();
  EXPECT_EQ(all_of(sampler), (Indices{4, 1, 7, 5, 3, 9, 0, 8, 6, 2}));
  sampler.set_epoch(3);
  EXPECT_EQ(all_of(sampler), all_of(DataParallelSampler(10, true, 3)));

  sampler.next(4);
  std::stringstream stream;
  torch::save(sampler, stream);
  DataParallelSampler loaded(Numbers(), true);
  torch::load(loaded, stream);
  EXPECT_EQ(all_of(loaded), all_of(sampler));
  const auto loader = torch::data::make_data_loader(Numbers(), loaded, 5);
  EXPECT_EQ(std::distance(loader->begin(), loader->end()), 2);
}

TEST(Loader, OneOrderForAnyWorkersAndAPositionThatResumes) {
  const Indices order = all_of(DataParallelSampler(10, true, 1024 + 2));
  for (const std::size_t workers : {0, 3}) {
    const DataLoaderOptions options{
        .batch_size = 3, .shuffle = true, .pin_memory = true, .num_workers = workers};
    const auto loader = numbers(options);
    loader->set_epoch(2);
    Indices joined = taken(*loader, 2);
    EXPECT_EQ(loader->position(), 2);

    const auto resumed = numbers(options);
    resumed->set_position(loader->epoch(), loader->position());
    resumed->set_epoch(2);
    std::ranges::copy(taken(*resumed), std::back_inserter(joined));
    EXPECT_EQ(joined, order);
    EXPECT_EQ(resumed->position(), 4);
    EXPECT_EQ(taken(*resumed), order);
    EXPECT_EQ(taken(*loader), order);
  }
  EXPECT_EQ(taken(*numbers({.batch_size = 4, .drop_last = true})).size(), 8);
  EXPECT_TRUE(throws([] { numbers({.batch_size = 0}); }, "batch_size is 0"));
  EXPECT_TRUE(throws([] { numbers({})->set_position(0, 11); }, "from 0 to 10"));
}

}  // namespace
}  // namespace ampengine::test
