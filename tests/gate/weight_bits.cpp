// Prints a hash of the weights and of the saved state after 20 steps, for each optimizer, storage,
// precision and accumulation window. A change that should alter no result must leave the output as
// it is. The bits depend on the processor, so gate.sh compares two builds on one machine.
#include <c10/util/hash.h>

#include <iostream>

#include "ampengine/ampengine.h"

namespace {

struct Case {
  std::string optimizer;
  bool sixteen_bit_weights;
  torch::Dtype dtype;
  std::int64_t window;
};

std::string bytes_of(const torch::Tensor& tensor) {
  const torch::Tensor dense = tensor.detach().cpu().contiguous();
  return {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()};
}

std::shared_ptr<torch::optim::Optimizer> make(const std::string& name,
                                              const std::vector<torch::Tensor>& parameters) {
  if (name == "stock") return std::make_shared<torch::optim::AdamW>(parameters, 1e-2);
  std::vector<ampengine::ParamGroup> groups = {{.config = {.use_muon = name == "muon"}},
                                               {.config = {.weight_decay = 0.0}}};
  for (const torch::Tensor& parameter : parameters)
    groups[parameter.dim() == 2 ? 0 : 1].params.push_back(parameter);
  if (name == "compact") return get_optimizer("adamw", groups, 1e-2, {.compact_state = true});
  if (name == "sgd") return get_optimizer(name, groups, 0.1, {.momentum = 0.9});
  if (name == "adam")
    return get_optimizer(name, groups, 1e-2, {.weight_decay = 0.1, .adamw_mode = false});
  return get_optimizer(name, groups, 1e-2);
}

void train(const auto& model, ampengine::AMPOptimizer optimizer, const Case& run,
           torch::Device device) {
  optimizer.set_schedule(ampengine::cosine_schedule(3, 20, 0.1));
  torch::manual_seed(100 + ampengine::get_rank());
  for (std::int64_t batch = 0; batch < 20 * run.window; ++batch) {
    const std::int64_t step = batch / run.window;
    optimizer.zero_grad();
    const torch::Tensor output = model(torch::randn({16, 67}).to(device));
    const torch::Tensor loss = output.to(torch::kFloat32).square().mean() * (step == 7 ? NAN : 1);
    step % 2 == 0 ? optimizer.backward(loss) : optimizer.backward(loss, batch % 2 == 0 ? 3.0 : 4.0);
    if (step % 5 == 4 && (batch + 1) % run.window == 0) optimizer.unscale_();
    optimizer.step();
  }
  std::string weights;
  for (const torch::Tensor& parameter : model->parameters()) weights += bytes_of(parameter);
  std::string state;
  const ampengine::StateDict saved = optimizer.state_dict();
  for (const auto& [name, tensor] : saved.tensors) state += name + bytes_of(tensor);
  for (const auto& [name, value] : saved.scalars)
    state += name + bytes_of(torch::tensor(value, torch::kFloat64));
  std::cout << c10::str(run.optimizer, " ", run.dtype, run.sixteen_bit_weights ? " masters" : "",
                        " window ", run.window, ": weights ", c10::sha1(weights).str(), " state ",
                        c10::sha1(state).str(), " skipped ", optimizer.skipped_steps(), "\n");
}

void run_case(const Case& run, torch::Device device) {
  torch::manual_seed(1);
  // The first matrix has more elements than one chunk, and no size is a whole number of vectors.
  torch::nn::Sequential net(torch::nn::Linear(67, 131), torch::nn::LayerNorm(std::vector{131L}),
                            torch::nn::Tanh(), torch::nn::Linear(131, 19));
  net->to(device);
  const auto inner = make(run.optimizer, net->parameters());
  if (run.sixteen_bit_weights) {
    const auto [model, optimizer] = ampengine::convert_to_naive_amp(
        net, inner, {.dtype = run.dtype, .clip_grad_norm = 0.5, .accumulation_steps = run.window});
    return train(model, optimizer, run, device);
  }
  const auto [model, optimizer, criterion] =
      ampengine::initialize(net, inner, torch::nn::MSELoss(), run.dtype,
                            {.max_norm = 0.5, .accumulation_steps = run.window});
  train(model, optimizer, run, device);
}

}  // namespace

int main(int count, char** arguments) try {
  const torch::Device device(count > 1 ? arguments[1] : "cpu");
  if (c10::utils::has_env("WORLD_SIZE")) ampengine::init_distributed();
  for (const char* optimizer :
       {"adam", "adamw", "compact", "lamb", "muon", "stock", "sgd", "lion"}) {
    for (const torch::Dtype dtype : {torch::kFloat32, torch::kFloat16, torch::kBFloat16}) {
      for (const std::int64_t window : {1, 3}) {
        run_case({optimizer, false, dtype, window}, device);
        if (dtype != torch::kFloat32) run_case({optimizer, true, dtype, window}, device);
      }
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
