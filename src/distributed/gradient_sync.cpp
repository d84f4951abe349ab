#include "distributed/gradient_sync.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <ranges>

#include "base/require.h"
#include "distributed/placement.h"
#include "distributed/sparse_mean.h"
#include "hooks/backward_graph.h"

namespace ampengine::distributed {
namespace {

using detail::require;

constexpr const char* kStep = "step";

Group& data_group() { return World::get().group(ParallelMode::DATA); }

bool is_trained(const at::Tensor& parameter) { return parameter.requires_grad(); }

/// A rank's weight in a mean. When only edits of one mean are averaged the ranks count alike, but
/// for one that missed the edits, which has next to no say.
double weight_of(const GradientSync::Contribution& rank, bool only_edits) {
  if (!only_edits) return rank.count;
  return rank.missed_edits ? 0x1p-40 : 1;
}

/// The sum of the weights of the group's ranks.
double weight_of(const Group& group, const std::vector<GradientSync::Contribution>& all,
                 bool only_edits) {
  const int stride = get_world_size(ParallelMode::MODEL);
  double sum = 0;
  for (const int rank : group.ranks())
    sum += weight_of(all[static_cast<std::size_t>(rank / stride)], only_edits);
  return sum;
}

/// For work that overwrites gradients or weights piece by piece. After an error, such as a lack of
/// memory, they are neither the old nor the new ones, and a second try must not take them for
/// either.
void or_end_the_run(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    if (World::get().failed()) throw;
    World::get().fail(kStep, message_of(error));
  }
}

}  // namespace

GradientSync::GradientSync(const std::vector<at::Tensor>& parameters,
                           std::shared_ptr<torch::nn::Module> model,
                           const DataParallelOptions& options, const std::string& settings,
                           const char* call)
    : model_(std::move(model)), options_(options) {
  static std::atomic<int> made = 0;
  number_ = ++made;
  data_group().meet(call);
  number_ = std::stoi(data_group().broadcast_text(std::to_string(number_), 0, call));
  plan(parameters,
       c10::str(settings, "\nbf16_gradients ", options.bf16_gradients, ", broadcast_buffers ",
                options.broadcast_buffers, ", bucket_bytes ", options.bucket_bytes,
                ", shard_state ", options.shard_state, "\n"),
       call);
}

GradientSync::~GradientSync() {
  // A collective that the other ranks never join would keep its connection from closing.
  if (!buckets_->in_flight()) return;
  for (const auto& [ranks, group] : groups_) group->abandon();
}

// The model's order comes first: backward runs through it in reverse.
Named GradientSync::named(const std::vector<at::Tensor>& parameters) const {
  Named all = model_ ? parameters_of(*model_) : Named();
  std::unordered_set<const void*> seen;
  for (const auto& [name, tensor] : all) seen.insert(tensor.unsafeGetTensorImpl());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (seen.insert(parameters[i].unsafeGetTensorImpl()).second)
      all.emplace_back(c10::str("parameter ", i), parameters[i]);
  }
  return all;
}

bool GradientSync::is_planned(const std::vector<at::Tensor>& parameters) const {
  std::vector<bool> found(buckets_->parameter_count());
  for (const at::Tensor& parameter : parameters) {
    // A parameter that was frozen since stays in the plan: it may still have a gradient.
    const std::optional<std::size_t> place = buckets_->find(parameter);
    if (place ? !buckets_->still_fits(*place) : is_trained(parameter)) return false;
    if (place) found[*place] = true;
  }
  return std::ranges::count(found, false) == 0;
}

