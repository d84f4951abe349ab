// A load first reads and checks every part, and changes the model only once all have passed.
#include <ATen/Context.h>

#include "amp/optimizer_link.h"
#include "amp/wrappers.h"
#include "ampengine/io/checkpoint_file.h"
#include "base/log.h"
#include "hooks/leaves.h"
#include "hooks/thread_modes.h"
#include "io/checkpoint_format.h"
#include "io/named_state.h"
#include "io/replica_files.h"
#include "io/scheduler_state.h"
#include "io/shard_reader.h"
#include "optim/joined.h"
#include "optim/optimizer_state.h"
#include "optim/param_groups.h"
#include "runtime/random_state.h"

namespace ampengine {
namespace io {
namespace {

using detail::Commit;
using detail::require;

constexpr const char* kLoadCall = "load_checkpoint";

/// Moves the names that start with `prefix` to `to`, and says whether there were any.
bool take(StateDict& from, const std::string& prefix, StateDict& to) {
  const auto move = [&](auto& source, auto& target) {
    const std::size_t before = target.size();
    for (auto item = source.lower_bound(prefix);
         item != source.end() && item->first.starts_with(prefix);)
      target.insert(source.extract(item++));
    return target.size() - before;
  };
  return move(from.tensors, to.tensors) + move(from.scalars, to.scalars) > 0;
}

class Loader {
 public:
  Loader(std::unique_ptr<Source> source, const Replicas& replicas, const Parts& parts,
         const CheckpointOptions& options)
      : options_(options) {
    const distributed::Group& group = *replicas.same_weights;
    Reader reader(std::move(source));
    const bool is_checkpoint = open_checkpoint(reader);
    contents_.texts = reader.header().metadata;
    std::vector<NamedTensor> targets = parts.tensors;
    const auto in_models = detail::addresses_of(
        c10::fmap(targets, [](const NamedTensor& named) { return named.tensor; }));
    for (const OptimizerPart& part : parts.optimizers) {
      detail::list_once(*part.optimizer.inner, kLoadCall);
      if (part.optimizer.wrapper != nullptr)
        part.optimizer.wrapper->step().params().shard(kLoadCall);
      optimizers_.push_back(
          {part, name_parameters(*part.optimizer.inner, parts.tensors, part.name)});
      std::ranges::copy_if(optimizers_.back().parameters, std::back_inserter(targets),
                           [&](const NamedTensor& named) {
                             return !in_models.contains(named.tensor.unsafeGetTensorImpl());
                           });
    }
    for (const NamedTensor& each : targets) detail::require_loadable(each.tensor, kLoadCall);
    const std::string prefix = is_checkpoint ? kModelPrefix : "";
    resizing_ = std::make_unique<Resizing>(options.resize ? targets : std::vector<NamedTensor>(),
                                           reader.header(), prefix);
    const ModelMatch match(targets, reader.header(), prefix, mismatch_);
    std::erase_if(mismatch_.unmatched.unexpected,
                  [&](const std::string& name) { return parts.is_foreign(name); });
    OwnPart own(contents_.texts, parts.optimizers, group);
    ShardReader shards(reader.header(), /*cuts_weights=*/replicas.have_all_shards());
    for (const Optimizer& each : optimizers_) shards.add(each, each.parameters, match);
    const auto is_state = [&](const std::string& name) {
      return std::ranges::any_of(
          optimizers_, [&](const Optimizer& each) { return name.starts_with(each.prefix); });
    };
    // Names are judged after the checksum, so that damage is reported as damage.
    const auto wanted = [&](const std::string& name) {
      if (match.wants(name)) return mismatch_.misshapen.empty();
      return is_checkpoint && (own.wants(name) || is_state(name) ||
                               (options.extra != nullptr && name.starts_with(kExtraPrefix)));
    };
    contents_.tensors = read_joined(
        reader, is_checkpoint, wanted, [&](const std::string& name, const at::Tensor& tensor) {
          return own.add_to_mean(name, tensor) ? at::Tensor() : shards.cut(name, tensor);
        });
    if (!mismatch_.misshapen.empty()) mismatch_.check(options.strict);
    weights_ = match.pairs(contents_.tensors);
    if (is_checkpoint) {
      epoch_ = contents_.integer("epoch");
      own.restore(contents_);
    } else {
      contents_ = {};
    }
  }

