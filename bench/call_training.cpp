// The calls around a model and its optimizer, in fp32 unless the call is about another type.
#include <ATen/autocast_mode.h>
#include <ampengine/ampengine.h>

#include <sstream>

#include "call_cases.h"
#include "short_times.h"
#include "stock_autocast.h"

namespace bench {
namespace {

using torch::Tensor;
using AnyOptimizer = std::shared_ptr<torch::optim::Optimizer>;

/// Eight layers, whose parameters have gradients, and a batch for them.
struct Stack {
  explicit Stack(std::int64_t width) : x(torch::randn({width / 4, width})) {
    for (int i = 0; i < 8; ++i) net->push_back(torch::nn::Linear(width, width));
    parameters = net->parameters();
    for (const Tensor& each : parameters) each.mutable_grad() = torch::randn_like(each) / 100;
  }

  [[nodiscard]] AnyOptimizer stepped(const AnyOptimizer& optimizer) const {
    optimizer->step();
    return optimizer;
  }
  [[nodiscard]] AnyOptimizer fused() const {
    return stepped(ampengine::get_optimizer("adam", parameters, 1e-6));
  }
  [[nodiscard]] AnyOptimizer stock() const {
    return stepped(std::make_shared<torch::optim::Adam>(parameters, 1e-6));
  }
  [[nodiscard]] std::vector<Tensor> gradients() const {
    return c10::fmap(parameters, [](const Tensor& each) { return each.grad(); });
  }

