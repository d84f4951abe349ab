// The public calls under each of LibTorch's modes of a thread.
#include <torch/csrc/autograd/forward_grad.h>
#include <torch/csrc/jit/frontend/tracer.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include <sstream>

#include "support/fixtures.h"

namespace ampengine::test {
namespace {

using torch::Tensor;
using Action = std::function<void()>;
using Layer = std::function<Tensor(const Tensor&)>;

template <class Guard, class... Args>
std::function<void(const Action&)> with_guard(Args... args) {
  return [=](const Action& action) {
    const Guard guard(args...);
    action();
  };
}

class ForwardAdLevel {
 public:
  ForwardAdLevel() = default;
  ForwardAdLevel(const ForwardAdLevel&) = delete;
  ForwardAdLevel& operator=(const ForwardAdLevel&) = delete;
  ~ForwardAdLevel() { torch::autograd::ForwardADLevel::release_idx(level_); }

 private:
  std::uint64_t level_ = torch::autograd::ForwardADLevel::get_next_idx();
};

/// Traces `layer` on `example`, and returns what the trace then gives for `input`.
Tensor through_trace(const Layer& layer, const Tensor& example, const Tensor& input) {
  const auto traced = torch::jit::tracer::trace(
      {example}, [&](torch::jit::Stack in) { return torch::jit::Stack{layer(in[0].toTensor())}; },
      [](const Tensor& /*variable*/) { return std::string(); }, /*strict=*/false);
  torch::jit::Stack stack = {input};
  torch::jit::GraphExecutor(traced.first->graph, "layer").run(stack);
  return stack[0].toTensor();
}

/// A call that is refused, by the mode's name, is made again outside the trace.
void while_tracing(const Action& action) {
  try {
    const auto layer = [&](const Tensor& x) {
      action();
      return x.neg();
    };
    through_trace(layer, torch::ones({1}), torch::ones({1}));
  } catch (const std::logic_error& error) {
    EXPECT_NE(std::string(error.what()).find("jit tracing"), std::string::npos) << error.what();
    action();
  }
}

class ThreadModes : public OnKernels {
 protected:
  using Mode = std::function<void(const Action&)>;

  static std::map<std::string, Mode> modes() {
    return {{"no grad", with_guard<torch::NoGradGuard>()},
            {"inference", with_guard<c10::InferenceMode>()},
            {"autocast", with_guard<Autocast>(device(), torch::kBFloat16)},
            {"anomaly", with_guard<torch::autograd::DetectAnomalyGuard>()},
            {"below autograd", with_guard<at::AutoDispatchBelowADInplaceOrView>()},
            {"forward AD", with_guard<ForwardAdLevel>()},
            {"tracing", while_tracing}};
  }

