#include <set>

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
    EXPECT_EQ(loader->samples_seen(), 6);

    const auto resumed = numbers(options);
    resumed->set_samples_seen(loader->epoch(), loader->samples_seen());
    resumed->set_epoch(2);
    std::ranges::copy(taken(*resumed), std::back_inserter(joined));
    EXPECT_EQ(joined, order);
    EXPECT_EQ(resumed->samples_seen(), 10);
    EXPECT_EQ(taken(*resumed), order);
    EXPECT_EQ(taken(*loader), order);
  }
  EXPECT_EQ(taken(*numbers({.batch_size = 4, .drop_last = true})).size(), 8);
  EXPECT_TRUE(throws([] { numbers({.batch_size = 0}); }, "batch_size is 0"));
  EXPECT_TRUE(throws([] { numbers({})->set_samples_seen(0, 11); }, "from 0 to 10"));
}

TEST(Loader, AWholePassMovesOnToTheNextEpochUnlessTheProgramSetsIt) {
  const auto epoch = [](std::uint64_t number) {
    return all_of(DataParallelSampler(10, true, number));
  };
  const auto loader = numbers({.batch_size = 5, .shuffle = true, .seed = 0, .num_workers = 2});
  taken(*loader, 1);
  EXPECT_EQ(taken(*loader), epoch(0));
  EXPECT_EQ(taken(*loader, 2), epoch(1));
  EXPECT_EQ(taken(*loader), epoch(2));
  loader->set_samples_seen(7, 10);
  EXPECT_EQ(taken(*loader), Indices());
  EXPECT_EQ(taken(*loader), epoch(8));
  loader->set_epoch(3);
  for (int pass = 0; pass < 2; ++pass) EXPECT_EQ(taken(*loader), epoch(3));

  const auto cut = numbers({.batch_size = 4, .drop_last = true});
  for (const int batches : {1, 2, 2}) taken(*cut, batches);
  EXPECT_EQ(cut->epoch(), 1);

  const auto stock = torch::data::make_data_loader(
      Numbers().map(torch::data::transforms::Stack<>()), DataParallelSampler(10, true), 5);
  for (std::uint64_t pass = 0; pass < 3; ++pass) EXPECT_EQ(taken(*stock), epoch(pass));
}

TEST(Sampler, ASavedPlaceResumesOnAnyNumberOfRanks) {
  for (const auto& [before, after] : {std::pair{1, 2}, {2, 1}, {3, 4}, {4, 3}}) {
    Indices seen;
    std::stringstream file;
    for (int rank = 0; rank < before; ++rank) {
      DataParallelSampler sampler(63 + 5 * before, true, 7, false, rank, before);
      sampler.set_epoch(2);
      std::ranges::copy(sampler.next(5).value_or(Indices()), std::back_inserter(seen));
      if (rank == 0) torch::save(sampler, file);
    }
    for (int rank = 0; rank < after; ++rank) {
      DataParallelSampler sampler(63 + 5 * before, true, 7, false, rank, after);
      torch::load(sampler, file);
      std::ranges::copy(all_of(sampler), std::back_inserter(seen));
    }
    // As in any epoch, the last samples are made up to one for each rank from the first.
    EXPECT_EQ(std::ssize(seen), 5 * before + (63 + after - 1) / after * after);
    EXPECT_EQ(std::ssize(std::set(seen.begin(), seen.end())), 63 + 5 * before);
  }
}

TEST(Sampler, ReadsTheArchiveOfTheFirstRelease) {
  torch::serialize::OutputArchive archive;
  archive.write("epoch", c10::IValue(0));
  archive.write("taken", c10::IValue(3));
  std::stringstream file;
  archive.save_to(file);
  DataParallelSampler sampler(10, false, 0, false, 1, 2);
  torch::load(sampler, file);
  EXPECT_EQ(all_of(sampler), (Indices{7, 9}));
}

