#include "io/support.h"

namespace ampengine::test {
namespace {

using Plateau = torch::optim::ReduceLROnPlateauScheduler;

TEST(SavedScheduler, APlateauGoesOnWithItsPatienceAndCooldown) {
  const torch::nn::Linear net(1, 1);
  // The rates after nine equal losses, with a save and a load into new objects before one of them.
  const auto rates = [&](int resumes_at) {
    std::vector<double> seen;
    std::stringstream file;
    for (const int end : {resumes_at, 9}) {
      torch::optim::SGD sgd(net->parameters(), 1);
      Plateau plateau(sgd, Plateau::min, /*factor=*/0.5, /*patience=*/2, 1e-4, Plateau::rel,
                      /*cooldown=*/1);
      CheckpointOptions options;
      options.scheduler = &plateau;
      if (end == 9) load_checkpoint(file, net, sgd, options);
      while (std::ssize(seen) < end) {
        plateau.step(1);
        seen.push_back(sgd.param_groups()[0].options().get_lr());
      }
      save_checkpoint(file, 0, net, sgd, options);
    }
    return seen;
  };
  for (int resumes_at = 0; resumes_at < 9; ++resumes_at)
    EXPECT_EQ(rates(resumes_at), (std::vector<double>{1, 1, 1, 0.5, 0.5, 0.5, 0.5, 0.25, 0.25}));
}

TEST(SavedScheduler, KindsAreToldApart) {
  const torch::nn::Linear net(1, 1);
  torch::optim::SGD sgd(net->parameters(), 1);
  torch::optim::StepLR stepped(sgd, 1, 0.5);
  std::stringstream file;
  save_checkpoint(file, 0, net, sgd, {.scheduler = &stepped});
  Plateau plateau(sgd);
  EXPECT_TRUE(throws<std::runtime_error>(
      [&] { load_checkpoint(file, net, sgd, {.scheduler = &plateau}); }, "missing \"scheduler\""));
}

}  // namespace
}  // namespace ampengine::test