  /// Makes each call under `mode`, then trains on outside it. Returns the weights and all results.
  static std::vector<Tensor> run(const Mode& mode, const std::string& name, bool masters,
                                 bool by_autograd = false) {
    torch::nn::Sequential net = small_mlp(device());
    const std::vector<Tensor> all = net->parameters();
    const Tensor x = torch::randn({6, 8}, device());
    const auto loss = [&] {
      const Autocast scope(device(), torch::kFloat16);
      return net->forward(x).to(torch::kFloat32).square().mean();
    };
    std::shared_ptr<torch::optim::Optimizer> inner;
    std::optional<AMPOptimizer> wrapped;
    const GradScalerOptions scale{.init_scale = 64};
    mode([&] {
      inner = name == "adagrad"
                  ? std::make_shared<torch::optim::Adagrad>(std::vector{all[0]})
                  : get_optimizer(name, {ParamGroup{{all[0]}, {.use_muon = name == "muon"}}}, 0.01);
    });
    mode([&] { add_param_group(inner, {.params = {all[1], all[2], all[3]}}); });
    mode([&] {
      wrapped = masters ? std::get<1>(convert_to_naive_amp(
                              net, inner, {.accumulation_steps = 2, .scaler = scale}))
                        : std::get<1>(initialize(net, inner, torch::nn::MSELoss(), torch::kFloat16,
                                                 {.accumulation_steps = 2, .scaler = scale}));
    });
    AMPOptimizer optimizer = wrapped.value_or(AMPOptimizer(inner, std::nullopt));
    std::vector<double> seen;
    for (const Tensor& each : net->parameters()) {
      if (by_autograd) each.register_hook([](const Tensor& /*grad*/) {});
    }
    const auto train = [&](const Mode& in) {
      in([&] { optimizer.zero_grad(false); });
      in([&, first = loss()] { optimizer.backward(first); });
      in([&] { optimizer.step(); });
      in([&] { optimizer.load_state_dict(optimizer.state_dict()); });
      in([&] {
        optimizer.step([&] {
          optimizer.backward(net->parameters()[1].sum(torch::kFloat32));
          return Tensor(x);
        });
      });
      in([&] { optimizer.zero_grad(); });
      in([&, second = loss()] { optimizer.backward(second, 3); });
      in([&] { optimizer.step(); });
      in([&] { optimizer.unscale_(); });
      in([&] { seen.push_back(clip_grad_norm_fp32(all, 0.1)); });
      in([&] { seen.push_back(optimizer.flush().grad_norm()); });
    };
    mode([&] { optimizer.set_schedule(cosine_schedule(2, 9)); });
    mode([&] { optimizer.watch_precision(1); });
    train(mode);
    std::stringstream checkpoint_file;
    std::stringstream weights_file;
    mode([&] { save_checkpoint(checkpoint_file, 1, net, optimizer); });
    mode([&] { save_weights(weights_file, net); });
    mode([&] { load_checkpoint(checkpoint_file, net, optimizer); });
    mode([&] { load_weights(weights_file, net); });
    mode([&] { seen.push_back(optimizer.learning_rate() + optimizer.precision_report().scale); });
    mode([&] {
      seen.push_back(
          static_cast<double>(optimizer.skipped_steps() + optimizer.last_overflow().size()));
    });
    mode([&] { sync_model_param(net); });
    mode([&] { seen.push_back(multi_tensor_l2norm(all)); });
    mode([&] { multi_tensor_scale(all, 0.5); });
    train([](const Action& action) { action(); });
    std::vector<Tensor> results = copies(all);
    results.push_back(tensor(seen));
    return results;
  }