TEST(Loader, TheSamplesSeenResumeWithAnotherBatchSize) {
  const auto loader = numbers({.batch_size = 3});
  taken(*loader, 1);
  const auto resumed = numbers({.batch_size = 4});
  resumed->set_samples_seen(loader->epoch(), loader->samples_seen());
  EXPECT_EQ(taken(*resumed), (Indices{3, 4, 5, 6, 7, 8, 9}));
  EXPECT_EQ(resumed->samples_seen(), 10);
  EXPECT_EQ(taken(*resumed).size(), 10);
  EXPECT_TRUE(throws([&] { resumed->set_samples_seen(0, 11); }, "from 0 to 10"));
}

struct Augmented : torch::data::Dataset<Augmented> {
  explicit Augmented(std::function<torch::Tensor(std::size_t)> noise) : draw(std::move(noise)) {}
  torch::data::Example<> get(std::size_t index) override { return {draw(index), torch::zeros({})}; }
  [[nodiscard]] std::optional<std::size_t> size() const override { return 16; }

  std::function<torch::Tensor(std::size_t)> draw;
};

class Augmenting : public OnKernels {
 protected:
  static torch::Tensor from(const Augmented& dataset, const DataLoaderOptions& options,
                            std::int64_t epoch, std::int64_t position) {
    const auto loader =
        get_dataloader(Augmented(dataset).map(torch::data::transforms::Stack<>()), options);
    loader->set_samples_seen(epoch, position * static_cast<std::int64_t>(options.batch_size));
    std::vector<torch::Tensor> batches;
    for (auto& batch : *loader) batches.push_back(batch.data);
    return torch::cat(batches);
  }
};
AMPENGINE_TEST_ON(Augmenting, "cpu");

TEST_P(Augmenting, WorkersThatUseTheDefaultGeneratorResumeWithTheSameSamples) {
  const Augmented dataset([](std::size_t /*index*/) {
    return torch::cat({torch::rand({2}), torch::randn({1}), torch::randperm(99).slice(0, 0, 3)});
  });
  torch::manual_seed(0);
  const torch::Tensor all = from(dataset, {.batch_size = 2, .num_workers = 2}, 1, 0);
  const torch::Tensor next = torch::rand({3});
  EXPECT_TRUE(identical(from(dataset, {.batch_size = 2, .num_workers = 3}, 1, 4), all.slice(0, 8)));
  const torch::Tensor two =
      torch::cat({all, from(dataset, {.batch_size = 2, .num_workers = 2}, 2, 0)}).slice(1, 0, 3);
  EXPECT_EQ(std::get<0>(torch::_unique(two)).numel(), two.numel());
  torch::manual_seed(0);
  EXPECT_TRUE(identical(torch::rand({3}), next));  // the loop's own draws are undisturbed
}

TEST_P(Augmenting, AWorkerThatSeedsGetsThatSeedsNumbers) {
  const Augmented dataset([](std::size_t index) {
    torch::manual_seed(77 + index);
    const torch::Tensor for_image = torch::rand({3});
    torch::manual_seed(77 + index);
    return for_image - torch::rand({3});
  });
  EXPECT_TRUE(identical(from(dataset, {.num_workers = 1}, 0, 0), torch::zeros({16, 3})));
}

TEST_P(Augmenting, ASamplesGeneratorGoesBySeedEpochAndIndex) {
  const Augmented dataset(
      [](std::size_t index) { return torch::rand({3}, sample_generator(index)); });
  const torch::Tensor all = from(dataset, {.batch_size = 2, .num_workers = 2}, 1, 0);
  EXPECT_TRUE(identical(from(dataset, {.batch_size = 2, .num_workers = 2}, 1, 4), all.slice(0, 8)));
  EXPECT_TRUE(identical(from(dataset, {.batch_size = 5}, 1, 0), all));
  const torch::Tensor three =
      torch::cat({all, from(dataset, {}, 2, 0), from(dataset, {.seed = 1025}, 0, 0)});
  EXPECT_EQ(std::get<0>(torch::_unique(three)).numel(), three.numel());
  EXPECT_EQ(warnings_.size(), 0);
  EXPECT_TRUE(throws<std::logic_error>([] { sample_generator(0); }, "fetching no batch"));
}

}  // namespace
}  // namespace ampengine::test
