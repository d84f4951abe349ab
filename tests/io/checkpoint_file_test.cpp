#include <sys/resource.h>

#include <csignal>
#include <random>

#include "io/checkpoint_format.h"
#include "io/support.h"

namespace ampengine::test {
namespace {

namespace optim = torch::optim;
using std::runtime_error;
using torch::Tensor;

/// One of LibTorch's optimizers under a type that ampengine does not know.
struct OwnSgd : optim::SGD {
  using SGD::SGD;
};

std::shared_ptr<optim::Optimizer> make_optimizer(const std::string& name,
                                                 const std::vector<Tensor>& parameters, double lr) {
  if (name == "sgd")
    return std::make_shared<optim::SGD>(parameters, optim::SGDOptions(lr).momentum(0.9));
  if (name == "own")
    return std::make_shared<OwnSgd>(parameters, optim::SGDOptions(lr).momentum(0.9));
  if (name == "stock adam") return std::make_shared<optim::Adam>(parameters, lr);
  if (name == "stock adamw") return std::make_shared<optim::AdamW>(parameters, lr);
  return get_optimizer(name, parameters, lr);
}

struct Training {
  explicit Training(torch::Device device, const std::string& name = "adamw", bool narrow = false,
                    std::uint64_t seed = 1, double lr = 1e-3)
      : net(std::make_shared<TiedNet>(device, seed)),
        model(net, torch::kFloat16),
        optimizer(wrap(make_optimizer(name, net->parameters(), lr), narrow)) {}

  [[nodiscard]] AMPOptimizer wrap(const std::shared_ptr<optim::Optimizer>& inner,
                                  bool narrow) const {
    const GradScalerOptions scaler{.init_scale = 256, .growth_interval = 4};
    if (narrow)
      return std::get<1>(
          convert_to_naive_amp(net, inner, {.accumulation_steps = 2, .scaler = scaler}));
    return AMPOptimizer(inner, torch::kFloat16, {.accumulation_steps = 2, .scaler = scaler});
  }
  void train(int batches) {
    for (int i = 0; i < batches; ++i) {
      optimizer.zero_grad();
      optimizer.backward(TiedNet::loss(model), torch::randint(1, 9, {}).item<double>());
      optimizer.step();
    }
  }

  std::shared_ptr<TiedNet> net;
  AMPModel<TiedNet> model;
  AMPOptimizer optimizer;
};

class CheckpointFile : public WithFiles {
 protected:
  /// Expects loading to fail with `part` in its message, and to change nothing.
  void expect_refused(const std::string& part, Training& run,
                      const CheckpointOptions& options = {}) const {
    const std::vector<Tensor> before = run.net->values();
    const StateDict state = run.optimizer.state_dict();
    const Tensor random = at::detail::getDefaultCPUGenerator().get_state();
    EXPECT_TRUE(throws<runtime_error>(
        [&] { load_checkpoint(file_, run.model, run.optimizer, options); }, part));
    EXPECT_TRUE(identical(run.net->values(), before));
    EXPECT_TRUE(identical(run.optimizer.state_dict(), state));
    EXPECT_TRUE(identical(at::detail::getDefaultCPUGenerator().get_state(), random));
  }