  static std::map<std::string, Layer> layers() {
    const Tensor weight = torch::randn({5, 8}, device());
    const Tensor angles = torch::randn({9, 4}, device());
    const Tensor target = torch::randint(5, {1, 2, 9}).to(device());
    const AMPModel model(small_mlp(device()), torch::kBFloat16);
    for (const Tensor& parameter : model.parameters()) parameter.requires_grad_(false);
    return {{"gelu_tanh", gelu_tanh},
            {"dropout", [](const Tensor& x) { return x * ampengine::dropout(x, 0x1p-30, true); }},
            {"causal_attention", [](const Tensor& x) { return causal_attention(x, x, x); }},
            {"linear_cross_entropy",
             [=](const Tensor& x) { return linear_cross_entropy(x, weight, target); }},
            {"grouped attention on a cache",
             [](const Tensor& x) {
               return causal_attention(x.slice(2, 3), x.slice(1, 1), x.slice(1, 1));
             }},
            {"layer_norm", [=](const Tensor& x) { return ampengine::layer_norm(x, weight[0]); }},
            {"add_rms_norm",
             [=](const Tensor& x) { return std::get<1>(add_rms_norm(x, x.sin(), weight[0])); }},
            {"lora_linear",
             [](const Tensor& x) {
               const Tensor square = x.flatten(0, -2).t().mm(x.flatten(0, -2)) / x.numel();
               return lora_linear(x, square, {}, square, square, 2);
             }},
            {"swiglu", [](const Tensor& x) { return swiglu(x, x); }},
            {"rotary", [=](const Tensor& x) { return rotary(x, angles.cos(), angles.sin()); }},
            {"linear_gelu", [=](const Tensor& x) { return linear_gelu(x, weight); }},
            {"checkpoint", [](const Tensor& x) { return checkpoint(gelu_tanh, false, x); }},
            {"model", [=](const Tensor& x) { return model(x).to(torch::kFloat32); }}};
  }
};
AMPENGINE_TEST_ON_DEVICES(ThreadModes);

TEST_P(ThreadModes, TheWrappersCallsAreAsWithoutThem) {
  for (const char* name : {"adamw", "muon", "adagrad"}) {
    for (const bool masters : {false, true}) {
      for (const auto& [title, mode] : modes()) {
        // Anomaly detection must see each gradient, so autograd rounds that of an fp16 weight.
        const bool by_autograd = masters && title == std::string("anomaly");
        const auto expected =
            run([](const Action& action) { action(); }, name, masters, by_autograd);
        SCOPED_TRACE(c10::str(title, ", ", name, masters ? " with masters" : ""));
        EXPECT_NO_THROW(EXPECT_TRUE(identical(run(mode, name, masters, by_autograd), expected)));
      }
    }
  }
}

TEST_P(ThreadModes, SoAreThoseOfAnOptimizerAndAScalerAlone) {
  const auto outcome = [](const Mode& mode) {
    const Tensor weight = parameter({1, 2}, {3, 4});
    FusedAdam adam({weight}, {.lr = 0.1});
    torch::optim::Adam stock({weight}, 0.1);
    std::optional<GradScaler> made;
    mode([&] { made = GradScaler({.init_scale = 4}); });
    GradScaler scaler = made.value_or(GradScaler());
    for (const Mode& in : {mode, Mode([](const Action& action) { action(); })}) {
      in([&] { adam.step(); });
      std::stringstream file;
      in([&] { adam.save(*std::make_unique<torch::serialize::OutputArchive>()); });
      torch::save(adam, file);
      in([&] { torch::load(adam, file); });
      adam.zero_grad();
      scaler.scale(weight.square().sum()).backward();
      in([&] { scaler.unscale_(stock); });
      in([&] { scaler.step(stock); });
      in([&] { scaler.update(); });
      in([&] { scaler.load_state_dict(scaler.state_dict()); });
    }
    return weight;
  };
  const Tensor expected = outcome([](const Action& action) { action(); });
  for (const auto& [title, mode] : modes())
    EXPECT_NO_THROW(EXPECT_TRUE(identical(outcome(mode), expected)) << title) << title;
}

TEST_P(ThreadModes, ALayerHasTheSameValueInEach) {
  const Tensor x = torch::randn({1, 2, 9, 8}, device());
  for (const auto& [name, layer] : layers()) {
    for (const auto& [title, mode] : modes()) {
      Tensor y;
      mode([&, &layer = layer] { y = layer(x); });
      const double rounding =
          title == "autocast" || name == "model" ? 2 * epsilon(torch::kBFloat16) : 1e-5;
      EXPECT_TRUE(close(y, layer(x), rounding, rounding)) << name << " under " << title;
    }
  }
}

TEST_P(ThreadModes, ATraceOfALayerServesOtherInputs) {
  const Tensor x = torch::randn({1, 2, 9, 8}, device());
  for (const auto& [name, layer] : layers()) {
    const double rounding = name == "model" ? 2 * epsilon(torch::kBFloat16) : 1e-5;
    EXPECT_TRUE(close(through_trace(layer, torch::randn_like(x), x), layer(x), rounding, rounding))
        << name;
  }
}

TEST_P(ThreadModes, ALayersForwardDerivativeAgreesWithItsBackward) {
  const Tensor x = torch::randn({1, 2, 9, 8}, device()).requires_grad_();
  const Tensor direction = torch::randn_like(x);
  for (const auto& [name, layer] : layers()) {
    const Tensor expected = (torch::autograd::grad({layer(x).sum()}, {x})[0] * direction).sum();
    const ForwardAdLevel level;
    const Tensor y = layer(torch::_make_dual(x.detach(), direction, 0)).sum();
    const double rounding = name == "model" ? 8 * epsilon(torch::kBFloat16) : 1e-4;
    EXPECT_TRUE(close(std::get<1>(torch::_unpack_dual(y, 0)), expected, rounding, rounding))
        << name;
  }
}

TEST_P(ThreadModes, ACheckpointIsReplayedInABackwardUnderEach) {
  for (const auto& [title, mode] : modes()) {
    const Tensor x = parameter({1, 2});
    AMPOptimizer optimizer(get_optimizer("sgd", {x}, 1), std::nullopt);
    const Tensor y =
        checkpoint([](const Tensor& t) { return t.square().square(); }, false, x).sum();
    mode([&] { optimizer.backward(y); });
    EXPECT_TRUE(close(x.grad(), {4, 32})) << title;
  }
}

}  // namespace
}  // namespace ampengine::test
