// Files that are damaged, come from newer writers, or are saved late or large.
#include <random>

#include "io/header.h"
#include "io/support.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

class UnusualFiles : public WithFiles {};
AMPENGINE_TEST_ON(UnusualFiles, "cpu");

TEST_P(UnusualFiles, TypesThatTheModelDoesNotAskForAreUnexpected) {
  for (const auto& [type, count] : std::map<std::string, int>{{"F8_E8M0", 6},
                                                              {"F8_E4M3FNUZ", 6},
                                                              {"F8_E5M2FNUZ", 6},
                                                              {"F4", 12},
                                                              {"F6_E2M3", 8},
                                                              {"F6_E3M2", 8}}) {
    const float two = 2;
    write(file_of(c10::str(R"({"weight":{"dtype":"F32","shape":[1,1],"data_offsets":[0,4]},)",
                           R"("scales":{"dtype":")", type, R"(","shape":[)", count,
                           R"(],"data_offsets":[4,10]}})"),
                  std::string(reinterpret_cast<const char*>(&two), 4) + "abcdef"));
    const torch::nn::Linear net(torch::nn::LinearOptions(1, 1).bias(false));
    EXPECT_EQ(load_weights(file_, net, {.strict = false}).unexpected,
              std::vector<std::string>{"scales"});
    EXPECT_TRUE(close(net->weight, {2}));
    if (type.starts_with("F6")) {
      EXPECT_TRUE(throws<std::runtime_error>([&] { load_weights(file_); }, "has the type " + type));
      continue;
    }
    save_weights(file_, load_weights(file_));
    EXPECT_NE(contents().find(c10::str('"', type, R"(","shape":[)", count, "]")),
              std::string::npos);
    EXPECT_TRUE(contents().ends_with("abcdef"));
  }
}

TEST_P(UnusualFiles, AHeaderMayHaveWhatPythonsReaderPassesOver) {
  const std::string fields = R"("dtype":"U8","shape":[1],"data_offsets":[0,1])";
  for (const std::string& json :
       {R"( {"a":{)" + fields + "}}", "\n\t\r {\"a\":{" + fields + "}}\n",
        R"({"a":{)" + fields + R"(,"x":1,"x":"2"}})",
        R"({"a":{"x":{"y":[1,-2,0.5,null,true,{"dtype":3}]},)" + fields + "}}",
        R"({"a":{)" + fields + R"(,"x":)" + std::string(125, '[') + std::string(125, ']') + "}}"}) {
    write(file_of(json, "\7"));
    EXPECT_TRUE(close(load_weights(file_).at("a"), {7})) << json;
  }
  write(file_of(
      R"({"a":{"x":)" + std::string(126, '[') + std::string(126, ']') + "," + fields + "}}", "\7"));
  EXPECT_TRUE(throws<DamagedFile>([&] { load_weights(file_); }, "127 levels"));
}

TEST_P(UnusualFiles, AnySmallDamageToACheckpointIsADamagedFile) {
  const torch::nn::Linear net(2, 1);
  AMPOptimizer optimizer(get_optimizer("adam", net->parameters(), 0.1));
  optimizer.backward(net->weight.mean() * 0.25);
  optimizer.step();
  std::ostringstream file;
  save_checkpoint(file, 1, net, optimizer);
  const std::string sound = file.str();
  std::uint64_t header = 0;
  std::memcpy(&header, sound.data(), sizeof(header));
  ASSERT_GT(header, 1000);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a test must repeat
  int others = 0;
  for (std::size_t place = 0; place < sound.size(); place += place < header + 16 ? 1 : 61) {
    for (const unsigned flip : {1U, 1U << (1 + random() % 7)}) {
      std::string bytes = sound;
      bytes[place] = static_cast<char>(static_cast<unsigned char>(bytes[place]) ^ flip);
      for (const bool whole : {true, false}) {
        try {
          whole ? void(load_checkpoint(std::istringstream(bytes), net, optimizer))
                : void(load_weights(std::istringstream(bytes), net));
          ADD_FAILURE() << "byte " << place << " was not noticed";
        } catch (const DamagedFile&) {
          continue;
        } catch (const std::exception& error) {
          if (++others == 1) ADD_FAILURE() << "byte " << place << ": " << error.what();
        }
      }
    }
  }
  EXPECT_EQ(others, 0);
}

/// Made before `main`, and so destroyed after all that the library and LibTorch make at first use.
struct TrainsAndSavesAtExit {
  TrainsAndSavesAtExit() = default;
  TrainsAndSavesAtExit(const TrainsAndSavesAtExit&) = delete;
  TrainsAndSavesAtExit& operator=(const TrainsAndSavesAtExit&) = delete;
  ~TrainsAndSavesAtExit() {
    if (work) work();
  }
  std::function<void()> work;
};
TrainsAndSavesAtExit at_exit;

TEST_P(UnusualFiles, AGlobalObjectsDestructorCanStepAndSave) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [&] {
    TearDown();  // this process has a folder of its own
    const auto net = small_mlp(torch::kCPU);
    const AMPModel model(net, torch::kBFloat16);
    AMPOptimizer optimizer(get_optimizer("adam", net->parameters(), 0.1), torch::kBFloat16);
    // Not at exit: by then LibTorch's autograd engine is gone.
    optimizer.backward(model(torch::rand({2, 8})).sum());
    at_exit.work = [model, optimizer]() mutable {
      const torch::NoGradGuard no_grad;
      std::cerr << "loss " << model(torch::rand({2, 8})).sum().item<double>() << '\n';
      optimizer.step();
      std::stringstream file;
      save_checkpoint(file, static_cast<std::int64_t>(steps_taken(optimizer.inner(), 0)), model,
                      optimizer);
      std::cerr << "saved step " << load_checkpoint(file, model) << '\n';
    };
    at_exit.work();
    std::exit(0);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "saved step 2");
}

