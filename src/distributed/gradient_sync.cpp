#include "distributed/gradient_sync.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <ranges>

#include "base/require.h"
#include "distributed/placement.h"
#include "hooks/backward_graph.h"

namespace ampengine::distributed {
namespace {

using detail::require;

constexpr const char* kStep = "step";

/// Indices into the status vector that `report` makes and the ranks all-reduce. After these come
/// each rank's count, each rank's `say_in_edits`, which buckets were sent, which are outdated, and
/// which parameters have gradients.
enum Field : std::uint8_t {
  kStale,
  kWeighted,
  kUnweighted,
  kFinal,
  kNew,
  kHasMean,
  kMeanEdited,
  kEdited,
  kReads,
  kNoted,
  kCounts
};

Group& data_group() { return World::get().group(ParallelMode::DATA); }

bool is_trained(const at::Tensor& parameter) { return parameter.requires_grad(); }

/// A rank's weight when only edits of one mean are averaged. One that missed them has next to none.
double say_in_edits(const GradientSync::Contribution& own) {
  return own.missed_edits ? 0x1p-40 : 1;
}

/// The sum of the counts of the group's ranks.
double count_in(const Group& group, const double* counts) {
  const int stride = get_world_size(ParallelMode::MODEL);
  double sum = 0;
  for (const int rank : group.ranks()) sum += counts[rank / stride];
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

at::Tensor GradientSync::report(const Contribution& own, bool stale,
                                const std::vector<bool>& outdated) const {
  std::vector<double> fields(kCounts + 2 * data_group().ranks().size());
  fields[kStale] = stale ? 1 : 0;
  if (own.weighted) fields[*own.weighted ? kWeighted : kUnweighted] = 1;
  for (const auto& [field, is_so] : {std::pair{kFinal, own.is_final},
                                     {kNew, own.is_new},
                                     {kHasMean, own.has_mean},
                                     {kMeanEdited, own.has_edited_mean || own.missed_edits},
                                     {kEdited, own.was_edited},
                                     {kReads, own.reads},
                                     {kNoted, own.noted}}) {
    fields[field] = is_so ? 1 : 0;
  }
  fields[kCounts + static_cast<std::size_t>(data_group().rank())] = own.count;
  fields[kCounts + static_cast<std::size_t>(data_group().size() + data_group().rank())] =
      say_in_edits(own);
  for (std::size_t i = 0; i < buckets_->size(); ++i) fields.push_back(buckets_->sent(i) ? 1 : 0);
  fields.insert(fields.end(), outdated.begin(), outdated.end());
  for (std::size_t i = 0; i < buckets_->parameter_count(); ++i)
    fields.push_back(buckets_->parameter(i).grad().defined() ? 1 : 0);
  return at::tensor(fields, at::kDouble);
}

GradientSync::Outcome GradientSync::average(const std::vector<at::Tensor>& parameters,
                                            Contribution own) {
  Buckets& buckets = *buckets_;
  const bool planned = is_planned(parameters);
  const std::vector<bool> changed = buckets.outdated(own.count);
  // At a later meeting the ranks cannot be sure that all will send.
  if (!own.has_mean) send_gpu_buckets(planned ? std::optional(own.count) : std::nullopt);
  data_group().meet(kStep, c10::str(" of optimizer ", number_, ", with ", buckets.parameter_count(),
                                    " parameters"));
  const at::Tensor summed = report(own, !planned, changed);
  data_group().all_reduce(summed, ReduceOp::kSum, kStep).wait();
  const auto* fields = summed.const_data_ptr<double>();
  const double* counts = fields + kCounts;
  const double* sent = counts + 2 * data_group().ranks().size();
  const double* outdated = sent + buckets.size();
  const double* with_gradients = outdated + buckets.size();
  const bool stale = fields[kStale] > 0;
  const bool mixed = fields[kWeighted] > 0 && fields[kUnweighted] > 0;
  const bool parted = fields[kHasMean] > 0 && fields[kHasMean] < data_group().size();
  const bool has_any = count_in(data_group(), counts) > 0;
  const bool wanted = !stale && !mixed && !parted && fields[kEdited] == 0 && has_any &&
                      fields[kNew] + fields[kMeanEdited] > 0;
  if (fields[kNew] == 0 && !stale) {
    own.count = say_in_edits(own);
    counts += data_group().size();
  }
  std::vector<bool> used(buckets.parameter_count());
  for (std::size_t i = 0; i < used.size(); ++i) used[i] = wanted && with_gradients[i] > 0;

  for (std::size_t bucket = 0; bucket < buckets.size(); ++bucket) {
    const bool needed =
        sent[bucket] > 0 ||
        std::ranges::any_of(buckets[bucket].tensors(), [&](std::size_t i) { return used[i]; });
    // If the parameters have changed, this only matches the collectives that others have begun.
    if (needed && !buckets.sent(bucket))
      buckets.send(bucket, stale ? std::nullopt : std::optional(own.count));
  }
  for (std::size_t bucket = 0; bucket < buckets.size(); ++bucket) {
    if (wanted && outdated[bucket] > 0) buckets.send(bucket, own.count);
  }
  next_bucket_ = 0;
  buckets.finish();

  const auto factor = [&](const Group& group) {
    const double count = count_in(group, counts);
    return count > 0 ? 1 / count : 0;
  };
  const Buckets::Means means{.used = std::move(used), .factor = factor, .wide = own.wide};
  const bool whole = !options_.shard_state || fields[kReads] > 0;
  if (wanted)
    or_end_the_run([&] { whole ? buckets.store_whole(means) : buckets.store_shards(means); });
  buckets.drop_sums();
  require<std::logic_error>(
      !mixed,
      "step: some ranks gave backward() a weight and others did not; give one on all or on none");
  require<std::logic_error>(
      !parted,
      "step: a rank cleared its gradients after backward(), when the other ranks already had them "
      "in their mean; call zero_grad() on all ranks, or leave a batch out with a weight of 0");
  require<std::logic_error>(
      fields[kEdited] == 0,
      "step: gradients were changed while each rank still had its own, as with shard_state, a "
      "short "
      "window or a second backward(); call zero_grad(), and in future unscale_() before the edit");
  if (stale) {
    plan(parameters, {}, kStep);
    own.is_new = true;
    return average(parameters, own);
  }
  const bool all_final = fields[kFinal] == data_group().size();
  if (all_final && has_any && model_ && options_.broadcast_buffers) broadcast_buffers();
  return {.mean = !has_any ? Mean::kNone
                  : whole  ? Mean::kInGradients
                           : Mean::kInShards,
          .all_final = all_final,
          .any_noted = fields[kNoted] > 0};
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
