#include "distributed/group.h"
#include "distributed/rendezvous.h"
#include "support/fixtures.h"

namespace ampengine::test {
namespace {

distributed::Launch launch(const std::map<std::string, std::string>& variables) {
  return distributed::read_launch([&](const char* name) {
    return variables.contains(name) ? std::optional(variables.at(name)) : std::nullopt;
  });
}

TEST(Launchers, EachIsRead) {
  const auto summary = [](const distributed::Launch& found) {
    return c10::str(found.rank, "/", found.size, " ", found.local_rank, "/", found.local_size, " ",
                    found.address, ":", found.port);
  };
  EXPECT_EQ(summary(launch({})), "0/1 0/1 127.0.0.1:29500");
  EXPECT_EQ(summary(launch({{"RANK", "5"},
                            {"WORLD_SIZE", "8"},
                            {"LOCAL_RANK", "1"},
                            {"LOCAL_WORLD_SIZE", "4"},
                            {"MASTER_ADDR", "first"},
                            {"MASTER_PORT", "77"},
                            {"SLURM_PROCID", "1"},
                            {"SLURM_STEP_NUM_TASKS", "2"}})),
            "5/8 1/4 first:77");
  EXPECT_EQ(summary(launch({{"OMPI_COMM_WORLD_RANK", "1"},
                            {"OMPI_COMM_WORLD_SIZE", "2"},
                            {"OMPI_COMM_WORLD_LOCAL_RANK", "1"},
                            {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}})),
            "1/2 1/2 127.0.0.1:29500");
  EXPECT_EQ(summary(launch({{"SLURM_PROCID", "3"},
                            {"SLURM_STEP_NUM_TASKS", "4"},
                            {"SLURM_JOB_ID", "1230042"},
                            {"SLURM_STEP_NODELIST", "a[3-5,9]-b[07,08],c"}})),
            "3/4 0/0 a3-b07:20042");
  EXPECT_EQ(launch({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "4"}}).size, 1);  // a batch script
}

TEST(Launchers, AScriptMayExportOnlyTheSizeOrTheRank) {
  for (const char* rank : {"SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"}) {
    const auto found = launch({{"WORLD_SIZE", "4"}, {rank, "3"}, {"MASTER_ADDR", "first"}});
    EXPECT_EQ(std::pair(found.rank, found.size), std::pair(3, 4)) << rank;
  }
  EXPECT_EQ(launch({{"WORLD_SIZE", "2"},
                    {"OMPI_COMM_WORLD_RANK", "1"},
                    {"OMPI_COMM_WORLD_SIZE", "2"},
                    {"OMPI_COMM_WORLD_LOCAL_RANK", "1"},
                    {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}})
                .local_rank,
            1);
  EXPECT_EQ(launch({{"RANK", "1"}, {"SLURM_STEP_NUM_TASKS", "2"}, {"MASTER_ADDR", "first"}}).size,
            2);
  EXPECT_EQ(launch({{"WORLD_SIZE", "1"}}).size, 1);
  EXPECT_TRUE(throws(
      [] { launch({{"WORLD_SIZE", "8"}, {"SLURM_PROCID", "1"}, {"SLURM_STEP_NUM_TASKS", "2"}}); },
      "make them agree"));
  EXPECT_TRUE(throws([] { launch({{"WORLD_SIZE", "2"}}); }, "RANK is \"\""));
}

TEST(Launchers, BadVariablesAreNamed) {
  EXPECT_TRUE(throws([] { launch({{"RANK", "2"}, {"WORLD_SIZE", "2"}}); },
                     "RANK is \"2\"; it must be a number from 0 to 1"));
  EXPECT_TRUE(throws([] { launch({{"RANK", "0"}}); }, "WORLD_SIZE is \"\""));
  EXPECT_TRUE(
      throws([] { launch({{"PMI_RANK", "0"}, {"PMI_SIZE", "2"}}); }, "MASTER_ADDR is not set"));
  EXPECT_TRUE(throws([] { init_distributed({.tensor_size = 2}); }, "must divide the 1 ranks"));
}

class OneRank : public OnKernels {};
AMPENGINE_TEST_ON_DEVICES(OneRank);

TEST_P(OneRank, EverythingWorksBeforeTheStart) {
  EXPECT_EQ(get_rank(ParallelMode::DATA), 0);
  EXPECT_EQ(get_world_size() + get_local_world_size(), 2);
  const auto net = small_mlp(device());
  mark_expert(net->parameters()[0], 4);
  sync_model_param(net);
  check_equal_weights(net);
  barrier();
  const torch::Tensor values = tensor({1, 2});
  all_reduce(values);
  EXPECT_TRUE(identical(reduce_scatter(all_gather(values)), tensor({1, 2})));
  EXPECT_TRUE(throws([&] { broadcast(values, 1); }, "the rank is 1"));
}

// The public calls skip a group of one, so this goes below them: on a GPU, to NCCL.
TEST_P(OneRank, TheBackEndRunsEachCollective) {
  const std::map<std::string, int> built = {{"cpu", AMPENGINE_TEST_GLOO},
                                            {"cuda", AMPENGINE_TEST_NCCL}};
  if (built.at(GetParam()) == 0) GTEST_SKIP() << "built without this back end";
  distributed::Group group({0});
  const torch::Tensor values = tensor({1, 2}, torch::kBFloat16);
  group.all_reduce(values, ReduceOp::kSum, "test").wait();
  group.broadcast(values, 0, "test");
  group.reduce(values, 0, ReduceOp::kMax, "test");
  EXPECT_TRUE(close(group.reduce_scatter(group.all_gather(values, "test"), ReduceOp::kSum, "test"),
                    {1, 2}));
}

}  // namespace
}  // namespace ampengine::test
