#include "settings.h"

#include <CLI/CLI.hpp>

#include <cmath>
#include <iostream>

namespace gpt {
namespace {

/// About a minute on two CPU cores.
constexpr std::int64_t kDemoSteps = 1000;

}  // namespace

std::optional<Settings> parse_flags(int argc, const char* const* argv) {
  Settings settings;
  std::string preset = "tiny";
  std::string tokens = "chars";
  std::string data;
  std::string out = settings.out.string();
  std::optional<std::int64_t> steps;
  std::optional<std::int64_t> batch;
  std::optional<std::int64_t> eval_batches;
  std::optional<double> lr;
  std::int64_t seed = 1337;
  const CLI::Range count(std::int64_t{1}, std::int64_t{1'000'000'000}, "from 1");

  CLI::App app("Trains a GPT in mixed precision with ampengine.", "gpt");
  const auto choice = [&](const char* flag, std::string& value, const char* help,
                          const std::vector<std::string>& choices) {
    app.add_option(flag, value, help)
        ->transform(CLI::IsMember(choices, CLI::ignore_case))
        ->capture_default_str();
  };
  app.add_option("--data", data, "A text file [this project's docs and sources]")
      ->type_name("FILE");
  choice("--tokens", tokens, "What one token is", {"chars", "bytes"});
  choice("--preset", preset, "The model and its recipe", {"tiny", "small", "gpt2"});
  choice("--dtype", settings.dtype, "The precision", {"fp32", "bf16", "fp16"});
  choice("--weights", settings.weights, "The weights' type, and the default for --dtype",
         {"fp32", "bf16", "fp16"});
  app.add_flag("--recompute", settings.recompute,
               "Run each block again in backward, to save memory");
  app.add_option("--accumulate", settings.accumulate,
                 "Work through each batch in this many pieces, to save memory")
      ->check(count);
  choice("--optimizer", settings.optimizer, "The fused optimizer", {"adam", "adamw", "lamb"});
  app.add_option("--steps", steps, "The length of the run and of its schedule")->check(count);
  app.add_option("--batch", batch, "Sequences in a step")->check(count);
  app.add_option("--lr", lr, "The peak learning rate");
  app.add_option("--eval-batches", eval_batches, "Batches in the last evaluation")->check(count);
  app.add_option("--seed", seed, "Fixes weights, batches and dropout")->capture_default_str();
  app.add_option("--device", settings.device, "auto, cpu, cuda or cuda:N")->capture_default_str();
  app.add_option("--out", out, "The folder for metrics.jsonl")
      ->type_name("DIR")
      ->capture_default_str();
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    std::cout << app.help();
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw std::invalid_argument(std::string(error.what()) + "; --help lists the flags");
  }
  if (lr && (*lr <= 0 || !std::isfinite(*lr))) throw std::invalid_argument("--lr must be above 0");

  Preset& recipe = settings.preset = preset_named(preset);
  if (app.count("--data") > 0) settings.data = data;
  const bool demo = !settings.data && app.count("--preset") == 0;
  recipe.steps = steps.value_or(demo ? kDemoSteps : recipe.steps);
  recipe.batch = batch.value_or(recipe.batch);
  recipe.eval_batches = eval_batches.value_or(recipe.eval_batches);
  // LAMB's rate is a share of each tensor's norm, not a distance, and so is larger than Adam's.
  recipe.lr = lr.value_or(settings.optimizer == "lamb" ? 10 * recipe.lr : recipe.lr);
  if (settings.accumulate > recipe.batch) {
    throw std::invalid_argument("--accumulate is " + std::to_string(settings.accumulate) +
                                ", but a batch has only " + std::to_string(recipe.batch) +
                                " sequences to cut into pieces; raise --batch");
  }
  if (app.count("--weights") > 0 && app.count("--dtype") == 0) settings.dtype = settings.weights;
  if (settings.weights != "fp32" && settings.dtype != settings.weights) {
    throw std::invalid_argument("--weights " + settings.weights + " computes in " +
                                settings.weights + ", not in --dtype " + settings.dtype +
                                "; leave one of them out");
  }
  settings.by_bytes = tokens == "bytes";
  settings.seed = static_cast<std::uint64_t>(seed);
  settings.out = out;
  return settings;
}

}  // namespace gpt