/// `count` parameters of one element, with names of at least `length` characters.
std::shared_ptr<torch::nn::Module> many_parameters(int count, std::size_t length) {
  auto net = std::make_shared<torch::nn::Module>();
  for (int i = 0; i < count; ++i) {
    net->register_parameter(std::string(length, 'p') + std::to_string(i), torch::zeros({1}))
        .mutable_grad() = torch::ones({1});
  }
  return net;
}

class ManyParameters : public WithFiles {};
AMPENGINE_TEST_ON(ManyParameters, "portable");  // which runs once, unlike "cpu"

TEST_P(ManyParameters, AHundredThousandAreSaved) {
  const auto net = many_parameters(100'000, 12);
  AMPOptimizer optimizer(get_optimizer("adam", net->parameters(), 0.5), std::nullopt, {}, net);
  optimizer.step();
  save_checkpoint(file_, 3, net, optimizer);
  optimizer.step();
  EXPECT_EQ(load_checkpoint(file_, net, optimizer), 3);
  EXPECT_TRUE(close(net->parameters().back(), {-0.5}));
  EXPECT_EQ(warnings_.size(), 0);
}

TEST_P(ManyParameters, TooManyToSaveAreWarnedOfWhenWrapping) {
  const auto net = many_parameters(1000, 20'000);
  AMPOptimizer optimizer(get_optimizer("adam", net->parameters(), 0.5), std::nullopt, {}, net);
  ASSERT_EQ(warnings_.size(), 1);
  EXPECT_NE(warnings_[0].find("a checkpoint has room for"), std::string::npos);
  optimizer.step();
  EXPECT_TRUE(throws([&] { save_checkpoint(file_, 3, net, optimizer); }, "is larger than"));
}

TEST_P(ManyParameters, AHeaderPastTheLimitOnEntriesIsRefused) {
  std::string many = R"({"__metadata__":{"":"")";
  for (std::size_t i = 0; i < io::kMaxEntries; ++i) many += ",\"" + std::to_string(i) + R"(":"")";
  write(file_of(many + "}}"));
  EXPECT_TRUE(throws<DamagedFile>([&] { load_weights(file_); }, "metadata entries"));
}

TEST_P(ManyParameters, AllThatOverflowedAreNamed) {
  const auto net = many_parameters(4000, 1);
  for (const Tensor& parameter : net->parameters()) parameter.grad().fill_(kInf);
  AMPOptimizer optimizer(get_optimizer("adam", net->parameters(), 0.5), std::nullopt, {}, net);
  optimizer.step();
  EXPECT_EQ(optimizer.last_overflow(), net->named_parameters().keys());
}

}  // namespace
}  // namespace ampengine::test
