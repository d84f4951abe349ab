#include "io/support.h"

namespace ampengine::test {
namespace {

using std::runtime_error;
using torch::Tensor;
using Tensors = std::map<std::string, Tensor>;

class Weights : public WithFiles {};
AMPENGINE_TEST_ON_DEVICES(Weights);

TEST_P(Weights, EveryTypeAndLayoutComesBack) {
  const Tensor grid = torch::arange(6, device()).view({2, 3});
  Tensors tensors = {{"empty", torch::ones({2, 0})},
                     {"scalar", tensor({4})[0]},
                     {"expanded", grid[0].expand({4, 3})},
                     {"large", torch::randn({(5 << 20) + 3}, device())}};
  for (const auto type : {torch::kBool, torch::kUInt8, torch::kInt8, torch::kInt16, torch::kInt32,
                          torch::kInt64, torch::kFloat16, torch::kBFloat16, torch::kFloat32,
                          torch::kFloat64, torch::kFloat8_e4m3fn}) {
    tensors[c10::toString(type)] = grid.to(type).t();
  }
  save_weights(file_, tensors);
  PipeBuffer pipe(contents());
  for (const Tensors& loaded : {load_weights(file_), load_weights(std::istream(&pipe))}) {
    EXPECT_TRUE(identical(StateDict{.tensors = loaded}, StateDict{.tensors = tensors}));
  }
  EXPECT_TRUE(throws([&] { save_weights(file_, {{"s", grid.to_sparse()}}); }, "cannot hold"));
}

TEST_P(Weights, ATiedWeightHasAllItsNamesAndNeedsOne) {
  const TiedNet saved(device());
  save_weights(file_, saved);
  Tensors tensors = load_weights(file_);
  EXPECT_TRUE(identical(tensors.at("head"), tensors.at("embedding.weight")));
  EXPECT_EQ(tensors.at("norm.num_batches_tracked").dtype(), torch::kInt64);

  const TiedNet loaded(device(), 2);
  tensors["head"] = tensors["head"] + 1;
  save_weights(file_, tensors);
  EXPECT_TRUE(throws<runtime_error>([&] { load_weights(file_, loaded); }, "one tied tensor"));
  tensors.erase("head");
  save_weights(file_, tensors);
  load_weights(file_, loaded);
  EXPECT_TRUE(identical(loaded.values(), saved.values()));

  save_checkpoint(file_, 1, saved);
  EXPECT_EQ(load_weights(file_).size(), tensors.size() + 1);
  const TiedNet from_checkpoint(device(), 3);
  load_weights(file_, from_checkpoint);
  EXPECT_TRUE(identical(from_checkpoint.values(), saved.values()));
}

TEST_P(Weights, AFileWithoutMetadataLoads) {
  const std::array<float, 2> values = {1e5, 2};
  write(file_of(R"({"weight":{"dtype":"F32","shape":[1,2],"data_offsets":[0,8]}})",
                {reinterpret_cast<const char*>(values.data()), 8}));
  torch::nn::Linear net(2, 1);
  net->to(device());
  EXPECT_TRUE(throws<runtime_error>([&] { load_weights(file_, net, {}); }, "missing \"bias\""));
  EXPECT_EQ(load_weights(file_, net, {.strict = false}).missing, std::vector<std::string>{"bias"});
  EXPECT_TRUE(close(net->weight, {1e5, 2}));
  EXPECT_EQ(load_checkpoint(file_, torch::nn::Linear(torch::nn::LinearOptions(2, 1).bias(false))),
            0);
  net->to(torch::kFloat16);
  EXPECT_TRUE(throws<runtime_error>([&] { load_weights(file_, net, {.strict = false}); },
                                    "too large for the model's fp16"));
}

TEST_P(Weights, AnotherTypeLoadsWhereItsValuesFit) {
  const auto load_as = [&](const Tensor& stored, torch::Dtype type) {
    const auto net = std::make_shared<torch::nn::Module>();
    const Tensor first = net->register_buffer("a", torch::zeros({1}, device()));
    const Tensor buffer =
        net->register_buffer("b", torch::zeros_like(stored, torch::dtype(type).device(device())));
    save_weights(file_, {{"a", torch::ones({1})}, {"b", stored}});
    try {
      load_weights(file_, net);
    } catch (const runtime_error&) {
      EXPECT_EQ(first.item<double>(), 0);
      throw;
    }
    return buffer;
  };
  const auto whole = [](std::int64_t value, torch::Dtype type = torch::kInt64) {
    return torch::cat({torch::zeros({300'000}, type), torch::full({1}, value, type)});
  };
  EXPECT_TRUE(identical(load_as(whole(-2'000'000'000), torch::kInt32),
                        whole(-2'000'000'000, torch::kInt32)));
  EXPECT_TRUE(identical(load_as(whole(7, torch::kFloat32), torch::kInt8), whole(7, torch::kInt8)));
  EXPECT_TRUE(identical(load_as(whole(1, torch::kUInt8), torch::kBool), whole(1, torch::kBool)));
  EXPECT_TRUE(identical(load_as(whole(256), torch::kBFloat16), whole(256, torch::kBFloat16)));
  EXPECT_TRUE(
      close(load_as(tensor({1.001, -kInf, -0x1.fffffep127}), torch::kBFloat16), {1, -kInf, -kInf}));
  const std::vector<std::pair<Tensor, torch::Dtype>> misfits = {
      {whole(5'000'000'000), torch::kInt32},
      {whole(-1, torch::kInt8), torch::kUInt8},
      {whole(2), torch::kBool},
      {whole(257), torch::kBFloat16},
      {whole((1L << 53) + 1), torch::kFloat64},
      {tensor({0.5}), torch::kInt64},
      {tensor({kNaN}), torch::kInt32},
      {tensor({1e300}, torch::kFloat64), torch::kFloat32}};
  for (const auto& misfit : misfits)
    EXPECT_TRUE(throws<runtime_error>([&] { load_as(misfit.first, misfit.second); }, "\"b\" "))
        << misfit.second;
}

TEST_P(Weights, OtherFilesAreNamed) {
  file_ = folder_ / "it's $(mine).pt";
  torch::save(torch::ones(1), file_.string());
  EXPECT_TRUE(throws<runtime_error>([&] { load_weights(file_); }, "python -c 'import"));
  EXPECT_TRUE(throws<runtime_error>([&] { load_weights(file_); }, R"(/it'\''s $(mine).pt' ')"));
  write("version https://example.invalid/spec/v1\n");
  EXPECT_TRUE(throws<runtime_error>([&] { load_weights(file_); }, "Git LFS pointer"));
  EXPECT_TRUE(throws<runtime_error>([&] { load_weights(folder_); }, "a directory without"));
  EXPECT_TRUE(throws<runtime_error>([&] { load_weights("absent"); },
                                    "load_weights: \"absent\": cannot open it: No such file"));
}

TEST_P(Weights, APipeThatClaimsATerabyteIsOnlyCutShort) {
  PipeBuffer pipe(file_of(
      R"({"a":{"dtype":"U8","shape":[1099511627776],"data_offsets":[0,1099511627776]}})", "x"));
  EXPECT_TRUE(throws<runtime_error>([&] { load_weights(std::istream(&pipe)); }, "cut short"));
}

}  // namespace
}  // namespace ampengine::test
