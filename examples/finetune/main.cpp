// Teaches a language model with LoRA, saves the adapter for PEFT, and tries it.
// Usage: finetune MODEL DATA OUT QUESTION
#include <ampengine/lm.h>

#include <iostream>

namespace lm = ampengine::lm;

int main(int argc, char** argv) try {
  if (argc != 5) throw std::invalid_argument("usage: finetune MODEL DATA OUT QUESTION");
  constexpr std::int64_t kSteps = 40;
  constexpr torch::Dtype kDtype = torch::kBFloat16;

  // MODEL is a folder or a Hugging Face name. Its own weights stay frozen, in 16 bits.
  const lm::SavedModel base(argv[1]);
  const lm::Model net = lm::load_model(base, {.frozen_as = kDtype});
  net->add_adapters({.rank = 16, .alpha = 32});

  // DATA holds conversations. They are written in the model's chat format, and packed into rows.
  const lm::Corpus corpus = lm::read_corpus({argv[2]}, base.text, {.context = 256});
  const lm::Batches batches{.data = corpus.training, .rows = 4};

  const auto adamw = ampengine::get_optimizer("adamw", net->groups(/*weight_decay=*/0.1), 5e-4);
  auto [model, optimizer, criterion] =
      ampengine::initialize(net, adamw, ampengine::linear_cross_entropy, kDtype, {.max_norm = 1.0});
  optimizer.set_schedule(ampengine::cosine_schedule(/*warmup_steps=*/5, kSteps));

  for (std::int64_t step = 1; step <= kSteps; ++step) {
    const lm::Batch batch = batches.for_step(step);
    optimizer.zero_grad();
    // The model gives features. The loss applies the head itself, so the logits never exist whole.
    const torch::Tensor features = model(batch.tokens, batch.documents);
    const torch::Tensor loss = criterion(features, net->head(), batch.targets);
    optimizer.backward(loss);
    optimizer.step();
    if (step % 10 == 0) std::cout << "loss " << loss.item<double>() << '\n';
  }

  // The corpus's format has whatever the data taught, such as ChatML for a base model.
  lm::save_adapter(argv[3], *net, corpus.text, base);
  std::cout << lm::answer(net, corpus.text, {{"user", argv[4]}}) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