  void prepare() {
    for (Optimizer& each : optimizers_) {
      if (expect(each.prefix + "place.", each.prefix.substr(0, each.prefix.size() - 1)))
        each.state = by_number(contents_.under(each.prefix), *each.optimizer.inner, each.parameters,
                               mismatch_);
    }
    const bool has_scaler = options_.scaler != nullptr && expect(kScalerPrefix, "grad_scaler");
    const bool has_scheduler =
        options_.scheduler.is_set() && expect(scheduler_key(options_.scheduler), "scheduler");
    mismatch_.check(options_.strict);
    if (const std::string left = mismatch_.describe(); !left.empty())
      warnings_.push_back("not loaded: " + left);

    // The weights come first, as they start the averages again, which a saved one then replaces.
    commits_.emplace_back();
    for (Optimizer& each : optimizers_) prepare_optimizer(each);
    commits_.front() = prepare_values(weights_, had_masters_);
    if (has_scaler) prepare_scaler(*options_.scaler);
    if (has_scheduler) commits_.push_back(prepare_scheduler(options_.scheduler, contents_));
    if (options_.extra != nullptr) prepare_extra(*options_.extra);
    if (options_.restore_random_state) prepare_random_state();
  }

  std::int64_t commit() {
    for (const Commit& each : commits_) each();
    resizing_->keep();
    for (const auto& [target, values] : weights_) {
      if (contents_.texts.contains(kTrainedPrefix + target.names.front()))
        detail::attach<detail::WeightRecord>(target.tensor).has_trained = true;
    }
    for (const std::string& text : warnings_)
      detail::log(LogLevel::kWarning, c10::str(kLoadCall, ": ", text));
    return epoch_;
  }

  /// Each rank has read only its shards of these weights.
  [[nodiscard]] Tensors sharded_weights() const {
    Tensors stubs;
    for (const auto& [target, values] : weights_) {
      if (distributed::is_stub(values)) stubs[target.names.front()] = values;
    }
    return stubs;
  }
  void gather_weights(distributed::Group& group) const {
    const c10::NoGradGuard no_grad;
    for (const auto& [target, values] : weights_) {
      const distributed::Shard* shard = distributed::shard_of(values);
      if (shard == nullptr) continue;
      target.tensor.copy_(distributed::gathered(
          {.sharding = shard->sharding, .values = shard->values.to(target.tensor.scalar_type())},
          group, kLoadCall));
    }
  }

 private:
  struct Optimizer : OptimizerPart {
    std::vector<NamedTensor> parameters;
    std::optional<StateDict> state = {};  ///< Unset if the file lacks it.
  };

  /// Whether the file has a part that the caller asked for. If not, the part is missing.
  bool expect(const std::string& prefix, const std::string& part) {
    if (!items_under(contents_.texts, prefix).empty()) return true;
    mismatch_.unmatched.missing.emplace_back(part);
    return false;
  }

  void prepare_optimizer(Optimizer& part) {
    const detail::AnyOptimizer optimizer = part.optimizer;
    for (const NamedTensor& named : part.parameters) {
      if (!resizing_->changed(named.tensor) ||
          (part.state && part.state->tensors.contains("archive")))
        continue;
      // The present state has the old size, and must not stay where the file has none.
      commits_.emplace_back([optimizer, key = named.tensor.unsafeGetTensorImpl()] {
        for (auto* member : detail::members_of(*optimizer.inner)) member->state().erase(key);
      });
    }
    if (!part.state) return;
    StateDict& state = *part.state;
    bool has_masters = false;
    for (std::size_t i = 0; i < part.parameters.size(); ++i) {
      if (state.scalars.erase(detail::joined("master.", i)) == 0) continue;
      had_masters_.insert(part.parameters[i].tensor.unsafeGetTensorImpl());
      has_masters = true;
    }
    if (optimizer.wrapper == nullptr)
      return prepare_plain_optimizer(*optimizer.inner, state, has_masters);
    if (optimizer.wrapper->step().schedule().is_set() &&
        !state.scalars.contains("schedule.position")) {
      warnings_.emplace_back(
          "the file has no schedule, so the optimizer's stays where it is; set_schedule takes a "
          "position");
    }
    detail::StateReader reader(state, kLoadCall, detail::Copy::kNo);
    commits_.push_back(optimizer.wrapper->prepare_load(reader, has_masters));
  }