  /// Rewrites the file with a valid checksum.
  void edit(const std::function<void(io::Contents&)>& change) const {
    io::Reader reader(io::open_source(file_));
    io::open_checkpoint(reader);
    io::Contents parts{.tensors = io::read_tensors(reader, [](const auto&) { return true; }),
                       .texts = reader.header().metadata};
    change(parts);
    io::write_tensors(file_, parts.tensors, parts.texts, /*sealed=*/true);
  }
};
AMPENGINE_TEST_ON_DEVICES(CheckpointFile);

// Saved in an open window, after three clean updates of a growth interval of four.
TEST_P(CheckpointFile, ResumingIsExact) {
  for (const char* name : {"adamw", "lamb", "sgd", "stock adam", "stock adamw", "own"}) {
    for (const bool narrow : {false, true}) {
      Training whole(device(), name, narrow);
      whole.optimizer.set_schedule(cosine_schedule(2, 9));
      whole.train(7);
      save_checkpoint(file_, 41, whole.model, whole.optimizer);
      whole.train(6);

      Training resumed(device(), name, narrow, /*seed=*/2, /*lr=*/0.1);
      resumed.train(3);
      EXPECT_EQ(load_checkpoint(file_, resumed.net, resumed.optimizer), 41);
      EXPECT_EQ(resumed.optimizer.inner().param_groups()[0].options().get_lr(), 1e-3);
      resumed.train(1);
      EXPECT_EQ(resumed.optimizer.scaler().get_scale(), 512);
      resumed.train(5);
      EXPECT_TRUE(identical(resumed.net->values(), whole.net->values())) << name << narrow;
    }
  }
  EXPECT_TRUE(warnings_.empty());
}

TEST_P(CheckpointFile, MastersAndMomentsComeBackInFp32) {
  const auto make = [](double value) {
    auto net = std::make_shared<torch::nn::Module>();
    net->register_parameter("w", tensor({value, value}));
    return std::pair(net, get_optimizer("adam", net->parameters(), 0,
                                        {.betas = {0.5, 0}, .weight_decay = value}));
  };
  const auto [net, adam] = make(1 + 0x1p-20);
  auto [model, optimizer] = convert_to_naive_amp(net, adam, {.dtype = torch::kBFloat16});
  net->parameters()[0].mutable_grad() = tensor({1e-5, 1e-5});
  optimizer.step();
  net->parameters()[0].data()[1] = 3;
  save_checkpoint(file_, 0, model, optimizer);

  const auto [other, other_adam] = make(7);
  auto [other_model, other_optimizer] =
      convert_to_naive_amp(other, other_adam, {.dtype = torch::kBFloat16});
  load_checkpoint(file_, other_model, other_optimizer);
  EXPECT_TRUE(identical(other_optimizer.state_dict(), optimizer.state_dict()));
  EXPECT_TRUE(close(moment(*other_adam, 0, "exp_avg_sq"), {1e-10, 1e-10}));

  const auto [plain, plain_adam] = make(7);
  plain->to(torch::kCPU);
  load_checkpoint(file_, *plain, plain_adam);
  EXPECT_TRUE(identical(plain->parameters()[0], tensor({1 + 0x1p-20, 3})));
  EXPECT_TRUE(identical(moment(*plain_adam, 0), moment(*adam, 0)));
}

TEST_P(CheckpointFile, StateFollowsNamesNotPlaces) {
  torch::nn::Linear net(2, 2);
  const Tensor temperature = parameter({5}, {1});
  FusedAdam saved({{.params = {net->weight, temperature}, .config = {.lr = 0.5}},
                   {.params = {net->bias}, .config = {.lr = 0.25}}});
  net(torch::randn({3, 2})).square().sum().backward();
  saved.step();
  save_checkpoint(file_, 0, net, saved);

  const Tensor other_temperature = parameter({0});
  FusedAdam loaded({{.params = {net->bias}}, {.params = {other_temperature, net->weight}}});
  load_checkpoint(file_, net, loaded);
  EXPECT_TRUE(identical(moment(loaded, 0), moment(saved, 2)));
  EXPECT_TRUE(identical(moment(loaded, 2), moment(saved, 0)));
  EXPECT_TRUE(identical(other_temperature, temperature));
  EXPECT_EQ(loaded.config(0).lr, 0.25);
  EXPECT_EQ(loaded.config(1).lr, 0.5);
  EXPECT_EQ(load_checkpoint(file_, net), 0);

  FusedAdam joined(std::vector{net->weight, net->bias, temperature});
  EXPECT_TRUE(
      throws<runtime_error>([&] { load_checkpoint(file_, net, joined); }, "different options"));
}

TEST_P(CheckpointFile, StreamsSchedulersScalersAndExtras) {
  auto net = small_mlp(device());
  optim::SGD sgd(net->parameters(), 1);
  optim::StepLR scheduler(sgd, 2, 0.5);
  for (int i = 0; i < 4; ++i) scheduler.step();
  GradScaler scaler({.init_scale = 32});
  ExtraState extra{.scalars = {{"best", -kInf}, {"third", 1.0 / 3}},
                   .texts = {{"third", "naïve\n\"x\""}},
                   .tensors = {{"order", torch::randperm(5)}}};
  std::stringstream stream;
  save_checkpoint(stream, -3, net, sgd,
                  {.scheduler = &scheduler, .scaler = &scaler, .extra = &extra});
  save_checkpoint(stream, INT64_MAX, net);

  optim::SGD new_sgd(net->parameters(), 7);
  optim::StepLR new_scheduler(new_sgd, 2, 0.5);
  GradScaler new_scaler;
  ExtraState loaded{.scalars = {{"stale", 1}}};
  PipeBuffer pipe(stream.str());
  std::istream input(&pipe);
  EXPECT_EQ(load_checkpoint(input, net, new_sgd,
                            {.scheduler = &new_scheduler, .scaler = &new_scaler, .extra = &loaded}),
            -3);
  EXPECT_EQ(load_checkpoint(input, net), INT64_MAX);
  EXPECT_EQ(new_scaler.get_scale(), 32);
  EXPECT_EQ(loaded.scalars, extra.scalars);
  EXPECT_EQ(loaded.texts, extra.texts);
  EXPECT_TRUE(identical(loaded.tensors.at("order"), extra.tensors.at("order")));
  new_scheduler.step();
  EXPECT_EQ(new_sgd.param_groups()[0].options().get_lr(), 0.25);
}

TEST_P(CheckpointFile, AMisfitListsEveryNameAndChangesNothing) {
  Training run(device());
  run.train(2);
  const auto wide = std::make_shared<TiedNet>(device(), 1, 7);
  wide->register_buffer("theirs", torch::ones(1));
  run.net->register_buffer("ours", torch::ones(1));
  save_checkpoint(file_, 0, wide);
  expect_refused(
      R"(missing "ours"; unexpected "theirs"; misshapen "head" (Float [5, 7] in the file)", run);
  expect_refused("misshapen", run, {.strict = false});

  const TiedNet other(device(), 2);
  save_checkpoint(file_, 5, other);
  expect_refused(R"(missing "ours", "optimizer". To load the rest)", run);
  EXPECT_EQ(load_checkpoint(file_, run.model, run.optimizer, {.strict = false}), 5);
  EXPECT_TRUE(identical(run.net->parameters(), other.parameters()));
  EXPECT_EQ(warnings_.size(), 1);

  const Training stock(device(), "sgd");
  save_checkpoint(file_, 0, stock.model, stock.optimizer);
  expect_refused("the same kind", run, {.strict = false});
}

TEST_P(CheckpointFile, DamageAndNewerVersionsAreRefused) {
  Training run(device());
  run.train(3);
  save_checkpoint(file_, 1, run.model, run.optimizer);
  run.train(2);
  const std::string whole = contents();
  for (std::size_t place = 0; place < whole.size(); place += 97) {
    std::string damaged = whole;
    damaged[place] ^= 1;
    write(damaged);
    expect_refused("run.safetensors", run);
    write(whole.substr(0, place));
    expect_refused(place == 0 ? "is empty" : "cut short", run);
  }
  write(whole.substr(0, whole.size() - 1) + static_cast<char>(~whole.back()));
  EXPECT_TRUE(throws<DamagedFile>([&] { load_checkpoint(file_, run.model); }, "checksum"));
  write(whole);
  edit([](io::Contents& parts) { parts.texts[io::kVersionKey] = "99"; });
  expect_refused("format version 99", run);
}

// What a fuzzer cannot reach past the checksum.
TEST_P(CheckpointFile, WrongValuesUnderAValidChecksumLoadOrChangeNothing) {
  Training run(device(), "adamw", /*narrow=*/true);
  run.optimizer.set_schedule(cosine_schedule(2, 9));
  run.train(3);
  save_checkpoint(file_, 1, run.model, run.optimizer);
  const std::string whole = contents();
  const std::vector<std::string> texts = {"", "-1", "nan", "inf", "0", "0.5", "1e300", "7", "x"};
  const std::vector<Tensor> tensors = {torch::ones({}), torch::ones({0}),
                                       torch::ones({6}, torch::kComplexFloat),
                                       torch::ones({5056}, torch::kUInt8)};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a test must repeat
  const auto change = [&](auto& map, const auto& values) {
    const auto item = std::next(map.begin(), static_cast<std::ptrdiff_t>(random() % map.size()));
    item->second = values[random() % values.size()];
    if (random() % 4 == 0) map.erase(item);
  };
  int refused = 0;
  for (int i = 0; i < 150; ++i) {
    write(whole);
    edit([&](io::Contents& parts) {
      i % 3 == 0 ? change(parts.tensors, tensors) : change(parts.texts, texts);
    });
    Training target(device(), "adamw", /*narrow=*/true, /*seed=*/2);
    try {
      load_checkpoint(file_, target.model, target.optimizer);
    } catch (const runtime_error&) {
      ++refused;
      const Training fresh(device(), "adamw", /*narrow=*/true, /*seed=*/2);
      ASSERT_TRUE(identical(target.net->values(), fresh.net->values()));
      ASSERT_TRUE(identical(target.optimizer.state_dict(), fresh.optimizer.state_dict()));
    }
  }
  EXPECT_GT(refused, 75);
}

TEST_P(CheckpointFile, NamesDoNotFollowTheGlobalLocale) {
  struct Grouped : std::numpunct<char> {
   protected:
    [[nodiscard]] std::string do_grouping() const override { return "\1"; }
  };
  torch::nn::Module net;
  for (int i = 0; i < 11; ++i) net.register_parameter("p" + std::to_string(i), parameter({1}, {1}));
  FusedAdam saved(net.parameters());
  FusedAdam loaded(net.parameters());
  saved.step();
  const std::locale before = std::locale::global(std::locale(std::locale::classic(), new Grouped));
  save_checkpoint(file_, 0, net, saved);
  std::locale::global(before);
  load_checkpoint(file_, net, loaded);
  EXPECT_EQ(steps_taken(loaded, 10), 1);
}

struct Unsavable : optim::Optimizer {
  explicit Unsavable(const std::vector<Tensor>& parameters)
      : Optimizer(parameters, std::make_unique<optim::SGDOptions>(1)) {}
  Tensor step(LossClosure /*closure*/) override { return {}; }
};

TEST_P(CheckpointFile, AFailedSaveLeavesTheEarlierFile) {
  Training run(device());
  save_checkpoint(file_, 1, run.model);
  const std::string earlier = contents();

  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  const rlimit full_disk{.rlim_cur = 3000, .rlim_max = limit.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &full_disk);
  const auto failed =
      throws<runtime_error>([&] { save_checkpoint(file_, 2, run.model); }, "File too large");
  setrlimit(RLIMIT_FSIZE, &limit);
  EXPECT_TRUE(failed);

  Unsavable unsavable(run.net->linear->parameters());
  EXPECT_TRUE(
      throws([&] { save_checkpoint(file_, 2, run.model, unsavable); }, "save() writes nothing"));
  ExtraState extra{.texts = {{"name", "\xff"}}};
  EXPECT_TRUE(
      throws([&] { save_checkpoint(file_, 2, run.model, {}, {.extra = &extra}); }, "not UTF-8"));
  EXPECT_TRUE(throws<runtime_error>([&] { save_checkpoint(folder_ / "no/file", 2, run.model); },
                                    "No such file"));
  EXPECT_TRUE(
      throws<runtime_error>([&] { save_checkpoint(folder_, 2, run.model); }, "Is a directory"));
  EXPECT_EQ(contents(), earlier);
  EXPECT_EQ(std::ranges::distance(std::filesystem::directory_iterator(folder_)), 1);
}

TEST_P(CheckpointFile, ALinkAndItsFilesPermissionsStay) {
  namespace fs = std::filesystem;
  const TiedNet net(device());
  write("old");
  fs::permissions(file_, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink(file_.filename(), folder_ / "latest");
  save_checkpoint(folder_ / "latest", 8, net);
  EXPECT_EQ(load_checkpoint(file_.string(), net), 8);
  EXPECT_EQ(fs::status(file_).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

// The file is never regenerated: it stands for those that users have.
TEST_P(CheckpointFile, Version1StillOpens) {
  torch::nn::Linear net(2, 1);
  net->to(device());
  auto [model, optimizer] = convert_to_naive_amp(net, get_optimizer("adamw", net->parameters(), 9),
                                                 {.accumulation_steps = 2});
  ExtraState extra;
  EXPECT_EQ(
      load_checkpoint(data_file("version_1.safetensors"), model, optimizer, {.extra = &extra}), 3);
  const StateDict state = optimizer.state_dict();
  EXPECT_TRUE(close(state.tensors.at("master.0"), {1 + 0x1p-20 - 0.25, 2 - 0.25}, 0));
  EXPECT_TRUE(close(state.tensors.at("state.1.exp_avg"), {0.5}, 0));
  EXPECT_TRUE(close(state.tensors.at("window.grad.0"), {1, 1}, 0));
  EXPECT_EQ(state.scalars.at("grad_scaler.clean_steps"), 1);
  EXPECT_EQ(optimizer.learning_rate(), 0.5);
  EXPECT_EQ(extra.scalars.at("position"), 12);
  EXPECT_EQ(extra.texts.at("data"), "book.txt");
  EXPECT_TRUE(close(extra.tensors.at("order"), {2, 0, 1}));
  const Tensor next = torch::rand({3});
  torch::manual_seed(5);
  EXPECT_TRUE(identical(next, torch::rand({3})));
}

}  // namespace
}  // namespace ampengine::test
