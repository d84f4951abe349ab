#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "ampengine/lm/data/corpus.h"
#include "run/presets.h"

namespace gpt {

struct Settings {
  Preset preset;  ///< With `init_from`, the shape is replaced by that model's.
  std::optional<std::filesystem::path> data;  ///< Unset: the project's own docs and sources.
  std::optional<std::filesystem::path> val_data;
  lm::Columns columns;
  std::optional<double> epochs;  ///< If set, the preset's steps follow from it and the data.
  // The sequences in the last evaluation, and in the others.
  std::int64_t eval_rows = 0;
  std::int64_t quick_eval_rows = 0;
  std::optional<std::string> init_from;
  std::optional<std::string> revision;
  std::optional<std::int64_t> lora_rank;
  std::optional<double> lora_alpha;
  std::optional<int> base_bits;
  bool merge = false;
  std::optional<double> dropout;        ///< Unset: the preset's, or the model's.
  std::optional<std::int64_t> context;  ///< lm::Tokens in a training sequence. Unset: the preset's.
  bool by_bytes = false;
  std::string dtype = "bf16";
  std::string matmul = "dtype";
  std::string weights = "fp32";
  std::string states = "fp32";
  bool recompute = false;
  bool shard = false;
  bool update_in_backward = false;
  std::int64_t accumulate = 1;  ///< The pieces that a batch is cut into.
  std::string optimizer = "adamw";
  std::string device = "auto";
  std::uint64_t seed = 1337;
  int nproc = 1;
  std::int64_t timeout_s = 600;

  std::optional<std::filesystem::path> out;
  bool resume = false;
  bool overwrite = false;
  std::int64_t save_every = 500;
  std::int64_t log_every = 10;
  bool profile = false;

  std::optional<std::string> prompt;  ///< Set: generate instead of training.
  bool no_chat = false;
  std::optional<std::int64_t> sample_length;
};

/// Throws unless this many ranks can run it. Each must get a sequence for each piece of a batch.
void require_fit_for_ranks(const Settings& settings, int ranks);

/// Returns nothing after printing `--help`. Throws `std::invalid_argument` for a bad flag.
std::optional<Settings> parse_flags(int argc, const char* const* argv);

}  // namespace gpt
