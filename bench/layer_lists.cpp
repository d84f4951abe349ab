// Builds the networks of models.py from LibTorch's own modules, and trains or calls them.
#include <ampengine/ampengine.h>
#include <torch/nn.h>
#include <torch/optim/adam.h>

#include "cases.h"

namespace bench {
namespace {

namespace nn = torch::nn;
using torch::Tensor;

class Network : public nn::Module {
 public:
  /// LibTorch has no optimizer like `SparseAdam`, so its own tables are not `sparse`.
  Network(const Json& layers, bool sparse) : sparse_(sparse) {
    for (const Json& layer : layers) steps_.push_back(build(layer));
  }

  Tensor forward(Tensor x) {
    for (const Step& step : steps_) x = step(x);
    return x;
  }

 private:
  using Step = std::function<Tensor(const Tensor&)>;

  template <class Module>
  Step add(const std::shared_ptr<Module>& module) {
    register_module(std::to_string(children().size()), module);
    return [module](const Tensor& x) {
      if constexpr (requires { std::get<0>(module->forward(x)); }) {
        return std::get<0>(module->forward(x));
      } else {
        return module->forward(x);
      }
    };
  }
  template <class Module>
  Step add(const nn::ModuleHolder<Module>& holder) {
    return add(holder.ptr());
  }

  Step attention(std::int64_t width, std::int64_t heads, double dropout) {
    return [=, this, qkv = add(nn::Linear(width, 3 * width)),
            mix = add(nn::Linear(width, width))](const Tensor& x) {
      const auto parts = qkv(x).unflatten(2, {3, heads, -1}).unbind(2);
      const Tensor mixed = torch::scaled_dot_product_attention(
          parts[0].transpose(1, 2), parts[1].transpose(1, 2), parts[2].transpose(1, 2), {},
          is_training() ? dropout : 0);
      return mix(mixed.transpose(1, 2).flatten(2));
    };
  }

  Step build(const Json& layer) {
    const std::string name = layer.at(0);
    const auto at = [&](std::size_t i, std::int64_t otherwise = 0) {
      return i < layer.size() ? layer[i].get<std::int64_t>() : otherwise;
    };
    const auto conv = [&](auto options) {
      options.stride(at(4, 1)).padding(at(5)).dilation(at(6, 1)).groups(at(7, 1));
      return options.bias(layer.size() <= 8 || layer[8].get<bool>());
    };
    const auto stacked = [&](auto options) { return options.num_layers(at(3)).batch_first(true); };
    if (name == "Sum" || name == "Cat") {
      const Step a = add(std::make_shared<Network>(layer.at(1), sparse_));
      const Step b = add(std::make_shared<Network>(layer.at(2), sparse_));
      if (name == "Sum") return [=](const Tensor& x) { return a(x) + b(x); };
      return [=](const Tensor& x) { return torch::cat({a(x), b(x)}, 1); };
    }
    if (name == "Column") return [index = at(1)](const Tensor& x) { return x.select(1, index); };
    if (name == "Tokens") return [](const Tensor& x) { return x.flatten(2).transpose(1, 2); };
    if (name == "Attention")
      return attention(at(1), at(2), layer.size() > 3 ? layer[3].get<double>() : 0);
    if (name == "Conv1d") return add(nn::Conv1d(conv(nn::Conv1dOptions(at(1), at(2), at(3)))));
    if (name == "Conv2d") return add(nn::Conv2d(conv(nn::Conv2dOptions(at(1), at(2), at(3)))));
    if (name == "Conv3d") return add(nn::Conv3d(conv(nn::Conv3dOptions(at(1), at(2), at(3)))));
    if (name == "ConvTranspose2d") {
      return add(nn::ConvTranspose2d(
          nn::ConvTranspose2dOptions(at(1), at(2), at(3)).stride(at(4, 1)).padding(at(5))));
    }
    if (name == "MaxPool2d")
      return add(nn::MaxPool2d(nn::MaxPool2dOptions(at(1)).stride(at(2)).padding(at(3))));
    if (name.ends_with("Embedding")) {
      return add(nn::Embedding(
          nn::EmbeddingOptions(at(1), at(2)).sparse(sparse_ && name == "SparseEmbedding")));
    }
    if (name == "LSTM") return add(nn::LSTM(stacked(nn::LSTMOptions(at(1), at(2)))));
    if (name == "GRU") return add(nn::GRU(stacked(nn::GRUOptions(at(1), at(2)))));
    if (name == "Linear") return add(nn::Linear(at(1), at(2)));
    if (name == "BatchNorm2d") return add(nn::BatchNorm2d(at(1)));
    if (name == "GroupNorm") return add(nn::GroupNorm(at(1), at(2)));
    if (name == "LayerNorm") return add(nn::LayerNorm(nn::LayerNormOptions({at(1)})));
    if (name == "AdaptiveAvgPool2d") return add(nn::AdaptiveAvgPool2d(at(1)));
    if (name == "Dropout") return add(nn::Dropout(layer.at(1).get<double>()));
    if (name == "Flatten") return add(nn::Flatten());
    if (name == "ReLU") return add(nn::ReLU());
    if (name == "ReLU6") return add(nn::ReLU6());
    if (name == "SiLU") return add(nn::SiLU());
    if (name == "GELU") return add(nn::GELU());
    if (name == "Tanh") return add(nn::Tanh());
    throw std::invalid_argument("there is no layer " + name);
  }

  bool sparse_;
  std::vector<Step> steps_;
};

Work without_gradients(const Tensor& x, const auto& model) {
  model->eval();
  return [=] {
    const torch::NoGradGuard no_grad;
    model->forward(x);
    return Tensor();
  };
}

Work stock_network_step(const std::shared_ptr<Network>& net, const Tensor& x,
                        const Tensor& target) {
  const auto adam = std::make_shared<torch::optim::Adam>(net->parameters(), 1e-5);
  return [=, parameters = net->parameters()] {
    adam->zero_grad();
    Tensor loss = torch::mse_loss(net->forward(x), target);
    loss.backward();
    nn::utils::clip_grad_norm_(parameters, 1);
    adam->step();
    return loss;
  };
}

}  // namespace

Work network_step(const Json& spec, torch::Device device) {
  const bool stock = spec.value("stock", false);
  const bool trains = spec.value("trains", true);
  const auto net = std::make_shared<Network>(spec.at("network"), !stock);
  net->to(device);
  std::vector<std::int64_t> shape = spec.at("input");
  shape.insert(shape.begin(), spec.at("batch").get<std::int64_t>());
  const Tensor x = (spec.contains("ids") ? torch::randint(spec["ids"].get<std::int64_t>(), shape)
                                         : torch::randn(shape))
                       .to(device);
  if (stock && !trains) return without_gradients(x, net);
  const Tensor target = trains ? torch::ones_like(net->forward(x)) : Tensor();
  if (stock) return stock_network_step(net, x, target);

  const bool has_tables = spec.at("network").dump().find("Sparse") != std::string::npos;
  auto wrapped = ampengine::initialize(
      net, ampengine::get_optimizer(has_tables ? "sparse_adam" : "adam", net->parameters(), 1e-5),
      nn::MSELoss(), dtype_of(spec), {.max_norm = 1});
  if (!trains) return without_gradients(x, std::get<0>(wrapped));
  return [=]() mutable {
    auto& [model, optimizer, criterion] = wrapped;
    optimizer.zero_grad();
    Tensor loss = criterion(model(x), target);
    optimizer.backward(loss);
    optimizer.step();
    return loss;
  };
}

}  // namespace bench
