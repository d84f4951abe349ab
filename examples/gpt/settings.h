#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "presets.h"

namespace gpt {

struct Settings {
  Preset preset;
  std::optional<std::filesystem::path> data;  ///< Unset: the project's own docs and sources.
  bool by_bytes = false;
  std::string dtype = "bf16";
  std::string weights = "fp32";
  bool recompute = false;
  std::int64_t accumulate = 1;  ///< The pieces that a batch is cut into.
  std::string optimizer = "adamw";
  std::string device = "auto";
  std::uint64_t seed = 1337;
  std::filesystem::path out = "runs/gpt";
};

/// Returns nothing after printing `--help`. Throws `std::invalid_argument` for a bad flag.
std::optional<Settings> parse_flags(int argc, const char* const* argv);

}  // namespace gpt
