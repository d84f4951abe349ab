// Compact state in checkpoints and state dicts, and its conversion to and from full state.
#include "io/checkpoint_format.h"
#include "io/support.h"
#include "support/compact_reference.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

struct ConvolutionRun {
  ConvolutionRun(torch::Device device, bool compact,
                 at::MemoryFormat format = at::MemoryFormat::Contiguous, std::uint64_t seed = 1)
      : net(make_net(device, format, seed)),
        optimizer(std::get<1>(convert_to_naive_amp(
            net, get_optimizer("adamw", net->parameters(), 0.01, {.compact_state = compact}),
            {.dtype = torch::kBFloat16, .clip_grad_norm = 1, .accumulation_steps = 2}))) {}

  static torch::nn::Conv2d make_net(torch::Device device, at::MemoryFormat format,
                                    std::uint64_t seed) {
    torch::manual_seed(seed);
    torch::nn::Conv2d net(30, 41, 3);
    net->to(device);
    net->weight.set_data(net->weight.detach().contiguous(format));
    return net;
  }
  void train(int batches) {
    for (int i = 0; i < batches; ++i) {
      optimizer.zero_grad();
      // Sizes that differ by input channel show a scale that is applied to the wrong group.
      const Tensor slopes =
          torch::randn(net->weight.sizes()) * torch::logspace(-1, 0, 30).view({30, 1, 1});
      optimizer.backward((net->weight * slopes.to(net->weight.device())).sum() + net->bias.sum());
      optimizer.step();
    }
  }
  [[nodiscard]] Tensor saved(const std::string& name) const {
    return optimizer.state_dict().tensors.at(name).flatten();
  }

  torch::nn::Conv2d net;
  AMPOptimizer optimizer;
};

class CompactFile : public WithFiles {};
AMPENGINE_TEST_ON_DEVICES(CompactFile);

TEST_P(CompactFile, ResumesExactlyInAnyMemoryFormatAndInAnOpenWindow) {
  for (const auto format : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}) {
    for (const int batches : {0, 4, 5}) {
      ConvolutionRun whole(device(), true, format);
      whole.train(batches);
      save_checkpoint(file_, 0, whole.net, whole.optimizer);
      whole.train(5);
      ConvolutionRun resumed(device(), true, format, 2);
      load_checkpoint(file_, resumed.net, resumed.optimizer);
      resumed.train(5);
      EXPECT_TRUE(identical(resumed.net->parameters(), whole.net->parameters()));
      EXPECT_TRUE(identical(resumed.optimizer.state_dict(), whole.optimizer.state_dict()));
    }
  }
}

TEST_P(CompactFile, ResumesExactlyWithoutMastersWhereTheStepWorksOnACopy) {
  const auto run = [&](bool resume) {
    ConvolutionRun parts(device(), true, at::MemoryFormat::ChannelsLast);
    parts.optimizer =
        AMPOptimizer(get_optimizer("adam", parts.net->parameters(), 0.01, {.compact_state = true}),
                     torch::kBFloat16, {.accumulation_steps = 2});
    if (resume) {
      load_checkpoint(file_, parts.net, parts.optimizer);
    } else {
      parts.train(4);
      save_checkpoint(file_, 0, parts.net, parts.optimizer);
    }
    parts.train(2);
    return parts.optimizer.state_dict();
  };
  const StateDict whole = run(false);
  EXPECT_TRUE(identical(run(true), whole));
}

TEST_P(CompactFile, AFullLoadAfterACompactOneKeepsEveryDigit) {
  ConvolutionRun full(device(), false);
  full.train(2);
  const StateDict state = full.optimizer.state_dict();
  full.optimizer.load_state_dict(ConvolutionRun(device(), true).optimizer.state_dict());
  full.optimizer.load_state_dict(state);
  EXPECT_TRUE(identical(full.optimizer.state_dict(), state));
}

TEST_P(CompactFile, ConvertsBothWaysAndIsUnderHalfTheSize) {
  ConvolutionRun full(device(), false);
  full.train(6);
  save_checkpoint(file_, 0, full.net, full.optimizer);
  const std::size_t full_size = contents().size();

  ConvolutionRun compact(device(), true, at::MemoryFormat::Contiguous, 2);
  load_checkpoint(file_, compact.net, compact.optimizer);
  const DecodedState state(compact.optimizer.state_dict(), compact.net->weight);
  const Tensor m = full.saved("state.0.exp_avg").cpu();
  EXPECT_TRUE(identical(compact.net->parameters(), full.net->parameters()));
  EXPECT_TRUE(close(state.w, full.saved("master.0"), 0x1p-15));
  EXPECT_TRUE(close(state.first_code, 254 * m / (m.abs() + state.first_scale), 0, 0.501));
  EXPECT_TRUE(
      close(state.root_code,
            (255 * full.saved("state.0.exp_avg_sq").cpu().sqrt() / state.root_scale).clamp_min(1),
            0, 0.501));
  save_checkpoint(file_, 0, compact.net, compact.optimizer);
  EXPECT_LT(contents().size(), full_size / 2);

  for (const bool from_file : {true, false}) {
    ConvolutionRun back(device(), false, at::MemoryFormat::ChannelsLast, 3);
    if (from_file) {
      load_checkpoint(file_, back.net, back.optimizer);
    } else {
      back.optimizer.load_state_dict(compact.optimizer.state_dict());
      load_weights(file_, back.net);
    }
    dynamic_cast<FusedAdam&>(back.optimizer.inner())
        .configure(0, {.lr = 0, .betas = {1 - 1e-15, 1 - 1e-15}});
    back.train(2);
    EXPECT_TRUE(identical(back.net->parameters(), full.net->parameters()));
    EXPECT_TRUE(close(back.saved("master.0"), state.w, 0x1p-23));
    EXPECT_TRUE(close(back.saved("state.0.exp_avg"), state.m, 1e-6, 1e-9));
    EXPECT_TRUE(close(back.saved("state.0.exp_avg_sq").sqrt(), state.root, 1e-5));
  }
  EXPECT_TRUE(close(load_weights(file_).at("weight").flatten(), state.w, 0x1p-23));
}

