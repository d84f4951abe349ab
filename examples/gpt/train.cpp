#include <algorithm>
#include <chrono>
#include <iostream>
#include <sstream>

#include "ampengine/lm/model/weights.h"
#include "base/file_names.h"
#include "base/text.h"
#include "commands.h"
#include "prompt.h"
#include "run/hardware.h"
#include "run/html_report.h"
#include "run/inputs.h"
#include "run/report.h"
#include "run/stop_signal.h"
#include "trainer.h"

namespace gpt {
namespace {

constexpr std::int64_t kStepsBetweenEvaluations = 250;
constexpr std::int64_t kProfiledSteps = 5;

using Clock = std::chrono::steady_clock;

void print_profile(ampengine::LogLevel /*level*/, const std::string& table) {
  std::cout << '\n' << table << "\n\n";
}

std::string summary_of(const Settings& settings, const Inputs& inputs, const lm::Model& net,
                       const RunFolder& folder) {
  const torch::Device device = net->head().device();
  std::int64_t parameters = 0;
  std::int64_t adapters = 0;
  for (const torch::Tensor& parameter : net->parameters()) {
    constexpr std::int64_t kValuesInGroup = 32;
    (inputs.lora && parameter.requires_grad() ? adapters : parameters) +=
        lm::is_quantized(parameter) ? parameter.size(0) * parameter.size(1) * kValuesInGroup
                                    : parameter.numel();
  }
  const int ranks = ampengine::get_world_size();
  const std::string unit = inputs.corpus.text.tokenizer->unit();
  std::ostringstream text;
  text << "model    " << lm::printable(settings.init_from.value_or(settings.preset.name)) << ", "
       << parameters << " parameters"
       << (settings.base_bits ? c10::str(" in ", *settings.base_bits, " bits") : "")
       << (inputs.lora ? c10::str(" and ", adapters, " in adapters") : "") << ", " << settings.dtype
       << (settings.weights != "fp32" ? " weights, " : ", ") << settings.optimizer
       << (settings.states == "8bit" ? " with 8-bit states" : "")
       << (settings.shard && ranks > 1 ? ", sharded" : "")
       << (settings.update_in_backward ? ", updated in backward and not clipped" : "") << ", on "
       << device << " with " << (ranks > 1 ? c10::str(ranks, " ranks of ") : "")
       << torch::get_num_threads() << " threads\n"
       << "kernels  "
       << ampengine::describe_kernels(device, pick_dtype(settings.dtype),
                                      pick_matmul_dtype(settings.matmul))
       << '\n'
       << "data     " << inputs.corpus.size << ' ' << unit << ", "
       << inputs.corpus.text.tokenizer->size()
       << (inputs.start || unit == "ids" ? " in the vocabulary" : " distinct")
       << (unit == "bytes" && !settings.by_bytes && !inputs.start ? " (not UTF-8)" : "") << '\n'
       << remarks_on(inputs.corpus) << "metrics  "
       << lm::printable((folder.path() / "metrics.jsonl").string()) << '\n';
  return text.str();
}

/// The largest of the ranks' numbers.
std::int64_t agreed(std::int64_t own) {
  const torch::Tensor number = torch::tensor(own);
  ampengine::all_reduce(number, ampengine::ParallelMode::GLOBAL, ampengine::ReduceOp::kMax);
  return number.item<std::int64_t>();
}

/// Each rank reads the data for itself, and takes its share of the same batches.
void require_same_data(const lm::Corpus& corpus) {
  const auto own = static_cast<std::int64_t>(std::hash<std::string>()(corpus.identity) >> 1U);
  if (agreed(agreed(own) != own ? 1 : 0) != 0)
    throw std::runtime_error(
        "the ranks have read different data; give each the same --data, and not a pipe");
}

/// Loads the newest whole checkpoint, and returns its steps. `folder`, here and below, is null
/// on all ranks but the first, which alone touches files and prints.
std::int64_t resume(Trainer& trainer, const RunFolder* folder, bool asked) {
  std::vector<std::filesystem::path> files;
  if (folder != nullptr) files = folder->checkpoints();
  files.resize(static_cast<std::size_t>(agreed(std::ssize(files))));
  for (const std::filesystem::path& file : files) {
    try {
      const std::int64_t steps_done = trainer.load(file);
      ampengine::print_rank_0("resumed  at step " + std::to_string(steps_done));
      return steps_done;
    } catch (const std::runtime_error& error) {
      // A lack of memory or of permission is no reason to go back.
      if (agreed(dynamic_cast<const ampengine::DamagedFile*>(&error) != nullptr ? 1 : 0) == 0)
        throw;
      if (folder == nullptr) continue;
      // Under another name it is neither pruned nor written over.
      std::filesystem::rename(file, file.string() + ".unreadable");
      std::cerr << "gpt: " << lm::printable(error.what()) << "; it is set aside as .unreadable\n";
    }
  }
  if (folder != nullptr && has_finished_model(folder->path())) {
    throw std::runtime_error(lm::in_quotes(folder->path()) +
                             " holds a finished model, but no whole checkpoint to resume from; "
                             "pass --overwrite to train it again");
  }
  if (asked) ampengine::print_rank_0("resumed  from the start, as the folder has no checkpoint");
  return 0;
}

/// Returns the signal that stopped it, or 0.
int run_steps(Trainer& trainer, const lm::Batches& training, const lm::Batches& validation,
              const RunFolder* folder, const Settings& settings, std::int64_t steps_done) {
  const Preset& preset = settings.preset;
  const StopSignal stop_signal;
  std::optional<Report> report;
  if (folder != nullptr) report.emplace(folder->path(), steps_done, preset.steps);
  // The first steps are slow, as they allocate.
  const std::int64_t first_profiled = std::min(steps_done + 3, preset.steps);
  std::optional<ampengine::Profiler> profiler;
  auto last_time = Clock::now();
  std::int64_t last_line = steps_done;
  for (std::int64_t step = steps_done + 1; step <= preset.steps; ++step) {
    const auto stop = static_cast<int>(agreed(StopSignal::received()));
    const bool last = step == preset.steps;
    const bool evaluates = last || step % kStepsBetweenEvaluations == 0;
    const bool logs = evaluates || stop != 0 || step % settings.log_every == 0;
    if (settings.profile && folder != nullptr && step == first_profiled) {
      profiler.emplace(ampengine::ProfilerOptions{.trace = folder->path() / "trace.json",
                                                  .logger = print_profile});
    }
    const auto [loss, result, phases] = trainer.step(training.for_step(step), /*timed=*/logs);
    if (last || step + 1 == first_profiled + kProfiledSteps) profiler.reset();

    // Only lines, checkpoints and the precision samples make the host wait for a GPU.
    if (logs) {
      ampengine::all_reduce(loss);
      Metrics metrics{.step = step,
                      .loss = loss.item<double>(),
                      .lr = trainer.optimizer().learning_rate(),
                      .scale = trainer.optimizer().scaler().get_scale(),
                      .grad_norm = result.grad_norm(),
                      .skipped = trainer.optimizer().skipped_steps(),
                      .phases = phases};
      metrics.step_ms =
          std::chrono::duration<double, std::milli>(Clock::now() - last_time).count() /
          static_cast<double>(step - last_line);
      metrics.tokens_per_s =
          static_cast<double>(training.rows * training.data.context) / metrics.step_ms * 1000;
      if (evaluates)
        metrics.val_loss =
            trainer.evaluate(validation, last ? settings.eval_rows : settings.quick_eval_rows);
      if (report) report->add(metrics);
      last_time = Clock::now();
      last_line = step;
    }
    if (last || stop != 0 || step % settings.save_every == 0) {
      const auto start = Clock::now();
      trainer.save(folder != nullptr ? folder->checkpoint(step) : "", step);
      if (folder != nullptr) folder->prune();
      last_time += Clock::now() - start;
    }
    if (stop != 0) return stop;
  }
  return 0;
}

lm::Model starting_model(const Settings& settings, const Inputs& inputs) {
  torch::manual_seed(settings.seed);
  if (!inputs.start) return lm::make_gpt2(inputs.shape);
  if (!inputs.lora) return lm::load_model(*inputs.start);
  lm::Model net = lm::load_model(
      *inputs.start, {.frozen_as = pick_dtype(settings.dtype), .bits = settings.base_bits});
  if (!net->lora()) net->add_adapters(*inputs.lora);
  return net;
}

std::unique_ptr<RunFolder> claim_folder(const Settings& settings, const Inputs& inputs) {
  std::vector<std::filesystem::path> sources;
  if (const auto& start = inputs.start)
    sources = {start->folder, start->adapter_folder.value_or(start->folder)};
  return std::make_unique<RunFolder>(settings, inputs.identity, sources);
}

void save_result(const std::filesystem::path& folder, const Settings& settings,
                 const Inputs& inputs, const lm::LanguageModel& net) {
  const auto announce = [](const std::filesystem::path& file) {
    std::cout << "saved    " << lm::printable(file.string()) << '\n' << std::flush;
  };
  const auto save_whole = [&](const std::filesystem::path& where, const lm::LanguageModel& whole) {
    lm::save_model(where, whole, inputs.corpus.text, inputs.start ? &*inputs.start : nullptr);
    announce(where / lm::kWeightsFile);
  };
  if (!inputs.start || !inputs.lora) return save_whole(folder, net);
  lm::save_adapter(folder, net, inputs.corpus.text, *inputs.start);
  announce(folder / lm::kAdapterWeightsFile);
  // An earlier merged model of this run would no longer match its adapter.
  if (settings.merge || exists(folder / kMergedFolder / lm::kWeightsFile))
    save_whole(folder / kMergedFolder, *lm::merged_model(*inputs.start, net));
}

}  // namespace

int train(Settings settings) {
  ampengine::init_distributed({.timeout = std::chrono::seconds(settings.timeout_s)});
  require_fit_for_ranks(settings, ampengine::get_world_size());
  const int rank = ampengine::get_rank();
  const torch::Device device = pick_device(settings.device);
  const c10::DeviceGuard current(device);  // the timers wait for the current GPU
  const std::int64_t date = agreed(rank == 0 ? date_of_run(settings) : 0);
  const Inputs inputs = read_inputs(settings, date, /*quiet=*/rank > 0);
  settings.preset.steps = inputs.steps;
  const lm::Corpus& corpus = inputs.corpus;
  require_same_data(corpus);
  const bool is_short_of_memory = settings.base_bits && settings.recompute;
  if (is_short_of_memory) ampengine::return_freed_memory();
  const lm::Model net = starting_model(settings, inputs);
  net->recompute = settings.recompute;
  net->to(device);
  if (!is_short_of_memory) ampengine::keep_freed_memory();
  Trainer trainer(net, settings, corpus.training.packed);

  if (rank > 0)
    torch::manual_seed(settings.seed + static_cast<std::uint64_t>(rank));  // for dropout

  const auto folder = rank == 0 ? claim_folder(settings, inputs) : nullptr;
  const std::string summary = folder ? summary_of(settings, inputs, net, *folder) : "";
  std::cout << summary << std::flush;
  const std::int64_t steps_done = resume(trainer, folder.get(), settings.resume);
  if (steps_done > settings.preset.steps) {
    throw std::invalid_argument(c10::str("--steps is ", settings.preset.steps,
                                         ", but the run has already done ", steps_done));
  }
  const auto batches = [&](const lm::Sequences& data, std::uint64_t seed) {
    return lm::Batches{.data = data, .rows = settings.preset.batch, .seed = seed, .device = device};
  };
  const int stop = run_steps(trainer, batches(corpus.training, settings.seed),
                             batches(corpus.validation, 0), folder.get(), settings, steps_done);
  if (!folder) return stop;
  if (trainer.replays_graph()) std::cout << "graph    the untimed steps replayed a CUDA graph\n";
  if (steps_done < settings.preset.steps || !exists(folder->path() / "report.html"))
    write_html_report(folder->path(), summary, trainer.optimizer().precision_report());
  std::cout << "report   " << lm::printable((folder->path() / "report.html").string()) << '\n';
  if (stop != 0) {
    std::cout << "saved    " << lm::printable(folder->checkpoints().front().string())
              << "; add --resume to go on\n";
    return stop;
  }
  save_result(folder->path(), settings, inputs, *net);
  const std::string text =
      corpus.text.tokenizer->decode(corpus.prompt) +
      lm::generate(net, corpus.text, corpus.prompt,
                   generation_for(settings, corpus.text, /*is_answer=*/corpus.has_chats));
  std::cout << "\nsample\n------\n" << lm::printable(text) << '\n';
  return 0;
}

}  // namespace gpt