void GradientSync::plan(const std::vector<at::Tensor>& parameters, const std::string& settings,
                        const char* call) {
  std::unordered_set<const void*> trained;
  for (const at::Tensor& parameter : parameters) {
    if (is_trained(parameter) || (buckets_ && buckets_->find(parameter)))
      trained.insert(parameter.unsafeGetTensorImpl());
  }
  Named tensors = named(parameters);
  const std::size_t weights = tensors.size();
  std::vector<at::Tensor> order;
  std::string lines = settings;
  for (const auto& [name, tensor] : tensors | std::views::reverse) {
    if (!trained.contains(tensor.unsafeGetTensorImpl())) continue;
    order.push_back(tensor);
    const std::optional<int> owner =
        options_.shard_state ? shard_of(tensor)->sharding.owner : std::nullopt;
    lines += c10::str(name, " being trained, with strides ", tensor.strides(),
                      owner ? c10::str(", by rank ", *owner) : "", "\n");
  }
  if (model_) std::ranges::move(buffers_of(*model_), std::back_inserter(tensors));
  require_same(data_group(), describe(tensors, ParallelMode::DATA) + lines, call);

  std::unordered_set<const void*> synced;
  for (const at::Tensor& tensor : synced_) synced.insert(tensor.unsafeGetTensorImpl());
  synced_ = c10::fmap(tensors, [](const auto& item) { return item.second; });
  if (!buckets_) {  // an earlier optimizer may have left masters that differ between the ranks
    const auto buffers = tensors.begin() + static_cast<std::ptrdiff_t>(weights);
    broadcast_weights({tensors.begin(), buffers}, ParallelMode::DATA, call);
    tensors.erase(tensors.begin(), buffers);
  }
  std::erase_if(tensors, [&](const auto& item) {
    return synced.contains(item.second.unsafeGetTensorImpl());
  });
  broadcast_tensors(tensors, ParallelMode::DATA, call);
  buckets_ = std::make_unique<Buckets>(order, options_, groups_, call);
}

void GradientSync::gather_weights() {
  or_end_the_run([&] { buckets_->gather_weights(); });
}

Group& GradientSync::shard_group() {
  std::shared_ptr<Group>& group = groups_[data_group().ranks()];
  if (!group) group = std::make_shared<Group>(data_group().ranks());
  return *group;
}

void GradientSync::backward(const at::Tensor& loss, bool retain_graph,
                            const std::vector<at::Tensor>& parameters, double count) {
  if (!is_planned(parameters)) return loss.backward({}, retain_graph);
  // A bucket follows one stream, and autograd joins several only at the end of the pass.
  if (std::ranges::any_of(parameters, &at::Tensor::is_cuda) && !detail::runs_on_one_stream(loss)) {
    loss.backward({}, retain_graph);
    return send_gpu_buckets(count);
  }
  awaited_.assign(buckets_->size(), 0);
  for (std::size_t i = 0; i < buckets_->parameter_count(); ++i) {
    if (!is_trained(buckets_->parameter(i))) continue;
    for (const std::size_t bucket : buckets_->buckets_of(i)) ++awaited_[bucket];
  }
  detail::backward_leaf_by_leaf(loss, retain_graph,
                                [&](const at::Tensor& leaf) { on_gradient(leaf, count); });
  send_gpu_buckets(count);
}

// A collective that waits for a peer blocks the GPU, and a host that waits for that GPU never
// reaches the exchange that tells the peer to join in. So every rank always sends all GPU buckets.
void GradientSync::send_gpu_buckets(std::optional<double> factor) {
  for (std::size_t bucket = 0; bucket < buckets_->size(); ++bucket) {
    if (on_gpu(bucket) && !buckets_->sent(bucket)) buckets_->send(bucket, factor);
  }
}

// The host never waits here for another rank, which may have no backward pass to run.
void GradientSync::on_gradient(const at::Tensor& parameter, double factor) {
  const std::optional<std::size_t> place = buckets_->find(parameter);
  if (!place || !is_trained(parameter)) return;
  for (const std::size_t bucket : buckets_->buckets_of(*place)) --awaited_[bucket];
  // A GPU's bucket is sent only from a gradient on that GPU, so that it is on backward's stream.
  for (; next_bucket_ < buckets_->size() && awaited_[next_bucket_] == 0; ++next_bucket_) {
    if (buckets_->sent(next_bucket_)) continue;
    if ((*buckets_)[next_bucket_].device() != parameter.device() ||
        !buckets_->has_room(next_bucket_))
      return;
    buckets_->send(next_bucket_, factor);
  }
}

