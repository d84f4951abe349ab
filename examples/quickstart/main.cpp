#include <ampengine/ampengine.h>

int main() {
  using namespace torch::nn;
  Sequential net(Linear(16, 64), ReLU(), Linear(64, 4));  // any module, unchanged
  auto adam = ampengine::get_optimizer("adam", net->parameters(), 1e-2);
  auto [model, optimizer, criterion] =
      ampengine::initialize(net, adam, CrossEntropyLoss(), torch::kBFloat16, {.max_norm = 1.0});

  for (int step = 1; step <= 200; ++step) {
    auto data = torch::randn({128, 16});
    auto target = data.slice(1, 0, 4).argmax(1);
    optimizer.zero_grad();
    auto loss = criterion(model(data), target);
    optimizer.backward(loss);
    optimizer.step();
    if (step % 50 == 0) std::cout << "loss " << loss.item<double>() << '\n';
  }
}
