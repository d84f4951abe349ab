#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "ampengine/lm/config/shape.h"
#include "run/lm_name.h"

namespace gpt {

struct Preset {
  std::string name;
  lm::Shape shape;  ///< Its vocabulary is the least; the text may need more.
  std::int64_t batch = 0;
  std::int64_t steps = 0;
  double lr = 1e-3;
  double beta2 = 0.99;
  std::int64_t warmup_steps = 100;
  double lr_floor = 0.1;
  double weight_decay = 0.1;
  double max_norm = 1;
  std::int64_t eval_batches = 200;  ///< Of the preset's own `batch`.
};

/// `tiny` and `small` follow nanoGPT's recipes for character-level Shakespeare.
inline Preset preset_named(const std::string& name) {
  if (name == "tiny") {
    return {.name = name,
            .shape = {.layers = 4, .heads = 4, .width = 128, .context = 64},
            .batch = 12,
            .steps = 2000};
  }
  if (name == "small") {
    return {.name = name,
            .shape = {.layers = 6, .heads = 6, .width = 384, .context = 256, .dropout = 0.2},
            .batch = 64,
            .steps = 5000};
  }
  if (name == "gpt2") {
    return {.name = name,
            .shape = {.layers = 12,
                      .heads = 12,
                      .width = 768,
                      .context = 1024,
                      .vocabulary = 50257,
                      .bias = true},
            .batch = 8,
            .steps = 5000,
            .lr = 6e-4,
            .beta2 = 0.95};
  }
  throw std::invalid_argument("unknown preset \"" + name + "\"; choose tiny, small or gpt2");
}

/// For a model that brings its own shape. The context is the length of the training sequences.
inline Preset fine_tuning(bool lora) {
  return {.name = "fine-tuning",
          .shape = {.context = 256},
          .batch = 4,
          .steps = 200,
          .lr = lora ? 5e-4 : 5e-5,
          .beta2 = 0.999,
          .warmup_steps = 10,
          .eval_batches = 20};
}

}  // namespace gpt