TEST_P(CompactFile, AnotherMemoryFormatGetsTheSameMoments) {
  ConvolutionRun saved(device(), true, at::MemoryFormat::ChannelsLast);
  saved.train(6);
  save_checkpoint(file_, 0, saved.net, saved.optimizer);
  ConvolutionRun full(device(), false);
  load_checkpoint(file_, full.net, full.optimizer);
  ConvolutionRun reference(device(), false);
  reference.train(6);
  const Tensor root = reference.saved("state.0.exp_avg_sq").sqrt();
  const double code = root.max().item<double>() / 240;
  EXPECT_TRUE(close(full.saved("state.0.exp_avg_sq").sqrt(), root, 0, 4 * code));

  ConvolutionRun compact(device(), true);
  load_checkpoint(file_, compact.net, compact.optimizer);
  dynamic_cast<FusedAdam&>(compact.optimizer.inner())
      .configure(0, {.lr = 0, .betas = {1 - 1e-15, 1 - 1e-15}});
  compact.train(2);
  EXPECT_TRUE(close(DecodedState(compact.optimizer.state_dict(), compact.net->weight).root, root, 0,
                    6 * code));
}

TEST_P(CompactFile, PartsOfTheWrongTypeOrShapeAreRefusedAndChangeNothing) {
  ConvolutionRun run(device(), true, at::MemoryFormat::ChannelsLast);
  run.train(2);
  save_checkpoint(file_, 0, run.net, run.optimizer);
  io::Reader reader(io::open_source(file_));
  io::Contents good{.tensors = io::read_tensors(
                        reader, [](const std::string& name) { return name != "checksum"; }),
                    .texts = reader.header().metadata};
  run.train(2);
  const StateDict before = run.optimizer.state_dict();
  for (const std::string name : {"remainder.weight", "optimizer.state.weight.first_codes",
                                 "optimizer.state.weight.root_codes",
                                 "optimizer.state.weight.scales", "optimizer.state.weight.order"}) {
    const Tensor& part = good.tensors.at(name);
    std::vector wrong = {part.to(torch::kFloat32), part.slice(0, 1)};
    if (name.ends_with("order")) wrong.push_back(torch::ones_like(part));
    for (const Tensor& value : wrong) {
      io::Tensors tensors = good.tensors;
      tensors[name] = value;
      io::write_tensors(file_, tensors, good.texts, /*sealed=*/true);
      const std::string word = name.starts_with("remainder") ? name : name.substr(name.rfind('.'));
      EXPECT_TRUE(throws<std::runtime_error>(
          [&] { load_checkpoint(file_, run.net, run.optimizer); }, word));
    }
  }
  EXPECT_TRUE(identical(run.optimizer.state_dict(), before));
}

TEST_P(CompactFile, AnotherKindOfOptimizerIsNamed) {
  const ConvolutionRun run(device(), true);
  save_checkpoint(file_, 0, run.net, run.optimizer);
  const auto lamb = get_optimizer("lamb", run.net->parameters(), 1);
  EXPECT_TRUE(throws<std::runtime_error>([&] { load_checkpoint(file_, run.net, lamb); },
                                         "state of FusedAdam, not of FusedLAMB"));
}

TEST_P(CompactFile, Version1OpensIntoCompactState) {
  torch::nn::Linear net(2, 1);
  net->to(device());
  auto [model, optimizer] = convert_to_naive_amp(
      net, get_optimizer("adamw", net->parameters(), 9, {.compact_state = true}),
      {.dtype = torch::kBFloat16, .accumulation_steps = 2});
  EXPECT_EQ(load_checkpoint(data_file("version_1.safetensors"), model, optimizer), 3);
  EXPECT_TRUE(close(DecodedState(optimizer.state_dict(), net->weight).w, {0.75, 1.75}, 0));
  EXPECT_TRUE(close(DecodedState(optimizer.state_dict(), net->bias, 1).m, {0.5}, 0));
}

// The file is never regenerated: it stands for those that users have.
TEST_P(CompactFile, Version2StillOpens) {
  torch::nn::Linear net(2, 3);
  net->to(device());
  auto [model, optimizer] = convert_to_naive_amp(
      net,
      get_optimizer(
          "muon",
          {{.params = {net->weight}, .config = {.use_muon = true}}, {.params = {net->bias}}}, 9),
      {.dtype = torch::kBFloat16});
  EXPECT_EQ(load_checkpoint(data_file("version_2.safetensors"), model, optimizer), 4);
  const StateDict state = optimizer.state_dict();
  EXPECT_TRUE(close(state.tensors.at("master.1"), {1 + 0x1p-12, -2 + 0x1p-13, 3}, 0));
  EXPECT_TRUE(close(state.tensors.at("state.1.exp_avg"), {2, -1, 0}, 0.02));
  EXPECT_TRUE(close(state.tensors.at("state.1.exp_avg_sq").slice(0, 0, 2), {4, 1}, 0.02));
  EXPECT_TRUE(close(state.tensors.at("state.0.momentum_buffer"), {0.5, 1, 1.5, 2, 2.5, 3}, 0));
  EXPECT_EQ(state.scalars.at("param_groups.0.ns_b"), -4.775);
  EXPECT_EQ(state.scalars.at("param_groups.0.momentum"), 0.5);
}

}  // namespace
}  // namespace ampengine::test