  void prepare_plain_optimizer(torch::optim::Optimizer& optimizer, StateDict& state,
                               bool has_masters) {
    StateDict for_wrapper;
    take(state, "grad_scaler.", for_wrapper);
    for (const auto& [prefix, name] : {std::pair{"schedule.", "the schedule"},
                                       {"average", "the weight average"},
                                       {"window.", "the open accumulation window"}}) {
      if (take(state, prefix, for_wrapper))
        warnings_.push_back(c10::str(name,
                                     " needs an AMPOptimizer, and is loaded only if you wrap the "
                                     "optimizer before it trains"));
    }
    const auto store =
        std::make_shared<detail::ParamStore>(optimizer, /*makes_masters=*/false, kLoadCall);
    detail::StateReader reader(state, kLoadCall, detail::Copy::kNo);
    commits_.emplace_back([store, for_wrapper, load = store->prepare_load(reader, has_masters)] {
      load();
      detail::keep_for_wrapper(store->optimizer(), for_wrapper);
    });
  }

  void prepare_scaler(GradScaler& scaler) {
    detail::GradScalerImpl& impl = detail::impl_of(scaler);
    impl.require_between_steps(kLoadCall);
    const StateDict state = contents_.under(kScalerPrefix);
    detail::StateReader reader(state, kLoadCall);
    commits_.emplace_back(
        [&impl, saved = impl.scale->snapshot().after_loading("", reader)] { impl.restore(saved); });
  }

  void prepare_extra(ExtraState& extra) {
    const StateDict state = contents_.under(kExtraPrefix);
    const ExtraState saved{.scalars = state.scalars,
                           .texts = items_under(contents_.texts, kExtraTextPrefix),
                           .tensors = state.tensors};
    commits_.emplace_back([&extra, saved] { extra = saved; });
  }

  void prepare_random_state() {
    detail::RandomState random;
    const Tensors saved = items_under(contents_.tensors, kRandomPrefix);
    if (saved.contains("cpu")) random.states.emplace_back(c10::kCPU, saved.at("cpu"));
    const Tensors gpus = items_under(saved, "cuda.");
    const detail::RandomState present = detail::RandomState::now();
    if (gpus.size() == 1 && present.states.size() == 2) {  // a run on one GPU may move to another
      random.states.emplace_back(present.states[1].first, gpus.begin()->second);
    } else {
      for (int i = 0; i < detail::gpu_count(); ++i) {
        const auto found = gpus.find(std::to_string(i));
        if (found != gpus.end())
          random.states.emplace_back(c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(i)),
                                     found->second);
      }
    }
    for (const auto& [device, state] : random.states) {
      at::globalContext().defaultGenerator(device).clone().set_state(
          state);  // throws for a bad one
    }
    commits_.emplace_back([random] { random.restore(); });
  }

  std::vector<Optimizer> optimizers_;
  std::unique_ptr<Resizing> resizing_;
  CheckpointOptions options_;
  Contents contents_;
  std::int64_t epoch_ = 0;
  Mismatch mismatch_;
  std::vector<std::pair<NamedTensor, at::Tensor>> weights_;
  std::set<const void*> had_masters_;
  std::vector<Commit> commits_;
  std::vector<std::string> warnings_;
};

}  // namespace
}  // namespace io

std::int64_t load_checkpoint(const detail::InputFile& file, detail::ModuleRef model,
                             detail::AnyOptimizer optimizer, const CheckpointOptions& options) {
  using io::kLoadCall;
  const detail::OrdinaryThread ordinary;
  const io::Parts parts(model, optimizer, options, kLoadCall);
  const io::Replicas replicas(parts.tensors, options.this_rank_alone, kLoadCall);
  const auto together = [&](const std::function<void()>& work) {
    replicas.everyone->agree(kLoadCall, [&] { io::reading(kLoadCall, file, work); });
  };
  std::unique_ptr<io::Loader> loader;
  together([&] {
    io::SharedFile(*replicas.same_weights, kLoadCall)
        .read(file, [&](std::unique_ptr<io::Source> source) {
          loader = std::make_unique<io::Loader>(std::move(source), replicas, parts, options);
        });
    loader->prepare();
  });
  if (replicas.have_all_shards())
    together([&] { distributed::require_same_stubs(loader->sharded_weights(), kLoadCall); });
  std::int64_t epoch = 0;
  together([&] { epoch = loader->commit(); });
  io::reading(kLoadCall, file, [&] { loader->gather_weights(*replicas.same_weights); });
  return epoch;
}

}  // namespace ampengine
