// Every copy of a parameter's value follows every load and change of type, whichever handle the
// call was given, and nothing is kept that is no longer needed.
#include <malloc.h>

#include "io/release_runs.h"
#include "io/support.h"

namespace ampengine::test {
namespace {

namespace nn = torch::nn;
using std::logic_error;
using torch::Tensor;

class Copies : public OnKernels {
 protected:
  static nn::Linear one_weight(double value, torch::Dtype type = torch::kFloat32) {
    nn::Linear net(nn::LinearOptions(1, 1).bias(false));
    net->to(device(), type);
    net->weight.data().fill_(value);
    return net;
  }
  static std::stringstream weights_file(double value) {
    std::stringstream file;
    save_weights(file, one_weight(value));
    return file;
  }
  static void steps(AMPOptimizer& optimizer, const Tensor& weight, int count, double slope = 1) {
    for (int step = 0; step < count; ++step) {
      optimizer.zero_grad();
      optimizer.backward(weight.sum(torch::kFloat32) * slope);
      optimizer.step();
    }
  }
  static Tensor saved(const AMPOptimizer& optimizer, const std::string& name) {
    return optimizer.state_dict().tensors.at(name).flatten();
  }

  const StepMayWait stock_optimizers_wait_;
};
AMPENGINE_TEST_ON_DEVICES(Copies);

TEST_P(Copies, TheAverageFollowsEveryLoad) {
  for (const std::string way : {"weights", "model alone", "before any update"}) {
    const nn::Linear net = one_weight(0);
    AMPOptimizer optimizer(get_optimizer("sgd", net->parameters(), 1), torch::kBFloat16);
    optimizer.track_average(0.999);
    if (way == "before any update") {
      net->weight.data().fill_(10);
    } else {
      steps(optimizer, net->weight, 1);
      way == "weights" ? void(load_weights(weights_file(10), net))
                       : void(load_checkpoint(weights_file(10), net));
    }
    steps(optimizer, net->weight, 100, 0);
    EXPECT_TRUE(close(saved(optimizer, "average.0"), {10})) << way;
  }
}

TEST_P(Copies, AnAverageScopeRefusesALoadAndPutsBuffersBack) {
  nn::Sequential net(nn::Linear(2, 2), nn::BatchNorm1d(2));
  net->to(device());
  AMPOptimizer optimizer(get_optimizer("sgd", net->parameters(), 1), std::nullopt, {}, net.ptr());
  optimizer.track_average(0.5);
  steps(optimizer, net->parameters()[0], 1);
  std::stringstream file;
  save_weights(file, net);
  const std::vector<Tensor> buffers = copies(net->buffers());
  {
    const AverageScope scope(optimizer);
    EXPECT_TRUE(throws<logic_error>([&] { load_weights(file, net); }, "inside an AverageScope"));
    EXPECT_TRUE(throws<logic_error>([&] { load_checkpoint(file, net); }, "inside an AverageScope"));
    net->forward(torch::randn({8, 2}, device()));
    EXPECT_FALSE(identical(net->buffers(), buffers));
  }
  EXPECT_TRUE(identical(net->buffers(), buffers));
}

TEST_P(Copies, AMasterGetsAllTheDigitsOfALoadAndKeepsThemInAnotherType) {
  for (const bool compact : {false, true}) {
    const nn::Linear net = one_weight(0);
    const auto adam = get_optimizer("adam", net->parameters(), 1, {.compact_state = compact});
    const AMPOptimizer first =
        std::get<1>(convert_to_naive_amp(net, adam, {.dtype = torch::kBFloat16}));
    load_weights(weights_file(1.003), net);
    std::stringstream file;
    save_checkpoint(file, 0, net, first);
    EXPECT_TRUE(close(load_weights(file).at("weight"), {1.003}, compact ? 0x1p-15 : 1e-7));

    const AMPOptimizer second = std::get<1>(convert_to_naive_amp(net, adam));
    EXPECT_TRUE(close(saved(second, "master.0"), {1.003}, compact ? 0x1p-15 : 1e-7));
    EXPECT_TRUE(identical(net->weight[0], tensor({1.003}, torch::kFloat16)));
  }
}

TEST_P(Copies, ASixteenBitWeightThatTrainsAlwaysHasAMaster) {
  for (const std::string way : {"fused", "stock", "changed later", "unwrapped", "inner"}) {
    const nn::Linear net =
        one_weight(1, way == "changed later" ? torch::kFloat32 : torch::kBFloat16);
    const std::shared_ptr<torch::optim::Optimizer> adam =
        way == "stock" ? std::make_shared<torch::optim::Adam>(net->parameters(), 1e-3)
                       : get_optimizer("adam", net->parameters(), 1e-3);
    std::optional<AMPOptimizer> optimizer;
    if (way != "unwrapped") optimizer.emplace(adam, torch::kBFloat16);
    net.ptr()->to(torch::kBFloat16);
    for (int step = 0; step < 200; ++step) {
      adam->zero_grad();
      net->weight.sum().backward();
      optimizer&& way != "inner" ? void(optimizer->step()) : void(adam->step());
      if (step != 100 || way != "unwrapped") continue;
      std::stringstream archive;  // its own archive has the master too
      torch::save(*adam, archive);
      load_weights(weights_file(net->weight.item<double>()), net);
      torch::load(*adam, archive);
    }
    EXPECT_TRUE(identical(net->weight[0], tensor({0.8}, torch::kBFloat16))) << way;
    EXPECT_TRUE(warnings_.empty());
  }
}

TEST_P(Copies, AStockOptimizersOwnStepOnSixteenBitWeightsIsRefused) {
  const nn::Linear net = one_weight(1);
  torch::optim::SGD sgd(net->parameters(), 1e-3);
  AMPOptimizer optimizer = std::get<1>(convert_to_naive_amp(net, sgd, {.dtype = torch::kBFloat16}));
  const auto loop = [&](bool with_own_step) {
    for (int step = 0; step < 6; ++step) {
      optimizer.zero_grad();
      optimizer.backward(net->weight.sum());
      if (with_own_step) sgd.step();
    }
  };
  loop(/*with_own_step=*/false);  // as to read gradients
  EXPECT_TRUE(throws<logic_error>([&] { loop(/*with_own_step=*/true); }, "own step()"));
  steps(optimizer, net->weight, 100);
  EXPECT_TRUE(close(saved(optimizer, "master.0"), {0.9}, 1e-5));
}

TEST_P(Copies, ACheckpointReachesTheWrapperThroughItsInnerOptimizer) {
  const auto start = [](const nn::Linear& net) {
    return get_optimizer("sgd", net->parameters(), 1);
  };
  const AMPOptions options{.accumulation_steps = 2, .scaler = {.growth_interval = 7}};
  const nn::Linear first_net = one_weight(0);
  AMPOptimizer first(start(first_net), torch::kFloat16, options);
  first.set_schedule(linear_schedule(0, 100));
  first.track_average(0.9);
  steps(first, first_net->weight, 101, 0.25);
  std::stringstream file;
  save_checkpoint(file, 0, first_net, first.inner());

  for (const bool wraps_first : {true, false}) {
    const nn::Linear net = one_weight(0);
    const auto sgd = start(net);
    if (!wraps_first) load_checkpoint(std::stringstream(file.str()), net, sgd);
    AMPOptimizer resumed(sgd, torch::kFloat16, options);
    if (wraps_first) load_checkpoint(std::stringstream(file.str()), net, sgd);
    resumed.set_schedule(linear_schedule(0, 100));
    EXPECT_EQ(resumed.learning_rate(), 0.5);
    EXPECT_TRUE(identical(resumed.state_dict(), first.state_dict()));
  }
}

TEST_P(Copies, ALayerThatTrainedWithoutStateIsSavedWithTheTrainableOnes) {
  for (const bool wrapped : {false, true}) {
    const auto make = [] { return nn::Sequential(one_weight(1), one_weight(2), one_weight(3)); };
    nn::Sequential net = make();
    net->parameters()[0].requires_grad_(false);
    torch::optim::SGD sgd(net->parameters(), 1);
    net->forward(torch::ones({1, 1}, device())).sum().backward();
    wrapped ? void(AMPOptimizer(sgd, std::nullopt).step()) : void(sgd.step());
    sgd.zero_grad();
    for (int resumes = 0; resumes < 2; ++resumes) {
      net->parameters()[1].requires_grad_(false);
      std::stringstream file;
      save_checkpoint(file, 0, net, sgd, {.trainable_only = true});
      EXPECT_FALSE(load_weights(std::stringstream(file.str())).contains("0.weight"));
      net = make();
      for (const int frozen : {0, 1}) net->parameters()[frozen].requires_grad_(false);
      sgd.param_groups()[0].params() = net->parameters();
      load_checkpoint(file, net, sgd);
      EXPECT_TRUE(close(net->parameters()[1], {-1}));
    }
  }
}

/// Its `load` takes the saved count, and refuses one above `most`.
struct Counting : torch::optim::SGD {
  using SGD::SGD;
  void save(torch::serialize::OutputArchive& archive) const override {
    archive.write("count", count);
  }
  void load(torch::serialize::InputArchive& archive) override {
    c10::IValue saved;
    archive.read("count", saved);
    if (saved.toInt() > most) throw std::runtime_error("too many");
    count = saved.toInt();
  }
  std::int64_t count = 0;
  std::int64_t most = 100;
};

TEST_P(Copies, ALoadThatTheSecondOptimizerRefusesChangesNothing) {
  const nn::Linear a = one_weight(1);
  const nn::Linear b = one_weight(2);
  Counting first(a->parameters(), 1);
  Counting second(b->parameters(), 1);
  first.count = second.count = 7;
  std::stringstream file;
  save_checkpoint(file, 0, a, first, {.also = {{"second", b, second}}});
  first.count = second.count = second.most = 3;
  a->weight.data().fill_(5);
  EXPECT_ANY_THROW(load_checkpoint(file, a, first, {.also = {{"second", b, second}}}));
  EXPECT_EQ(first.count, 3);
  EXPECT_TRUE(close(a->weight, {5}));
}

TEST_P(Copies, ACustomSchedulesTableEndsWithItsLastUser) {
  std::weak_ptr<const std::vector<double>> table;
  {
    AMPOptimizer optimizer(get_optimizer("sgd", {parameter({0})}, 1));
    {
      const Schedule schedule = custom_schedule(500, [](std::int64_t /*step*/) { return 0.25; });
      table = schedule.factors;
      optimizer.set_schedule(schedule);
    }
    EXPECT_EQ(optimizer.learning_rate(), 0.25);
  }
  EXPECT_TRUE(table.expired());
}

TEST(LongRun, TheHeapStaysFlatInFp16) {
  const nn::Sequential net = small_mlp(torch::kCPU);
  auto [model, optimizer, criterion] = initialize(
      net, get_optimizer("adam", net->parameters(), 1e-3), nn::MSELoss(), torch::kFloat16);
  optimizer.track_average(0.99);
  optimizer.watch_precision();
  auto heap_after = [&, model = model, optimizer = optimizer,
                     criterion = criterion](int count) mutable {
    for (int step = 0; step < count; ++step) {
      const Tensor x = torch::randn({1 + step % 37, 8});
      optimizer.zero_grad();
      optimizer.backward(criterion(model(x), x.slice(1, 0, 4)));
      optimizer.step();
    }
    return static_cast<double>(mallinfo2().uordblks + mallinfo2().hblkhd);
  };
  const double before = heap_after(1000);
  EXPECT_LT(heap_after(4000) - before, 4000 * 10);
}

TEST(Groups, ManyCanBeAddedAndARepeatIsStillRefused) {
  const auto leaf = [] { return torch::zeros({1}).requires_grad_(); };
  const std::vector<std::shared_ptr<torch::optim::Optimizer>> optimizers = {
      get_optimizer("adam", {leaf()}, 1),
      std::make_shared<torch::optim::SGD>(std::vector{leaf()}, 1),
      join_optimizers(get_optimizer("adam", {leaf()}, 1), get_optimizer("sgd", {leaf()}, 1))};
  for (const auto& optimizer : optimizers) {
    for (int group = 0; group < 50; ++group) add_param_group(optimizer, {.params = {leaf()}});
    const Tensor listed = optimizer->param_groups()[20].params()[0];
    EXPECT_TRUE(throws([&] { add_param_group(optimizer, {.params = {listed}}); }, "earlier group"));
    optimizer->param_groups()[20].params().clear();
    add_param_group(optimizer, {.params = {listed}});
    EXPECT_TRUE(optimizer->param_groups().back().params()[0].is_same(listed));
  }
}

TEST(Releases, TheirOpenWindowsGiveTheSameNextUpdate) {
  for (const char* release : {"44b01be", "4b15e8b", "94ae4f2"}) {
    for (const char* kind : {"fp16", "weighted"}) {
      ReleaseRun run(kind);
      ExtraState extra;
      load_checkpoint(data_file(c10::str("release_", release, "_", kind, ".safetensors")), run.net,
                      run.optimizer, {.extra = &extra});
      run.train(ReleaseRun::kSavedAfter, ReleaseRun::kSavedAfter + 1);
      EXPECT_TRUE(close(run.values(), extra.tensors.at("next"), 1e-6)) << release << " " << kind;
    }
  }
}

}  // namespace
}  // namespace ampengine::test
