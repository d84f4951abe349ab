#include "run/settings.h"

#include <CLI/CLI.hpp>

#include <cmath>
#include <iostream>
#include <map>

namespace gpt {
namespace {

/// About a minute on two CPU cores.
constexpr std::int64_t kDemoSteps = 1000;
constexpr std::int64_t kQuickEvalBatches = 20;

/// The presets are tuned for AdamW. These factors fit them to each optimizer.
struct OptimizerRecipe {
  double lr_factor = 1;
  double decay_factor = 1;
  bool has_8_bit_state = false;
};

const std::map<std::string, OptimizerRecipe>& optimizers() {
  static const std::map<std::string, OptimizerRecipe> known = {
      {"adam", {.has_8_bit_state = true}},
      {"adamw", {.has_8_bit_state = true}},
      {"lamb", {.lr_factor = 10}},  // its rate is a share of each tensor's norm, not a distance
      {"lion", {.lr_factor = 0.3, .decay_factor = 3}},  // a sign is larger than Adam's direction
      {"muon", {.has_8_bit_state = true}},
      {"sgd", {.lr_factor = 100, .decay_factor = 1e-3}},  // momentum multiplies its decay by 10
  };
  return known;
}

/// The flags that do not go into `Settings` as they are.
struct Raw {
  std::optional<std::string> preset;
  std::optional<std::string> dtype;
  std::optional<std::string> weights;
  std::string tokens = "chars";
  std::optional<std::int64_t> steps;
  std::optional<std::int64_t> batch;
  std::optional<std::int64_t> eval_batches;
  std::optional<double> lr;
  std::optional<std::string> columns;
  std::int64_t seed = 1337;
};

void add_flags(CLI::App& app, Settings& settings, Raw& raw) {
  app.option_defaults()->take_last();
  const auto count = [&](const char* flag, auto& value, const char* help) {
    app.add_option(flag, value, help)
        ->check(CLI::Range(std::int64_t{1}, std::int64_t{1'000'000'000}, "from 1"));
  };
  const auto choice = [&](const char* flag, auto& value, const char* help,
                          const std::vector<std::string>& choices) {
    return app.add_option(flag, value, help)->transform(CLI::IsMember(choices, CLI::ignore_case));
  };
  // An empty value is kept, to be refused, rather than taken for an absent flag.
  const auto text = [&](const char* flag, auto& value, const char* kind, const char* help) {
    return app
        .add_option_function<std::string>(
            flag, [&value](const std::string& given) { value = given; }, help)
        ->type_name(kind);
  };
  auto* data = text("--data", settings.data, "FILE|DIR",
                    "Text, JSON, CSV, Parquet or .bin tokens [this project's sources]");
  text("--val-data", settings.val_data, "FILE|DIR", "What to validate on [a tenth of --data]")
      ->needs(data);
  text("--columns", raw.columns, "prompt=NAME,completion=NAME",
       "The data's own names for these, or for text= or messages=")
      ->needs(data);
  auto* init = text("--init-from", settings.init_from, "NAME|DIR",
                    "Fine-tune the model of this Hugging Face name, or in this folder");
  text("--revision", settings.revision, "REV", "Its branch, tag or commit on the hub [main]")
      ->needs(init);
  auto* lora = app.add_option("--lora", settings.lora_rank, "Train only LoRA adapters of this rank")
                   ->type_name("RANK")
                   ->check(CLI::Range(std::int64_t{1}, lm::kLargestLoraRank))
                   ->needs(init);
  app.add_option("--lora-alpha", settings.lora_alpha,
                 "Their scale times their rank [twice the rank]")
      ->needs(lora);
  app.add_option("--base-bits", settings.base_bits,
                 "Keep the frozen matrices in this many bits, with --lora or --prompt")
      ->check(CLI::IsMember({8, 4}));
  app.add_flag("--merge", settings.merge, "Also write the model with the adapters merged in")
      ->needs(lora);
  choice("--tokens", raw.tokens, "What one token is [chars]", {"chars", "bytes"})->excludes(init);
  choice("--preset", raw.preset, "The model and its recipe [tiny]", {"tiny", "small", "gpt2"});
  choice("--dtype", raw.dtype, "The precision [that of --weights if given, or bf16]",
         {"fp32", "bf16", "fp16"});
  choice("--matmul", settings.matmul, "What linear layers multiply in; int8 is for the CPU [dtype]",
         {"dtype", "int8"});
  choice("--weights", raw.weights, "The weights' type [fp32]", {"fp32", "bf16", "fp16"});
  choice("--states", settings.states,
         "Adam's moments; with --weights bf16, also the masters [fp32]", {"fp32", "8bit"});
  app.add_flag("--recompute", settings.recompute,
               "Run each block again in backward, to save memory");
  count("--accumulate", settings.accumulate,
        "Work through each batch in this many pieces, to save memory");
  app.add_flag("--shard", settings.shard,
               "Divide the optimizer's state among the ranks, to save memory");
  app.add_flag("--update-in-backward", settings.update_in_backward,
               "Keep no gradients, to save memory; needs --weights bf16, and does not clip");
  app.add_option("--optimizer", settings.optimizer, "The fused optimizer [adamw]")
      ->transform(CLI::IsMember(optimizers(), CLI::ignore_case));
  count("--steps", raw.steps, "The length of the run and of its schedule");
  app.add_option("--epochs", settings.epochs, "The run's length in passes over the data")
      ->excludes("--steps");
  count("--batch", raw.batch, "Sequences in a step");
  count("--context", settings.context, "Tokens in a sequence");
  app.add_option("--lr", raw.lr, "The peak learning rate");
  app.add_option("--dropout", settings.dropout, "The dropout probability");
  count("--eval-batches", raw.eval_batches, "Batches in the last evaluation");
  app.add_option("--seed", raw.seed, "Fixes weights, batches, dropout and samples [1337]");
  app.add_option("--device", settings.device, "auto, cpu, cuda or cuda:N [auto]");
  app.add_option("--nproc", settings.nproc,
                 "Start this many ranks on this host; they share each batch")
      ->check(CLI::Range(1, 1024));
  count("--timeout", settings.timeout_s, "Seconds that a rank waits for the others [600]");
  text("--out", settings.out, "DIR", "The run's folder [runs/gpt, then runs/gpt-2 and so on]");
  auto* resume =
      app.add_flag("--resume", settings.resume, "Go on from the folder's newest whole checkpoint");
  auto* overwrite = app.add_flag("--overwrite", settings.overwrite, "Replace the run in the folder")
                        ->excludes(resume);
  count("--save-every", settings.save_every, "Steps between checkpoints [500]");
  count("--log-every", settings.log_every, "Steps between lines of metrics.jsonl [10]");
  app.add_flag("--profile", settings.profile, "Profile a few early steps, and write trace.json");
  text("--prompt", settings.prompt, "TEXT",
       "Do not train: answer or continue TEXT with the model of --init-from or --out")
      ->excludes(lora)
      ->excludes(data)
      ->excludes(resume)
      ->excludes(overwrite);
  app.add_flag("--no-chat", settings.no_chat,
               "Continue the prompt, though the model has a chat format");
  count("--sample-length", settings.sample_length,
        "The most to generate [400 characters, 50 tokens, or 200 in a chat]");
}

lm::Columns columns_in(const std::string& flag) {
  lm::Columns columns;
  std::map<std::string, std::string*> unset = {{"prompt", &columns.prompt},
                                               {"completion", &columns.completion},
                                               {"text", &columns.text},
                                               {"messages", &columns.messages}};
  for (const std::string& pair : CLI::detail::split(flag, ',')) {
    const std::size_t equals = std::min(pair.find('='), pair.size());
    const auto column = unset.extract(CLI::detail::trim_copy(pair.substr(0, equals)));
    if (!column || equals + 1 >= pair.size()) {
      throw std::invalid_argument(
          "--columns has \"" + pair +
          "\"; give prompt=NAME,completion=NAME, text=NAME or messages=NAME");
    }
    *column.mapped() = CLI::detail::trim_copy(pair.substr(equals + 1));
  }
  return columns;
}

void choose_recipe(Settings& settings, const Raw& raw) {
  Preset& recipe = settings.preset = raw.preset ? preset_named(*raw.preset)
                                     : settings.init_from
                                         ? fine_tuning(settings.lora_rank.has_value())
                                         : preset_named("tiny");
  const bool demo = !settings.data && !raw.preset && !settings.init_from;
  recipe.steps = raw.steps.value_or(demo ? kDemoSteps : recipe.steps);
  // Unless their number is given, the same sequences validate whatever --batch is.
  const std::int64_t rows = raw.eval_batches ? raw.batch.value_or(recipe.batch) : recipe.batch;
  recipe.eval_batches = raw.eval_batches.value_or(recipe.eval_batches);
  settings.eval_rows = rows * recipe.eval_batches;
  settings.quick_eval_rows = rows * std::min(recipe.eval_batches, kQuickEvalBatches);
  recipe.batch = raw.batch.value_or(recipe.batch);
  const OptimizerRecipe& fit = optimizers().at(settings.optimizer);
  recipe.lr = raw.lr.value_or(fit.lr_factor * recipe.lr);
  recipe.weight_decay *= fit.decay_factor;
  recipe.shape.dropout = settings.dropout.value_or(recipe.shape.dropout);

  if (recipe.lr <= 0 || !std::isfinite(recipe.lr))
    throw std::invalid_argument("--lr must be above 0");
  if (const double alpha = settings.lora_alpha.value_or(1); alpha <= 0 || !std::isfinite(alpha))
    throw std::invalid_argument("--lora-alpha must be above 0");
  if (const double epochs = settings.epochs.value_or(1); !(epochs > 0 && epochs <= 1e6))
    throw std::invalid_argument("--epochs must be above 0, and at most a million");
  const bool is_probability = recipe.shape.dropout >= 0 && recipe.shape.dropout < 1;
  if (!is_probability) throw std::invalid_argument("--dropout must be at least 0 and below 1");
  require_fit_for_ranks(settings, settings.nproc);
}

}  // namespace

void require_fit_for_ranks(const Settings& settings, int ranks) {
  if (settings.update_in_backward && ranks > 1)
    throw std::invalid_argument(
        "--update-in-backward is for one process; with several, use --shard");
  if (settings.accumulate * ranks <= settings.preset.batch) return;
  throw std::invalid_argument("a batch of " + std::to_string(settings.preset.batch) +
                              " sequences cannot be cut into " +
                              std::to_string(settings.accumulate * ranks) +
                              " pieces, for the ranks and --accumulate; raise --batch");
}

std::optional<Settings> parse_flags(int argc, const char* const* argv) {
  Settings settings;
  Raw raw;
  CLI::App app("Trains a GPT in mixed precision with ampengine.", "gpt");
  add_flags(app, settings, raw);
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    std::cout << app.help();
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw std::invalid_argument(std::string(error.what()) + "; --help lists the flags");
  }
  choose_recipe(settings, raw);
  settings.weights = raw.weights.value_or("fp32");
  settings.dtype = raw.dtype.value_or(raw.weights.value_or("bf16"));
  if (settings.weights != "fp32" && settings.dtype != settings.weights) {
    throw std::invalid_argument("--weights " + settings.weights + " computes in " +
                                settings.weights + ", not in --dtype " + settings.dtype +
                                "; leave one of them out");
  }
  if (settings.base_bits && !settings.lora_rank && !settings.prompt)
    throw std::invalid_argument("--base-bits is for weights that do not train; add --lora");
  if (settings.matmul == "int8" && settings.dtype == "fp32")
    throw std::invalid_argument("--matmul int8 needs --dtype bf16 or fp16");
  if (settings.states == "8bit" && !optimizers().at(settings.optimizer).has_8_bit_state)
    throw std::invalid_argument("--states 8bit is for Adam, not for --optimizer " +
                                settings.optimizer);
  if (settings.update_in_backward && settings.weights != "bf16")
    throw std::invalid_argument(
        "--update-in-backward needs --weights bf16, which takes no loss scale");
  if (settings.update_in_backward && settings.accumulate > 1)
    throw std::invalid_argument(
        "--update-in-backward keeps no gradients for --accumulate to add up; leave one of them "
        "out");
  if (raw.columns) settings.columns = columns_in(*raw.columns);
  settings.by_bytes = raw.tokens == "bytes";
  settings.seed = static_cast<std::uint64_t>(raw.seed);
  return settings;
}

}  // namespace gpt