GradientSync::Meeting GradientSync::meet(const Contribution& own, bool stale,
                                         const std::vector<bool>& outdated) const {
  std::string flags;
  for (std::size_t i = 0; i < buckets_->size(); ++i) flags.push_back(buckets_->sent(i) ? 1 : 0);
  for (const bool each : outdated) flags.push_back(each ? 1 : 0);
  constexpr char kDense = 127;  // above any number of sparse dimensions, so that it prevails
  for (std::size_t i = 0; i < buckets_->parameter_count(); ++i) {
    const at::Tensor& grad = buckets_->parameter(i).grad();
    const bool is_sparse =
        own.keeps_sparse && grad.defined() && grad.is_sparse() && grad.sparse_dim() > 0;
    flags.push_back(static_cast<char>(is_sparse ? grad.sparse_dim() : grad.defined() ? kDense : 0));
  }
  flags.push_back(stale ? 1 : 0);

  struct Note {
    Contribution contribution;
    std::size_t flags_hash;
  };
  const Note note{.contribution = own, .flags_hash = std::hash<std::string>()(flags)};
  const std::vector<Note> notes = data_group().meet_with(
      note, kStep,
      c10::str(" of optimizer ", number_, ", with ", buckets_->parameter_count(), " parameters"));
  // As a rule the ranks' flags are the same, which saves an exchange.
  if (std::ranges::count(notes, note.flags_hash, &Note::flags_hash) < std::ssize(notes)) {
    const at::Tensor on_any = at::tensor(std::vector<std::int8_t>(flags.begin(), flags.end()));
    data_group().all_reduce(on_any, ReduceOp::kMax, kStep).wait();
    flags.assign(static_cast<const char*>(on_any.const_data_ptr()), flags.size());
  }
  const auto buckets = static_cast<std::ptrdiff_t>(buckets_->size());
  std::vector<std::int64_t> sparse_dims(flags.begin() + 2 * buckets, flags.end() - 1);
  std::ranges::replace(sparse_dims, kDense, 0);
  return {.ranks = c10::fmap(notes, [](const Note& each) { return each.contribution; }),
          .sent = {flags.begin(), flags.begin() + buckets},
          .outdated = {flags.begin() + buckets, flags.begin() + 2 * buckets},
          .has_gradient = {flags.begin() + 2 * buckets, flags.end() - 1},
          .sparse_dims = std::move(sparse_dims),
          .stale = flags.back() != 0};
}