  mutable torch::nn::Sequential net;
  std::vector<Tensor> parameters;
  Tensor x;
};

/// Each side gets a model of its own, and returns the function to time.
CallCase on_stacks(const std::string& name, const auto& ours, const auto& plain) {
  return {name,
          [=](std::int64_t width) { return CallPair{ours(Stack(width)), plain(Stack(width))}; }};
}

using On = const Stack&;

template <class Stock>
CallCase rule_case(const char* name) {
  return on_stacks(
      std::string("step, ") + name,
      [=](On s) { return [o = ampengine::get_optimizer(name, s.parameters, 1e-6)] { o->step(); }; },
      [](On s) { return [o = std::make_shared<Stock>(s.parameters, 1e-6)] { o->step(); }; });
}

std::function<void()> narrow_step(On s, bool compact) {
  const auto adam =
      ampengine::get_optimizer("adam", s.parameters, 1e-6, {.compact_state = compact});
  auto optimizer =
      std::get<1>(ampengine::convert_to_naive_amp(s.net, adam, {.dtype = torch::kBFloat16}));
  for (const Tensor& each : s.parameters) each.mutable_grad() = torch::randn_like(each) / 100;
  return [optimizer]() mutable { optimizer.step(); };
}

std::function<void()> scaled_step(On s) {
  return [s, adam = s.stock(),
          scaler = ampengine::GradScaler({.init_scale = 1, .dynamic = false})]() mutable {
    static_cast<void>(scaler.scale(torch::ones({}).requires_grad_()));
    scaler.step(adam);
    scaler.update();
  };
}

std::function<void()> scaled_step_by_hand(On s) {
  return [adam = s.stock(), gradients = s.gradients(), one = torch::ones({})] {
    static_cast<void>(torch::ones({}).requires_grad_() * one);
    Tensor found = torch::zeros({});
    at::_amp_foreach_non_finite_check_and_unscale_(gradients, found, one);
    if (found.item<float>() == 0) adam->step();
  };
}

std::vector<CallCase> step_calls() {
  const auto wrapped = [](On s) {
    return ampengine::initialize(s.net, s.fused(), torch::nn::MSELoss(), torch::kFloat32);
  };
  return {
      on_stacks(
          "Autocast",
          [](On) { return [] { const ampengine::Autocast scope(torch::kCPU, torch::kBFloat16); }; },
          [](On) { return [] { const StockAutocast scope(torch::kCPU, torch::kBFloat16); }; }),
      on_stacks(
          "model(x), autocast off",
          [=](On s) { return [s, all = wrapped(s)] { std::get<0>(all)(s.x); }; },
          [](On s) { return [s] { s.net->forward(s.x); }; }),
      on_stacks(
          "zero_grad, forward and backward",
          [=](On s) {
            return [s, optimizer = std::get<1>(wrapped(s))]() mutable {
              optimizer.zero_grad();
              optimizer.backward(s.net->forward(s.x).sum());
            };
          },
          [](On s) {
            return [s, adam = s.stock()] {
              adam->zero_grad();
              s.net->forward(s.x).sum().backward();
            };
          }),
      on_stacks(
          "checkpoint, beside a second forward",
          [](On s) { return [s] { ampengine::checkpoint(s.net, false, s.x).sum().backward(); }; },
          [](On s) {
            return [s] {
              s.net->forward(s.x);
              s.net->forward(s.x).sum().backward();
            };
          }),
      rule_case<torch::optim::SGD>("sgd"),
      rule_case<torch::optim::AdamW>("adamw"),
      rule_case<torch::optim::RMSprop>("rmsprop"),
      rule_case<torch::optim::Adagrad>("adagrad"),
      on_stacks(
          "step, compact beside full state", [](On s) { return narrow_step(s, true); },
          [](On s) { return narrow_step(s, false); }),
      on_stacks(
          "step, a wrapped stock Adam with clipping",
          [](On s) {
            return [o = ampengine::AMPOptimizer(s.stock(), torch::kBFloat16,
                                                {.max_norm = 1e3})]() mutable { o.step(); };
          },
          [](On s) {
            return [s, adam = s.stock()] {
              torch::nn::utils::clip_grad_norm_(s.parameters, 1e3);
              adam->step();
            };
          }),
      on_stacks("GradScaler's scale, step and update", scaled_step, scaled_step_by_hand),
      on_stacks(
          "clip_grad_norm_fp32",
          [](On s) { return [s] { ampengine::clip_grad_norm_fp32(s.parameters, 1e-3); }; },
          [](On s) { return [s] { torch::nn::utils::clip_grad_norm_(s.parameters, 1e-3); }; }),
      on_stacks(
          "multi_tensor_scale",
          [](On s) { return [all = s.gradients()] { ampengine::multi_tensor_scale(all, -1); }; },
          [](On s) { return [all = s.gradients()] { at::_foreach_mul_(all, -1); }; }),
      on_stacks(
          "multi_tensor_l2norm",
          [](On s) { return [all = s.gradients()] { ampengine::multi_tensor_l2norm(all); }; },
          [](On s) {
            return [all = s.gradients()] { torch::stack(at::_foreach_norm(all)).norm().item(); };
          }),
  };
}

std::function<void()> averaged(On s) {
  ampengine::AMPOptimizer optimizer(s.fused(), torch::kFloat32);
  optimizer.track_average(0.9);
  optimizer.step();
  return [optimizer] { const ampengine::AverageScope scope(optimizer); };
}

std::function<void()> averaged_by_hand(On s) {
  return [s, averages = s.gradients()] {
    const torch::NoGradGuard no_grad;
    const auto own = c10::fmap(s.parameters, [](const Tensor& each) { return each.clone(); });
    at::_foreach_copy_(s.parameters, averages);
    at::_foreach_copy_(s.parameters, own);
  };
}

/// `save` writes to a stream, and `load` reads what it wrote.
std::function<void()> saving(const std::function<void(std::ostream&)>& save) {
  return [save, stream = std::make_shared<std::stringstream>()] { save(stream->seekp(0)); };
}
std::function<void()> loading(const std::function<void(std::ostream&)>& save,
                              const std::function<void(std::istream&)>& load) {
  const auto stream = std::make_shared<std::stringstream>();
  save(*stream);
  return [load, stream] {
    stream->clear();
    load(stream->seekg(0));
  };
}

std::vector<CallCase> state_calls() {
  const auto our_weights = [](On s) {
    return [s](std::ostream& to) { ampengine::save_weights(to, s.net); };
  };
  const auto plain_weights = [](On s) { return [s](std::ostream& to) { torch::save(s.net, to); }; };
  const auto plain_state = [](const AnyOptimizer& adam) {
    return [adam](std::ostream& to) { torch::save(*adam, to); };
  };
  const auto our_run = [](On s, const AnyOptimizer& adam) {
    return [=](std::ostream& to) { ampengine::save_checkpoint(to, 1, s.net, adam); };
  };
  const auto plain_load = [=](On s) {
    return loading(plain_weights(s), [s](std::istream& from) { torch::load(s.net, from); });
  };
  const auto plain_state_load = [=](On s) {
    const AnyOptimizer adam = s.stock();
    return loading(plain_state(adam), [adam](std::istream& from) { torch::load(*adam, from); });
  };
  const auto both = [](const auto& first, const auto& second) {
    return [=] { first(), second(); };
  };
  return {
      on_stacks(
          "save_weights", [=](On s) { return saving(our_weights(s)); },
          [=](On s) { return saving(plain_weights(s)); }),
      on_stacks(
          "load_weights",
          [=](On s) {
            return loading(our_weights(s),
                           [s](std::istream& from) { ampengine::load_weights(from, s.net); });
          },
          plain_load),
      on_stacks(
          "save_checkpoint", [=](On s) { return saving(our_run(s, s.fused())); },
          [=](On s) { return both(saving(plain_weights(s)), saving(plain_state(s.stock()))); }),
      on_stacks(
          "load_checkpoint",
          [=](On s) {
            const AnyOptimizer adam = s.fused();
            return loading(our_run(s, adam), [=](std::istream& from) {
              ampengine::load_checkpoint(from, s.net, adam);
            });
          },
          [=](On s) { return both(plain_load(s), plain_state_load(s)); }),
      on_stacks(
          "state_dict",
          [](On s) {
            return [o = ampengine::AMPOptimizer(s.fused())] { static_cast<void>(o.state_dict()); };
          },
          [=](On s) { return saving(plain_state(s.stock())); }),
      on_stacks(
          "load_state_dict",
          [](On s) {
            ampengine::AMPOptimizer optimizer(s.fused());
            return [optimizer, state = optimizer.state_dict()]() mutable {
              optimizer.load_state_dict(state);
            };
          },
          plain_state_load),
      on_stacks("AverageScope", averaged, averaged_by_hand),
      on_stacks(
          "keep_rows",
          [](On s) {
            return [s, o = ampengine::AMPOptimizer(s.fused()),
                    rows = torch::randperm(s.x.size(1))]() mutable {
              o.keep_rows(s.parameters[0], rows);
            };
          },
          [](On s) {
            return [all = std::vector(3, s.parameters[0].detach()),
                    rows = torch::randperm(s.x.size(1))]() mutable {
              for (Tensor& each : all) each = each.index_select(0, rows);  // with its two moments
            };
          }),
  };
}

struct Rows : torch::data::Dataset<Rows> {
  explicit Rows(Tensor values) : all(std::move(values)) {}
  torch::data::Example<> get(std::size_t index) override {
    const Tensor row = all[static_cast<std::int64_t>(index)];
    return {row, row};
  }
  [[nodiscard]] std::optional<std::size_t> size() const override { return all.size(0); }

  Tensor all;
};

CallCase loader_case(std::size_t workers) {
  const auto rows = [](On s) {
    return Rows(s.parameters[0].detach()).map(torch::data::transforms::Stack<>());
  };
  const auto pass = [](auto loader) {
    return [shared = std::shared_ptr(std::move(loader))] {
      for (const auto& batch : *shared) static_cast<void>(batch);
    };
  };
  return on_stacks(
      c10::str("a loader's pass, ", workers, " workers"),
      [=](On s) {
        return pass(ampengine::get_dataloader(
            rows(s), {.batch_size = 8, .shuffle = true, .num_workers = workers}));
      },
      [=](On s) {
        return pass(torch::data::make_data_loader(
            rows(s), torch::data::DataLoaderOptions(8).workers(workers)));
      });
}

}  // namespace

Json call_sweep(const Json& spec) {
  Json times;
  for (const auto& cases :
       {layer_calls(), step_calls(), state_calls(), {loader_case(0), loader_case(2)}}) {
    for (const CallCase& each : cases) {
      if (each.name.find(spec.value("only", "")) == std::string::npos) continue;
      const CallPair pair = each.make(spec.at("width"));
      times[each.name] = best_times(std::bind_front(time_of, pair.ours),
                                    std::bind_front(time_of, pair.plain), spec.at("rounds"));
    }
  }
  return times;
}

}  // namespace bench