GradientSync::Outcome GradientSync::average(const std::vector<at::Tensor>& parameters,
                                            Contribution own) {
  Buckets& buckets = *buckets_;
  const bool planned = is_planned(parameters);
  const std::vector<bool> changed = buckets.outdated(own.count);
  // At a later meeting the ranks cannot be sure that all will send.
  if (!own.has_mean) send_gpu_buckets(planned ? std::optional(own.count) : std::nullopt);
  const Meeting met = meet(own, !planned, changed);
  const auto any = [&](const auto& has) { return std::ranges::any_of(met.ranks, has); };
  const auto all = [&](const auto& has) { return std::ranges::all_of(met.ranks, has); };
  const bool mixed = any([](const Contribution& rank) { return rank.weighted == true; }) &&
                     any([](const Contribution& rank) { return rank.weighted == false; });
  const bool parted = any(&Contribution::has_mean) && !all(&Contribution::has_mean);
  const bool has_any = any([](const Contribution& rank) { return rank.count > 0; });
  const bool wanted = !met.stale && !mixed && !parted && !any(&Contribution::was_edited) &&
                      has_any &&
                      (any(&Contribution::is_new) || any(&Contribution::has_edited_mean) ||
                       any(&Contribution::missed_edits));
  const bool only_edits = !any(&Contribution::is_new);
  const double weight = weight_of(own, only_edits);
  const std::vector<bool> used =
      wanted ? met.has_gradient : std::vector<bool>(buckets.parameter_count());

  for (std::size_t bucket = 0; bucket < buckets.size(); ++bucket) {
    const bool needed =
        met.sent[bucket] ||
        std::ranges::any_of(buckets[bucket].tensors(), [&](std::size_t i) { return used[i]; });
    // If the parameters have changed, this only matches the collectives that others have begun.
    if (needed && !buckets.sent(bucket))
      buckets.send(bucket, met.stale ? std::nullopt : std::optional(weight));
  }
  for (std::size_t bucket = 0; bucket < buckets.size(); ++bucket) {
    if (wanted && met.outdated[bucket]) buckets.send(bucket, weight);
  }
  next_bucket_ = 0;
  buckets.finish();

  const auto factor = [&](const Group& group) {
    const double sum = weight_of(group, met.ranks, only_edits);
    return sum > 0 ? 1 / sum : 0;
  };
  const Buckets::Means means{.used = used, .factor = factor, .wide = own.wide};
  const bool whole = !options_.shard_state || any(&Contribution::reads);
  if (wanted) {
    or_end_the_run([&] {
      const std::vector<at::Tensor> rows = buckets.rows_of_any_rank(met.sparse_dims);
      whole ? buckets.store_whole(means) : buckets.store_shards(means);
      for (std::size_t i = 0; i < rows.size(); ++i) {
        if (rows[i].defined()) keep_only(rows[i], buckets.parameter(i), /*in_shard=*/!whole);
      }
    });
  }
  buckets.drop_sums();
  require<std::logic_error>(
      !mixed,
      "step: some ranks gave backward() a weight and others did not; give one on all or on none");
  require<std::logic_error>(
      !parted,
      "step: a rank cleared its gradients after backward(), when the other ranks already had them "
      "in their mean; call zero_grad() on all ranks, or leave a batch out with a weight of 0");
  require<std::logic_error>(
      !any(&Contribution::was_edited),
      "step: gradients were changed while each rank still had its own, as with shard_state, a "
      "short window or a second backward(); call zero_grad(), and in future unscale_() before the "
      "edit");
  if (met.stale) {
    plan(parameters, {}, kStep);
    own.is_new = true;
    return average(parameters, own);
  }
  const bool all_final = all(&Contribution::is_final);
  if (all_final && has_any && model_ && options_.broadcast_buffers) broadcast_buffers();
  const Mean where = whole ? Mean::kInGradients : Mean::kInShards;
  return {.mean = has_any ? where : Mean::kNone,
          .all_final = all_final,
          .any_noted = any(&Contribution::noted)};
}

at::Tensor GradientSync::agreed(const at::Tensor& parameter, const at::Tensor& values,
                                const char* call) {
  if (!values.defined() || marks_of(parameter).experts > 1) return values;
  const Named named = {{"the rows", values.clone(at::MemoryFormat::Contiguous)}};
  data_group().meet(call);
  require_same(data_group(), describe(named, ParallelMode::DATA), call);
  broadcast_tensors(named, ParallelMode::DATA, call);
  return named.front().second;
}

void GradientSync::broadcast_buffers() const {
  const Named buffers = buffers_of(*model_);
  std::size_t bytes = 0;
  for (const auto& [name, buffer] : buffers) bytes += buffer.nbytes();
  if (buffers.empty()) return;
  data_group().meet(kStep, c10::str(" with ", bytes, " bytes of buffers"));
  broadcast_tensors(buffers, ParallelMode::DATA, kStep);
}

}  // namespace ampengine::distributed
