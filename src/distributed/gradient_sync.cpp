#include "distributed/gradient_sync.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <ranges>
#include <set>
#include <span>

#include "base/log.h"
#include "base/require.h"
#include "distributed/placement.h"

namespace ampengine::distributed {
namespace {

using detail::require;

constexpr const char* kStep = "step";

/// Indices into the status vector that `report` makes and the ranks all-reduce. After these come
/// each rank's count and, for each bucket, "sent", "outdated" and which parameters have gradients.
enum Field : std::uint8_t { kStale, kWeighted, kUnweighted, kCounts };

Group& data_group() { return World::get().group(ParallelMode::DATA); }

c10::ScalarType wire_type(const at::Tensor& parameter, const DataParallelOptions& options) {
  const c10::ScalarType type = parameter.scalar_type();
  if (type != at::kFloat && !c10::isReducedFloatingType(type)) return type;
  return options.bf16_gradients ? at::kBFloat16 : at::kFloat;  // a sum in fp16 could overflow
}

bool is_trained(const at::Tensor& parameter) { return parameter.requires_grad(); }

/// The sum of the counts of the group's ranks.
double count_in(const Group& group, const double* counts) {
  const int stride = get_world_size(ParallelMode::MODEL);
  double sum = 0;
  for (const int rank : group.ranks()) sum += counts[rank / stride];
  return sum;
}

}  // namespace

GradientSync::GradientSync(const std::vector<at::Tensor>& parameters,
                           std::shared_ptr<torch::nn::Module> model,
                           const DataParallelOptions& options, const std::string& settings,
                           const char* call)
    : model_(std::move(model)), options_(options) {
  data_group().meet(call);
  plan(parameters,
       c10::str(settings, "\nbf16_gradients ", options.bf16_gradients, ", broadcast_buffers ",
                options.broadcast_buffers, ", bucket_bytes ", options.bucket_bytes, "\n"),
       call);
}

GradientSync::~GradientSync() {
  // An all-reduce that the other ranks never join would keep its connection from closing.
  if (std::ranges::none_of(buckets_, &Bucket::in_flight)) return;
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
  auto next = planned_.begin();
  for (const at::Tensor& parameter : parameters) {
    // A parameter that was frozen since stays in the plan: it may still have a gradient.
    if (next == planned_.end() || !next->parameter.is_same(parameter)) {
      if (is_trained(parameter)) return false;
      continue;
    }
    if (next->type != parameter.scalar_type() || next->device != parameter.device() ||
        at::IntArrayRef(next->sizes) != parameter.sizes())
      return false;
    ++next;
  }
  return next == planned_.end();
}

void GradientSync::plan(const std::vector<at::Tensor>& parameters, const std::string& settings,
                        const char* call) {
  std::unordered_set<const void*> trained;
  for (const at::Tensor& parameter : parameters) {
    if (is_trained(parameter) || places_.contains(parameter.unsafeGetTensorImpl()))
      trained.insert(parameter.unsafeGetTensorImpl());
  }
  Named tensors = named(parameters);
  std::vector<at::Tensor> order;
  std::string lines = settings;
  for (const auto& [name, tensor] : tensors | std::views::reverse) {
    if (!trained.contains(tensor.unsafeGetTensorImpl())) continue;
    order.push_back(tensor);
    lines += c10::str(name, " being trained, with strides ", tensor.strides(), "\n");
  }
  if (model_) std::ranges::move(buffers_of(*model_), std::back_inserter(tensors));
  require_same(data_group(), describe(tensors, ParallelMode::DATA) + lines, call);

  std::unordered_set<const void*> synced;
  for (const at::Tensor& tensor : synced_) synced.insert(tensor.unsafeGetTensorImpl());
  synced_ = c10::fmap(tensors, [](const auto& item) { return item.second; });
  std::erase_if(tensors, [&](const auto& item) {
    return synced.contains(item.second.unsafeGetTensorImpl());
  });
  broadcast_tensors(tensors, ParallelMode::DATA, call);

  planned_.clear();
  buckets_.clear();
  places_.clear();
  listener_ = std::make_shared<detail::GradientListener>(
      [this](const at::Tensor& parameter) { on_gradient(parameter); });
  for (const at::Tensor& parameter : parameters) {
    if (!trained.contains(parameter.unsafeGetTensorImpl())) continue;
    planned_.push_back({.parameter = parameter,
                        .type = parameter.scalar_type(),
                        .device = parameter.device(),
                        .sizes = at::DimVector(parameter.sizes())});
    detail::listen_for_gradient(parameter, listener_);
  }
  // Parameters of each kind fill a bucket of their own.
  using Kind = std::tuple<c10::ScalarType, c10::DeviceType, c10::DeviceIndex, int>;
  std::map<Kind, std::pair<std::vector<at::Tensor>, std::int64_t>> open;
  for (const at::Tensor& parameter : order) {
    const c10::ScalarType type = wire_type(parameter, options_);
    auto& [members, bytes] = open[{type, parameter.device().type(), parameter.device().index(),
                                   marks_of(parameter).experts}];
    members.push_back(parameter);
    bytes += parameter.numel() * static_cast<std::int64_t>(c10::elementSize(type));
    if (bytes < options_.bucket_bytes) continue;
    add_bucket(std::exchange(members, {}), call);
    bytes = 0;
  }
  for (const auto& [kind, rest] : open) {
    if (!rest.first.empty()) add_bucket(rest.first, call);
  }
}

void GradientSync::add_bucket(std::vector<at::Tensor> parameters, const char* call) {
  const Ranks ranks = holders(parameters.front(), ParallelMode::DATA);
  std::shared_ptr<Group>& group = groups_[ranks];
  if (!group) group = std::make_shared<Group>(ranks);
  // Connecting waits for all ranks, so it must not happen in backward.
  if (group->size() > 1)
    group->all_reduce(at::zeros({1}, parameters.front().device()), ReduceOp::kSum, call).wait();
  for (const at::Tensor& parameter : parameters)
    places_[parameter.unsafeGetTensorImpl()] = {.bucket = buckets_.size()};
  const c10::ScalarType type = wire_type(parameters.front(), options_);
  buckets_.emplace_back(std::move(parameters), type, group);
}

void GradientSync::overlap(const std::vector<at::Tensor>& parameters, double factor,
                           const std::function<void()>& backward) {
  // A loop that calls backward several times a batch will probably do so again.
  const bool more_expected =
      ++passes_ < passes_last_update_ && std::ranges::none_of(buckets_, &Bucket::on_gpu);
  if (more_expected || !is_planned(parameters)) return backward();
  factor_ = factor;
  for (auto& [key, place] : places_) place.arrived = false;
  for (const Bucket& bucket : buckets_)
    awaited_.push_back(
        static_cast<std::size_t>(std::ranges::count_if(bucket.parameters(), is_trained)));
  const auto stop = c10::make_scope_exit([&] {
    const std::scoped_lock lock(mutex_);
    awaited_.clear();
  });
  backward();
  send_gpu_buckets(factor, /*stale=*/false);
}

// An all-reduce that waits for a peer blocks the GPU, and a host that waits for that GPU never
// reaches the exchange that tells the peer to join in. So every rank always sends all GPU buckets.
void GradientSync::send_gpu_buckets(double factor, bool stale) {
  for (Bucket& bucket : buckets_) {
    if (bucket.on_gpu() && !bucket.sent()) stale ? bucket.send_as_is() : bucket.send(factor);
  }
}

void GradientSync::on_gradient(const at::Tensor& parameter) {
  const std::scoped_lock lock(mutex_);
  if (awaited_.empty()) return;
  Place& place = places_.at(parameter.unsafeGetTensorImpl());
  if (std::exchange(place.arrived, true)) return;
  --awaited_[place.bucket];
  // A GPU's bucket is sent only from a gradient on that GPU, so that it is on backward's stream.
  for (; next_bucket_ < buckets_.size() && awaited_[next_bucket_] == 0; ++next_bucket_) {
    Bucket& bucket = buckets_[next_bucket_];
    if (bucket.parameters().front().device() != parameter.device()) return;
    if (!bucket.sent()) bucket.send(factor_);
  }
}

at::Tensor GradientSync::report(const Contribution& own, bool stale,
                                const std::vector<bool>& edited) const {
  std::vector<double> fields(kCounts + data_group().ranks().size());
  fields[kStale] = stale ? 1 : 0;
  if (own.weighted) fields[*own.weighted ? kWeighted : kUnweighted] = 1;
  fields[kCounts + static_cast<std::size_t>(data_group().rank())] = own.count;
  for (std::size_t i = 0; i < buckets_.size(); ++i) {
    fields.push_back(buckets_[i].sent() ? 1 : 0);
    fields.push_back(edited[i] ? 1 : 0);
    for (const at::Tensor& parameter : buckets_[i].parameters())
      fields.push_back(parameter.grad().defined() ? 1 : 0);
  }
  return at::tensor(fields, at::kDouble);
}

bool GradientSync::average(const std::vector<at::Tensor>& parameters, const Contribution& own,
                           bool wide) {
  const bool planned = is_planned(parameters);
  send_gpu_buckets(own.factor, !planned);
  const std::vector<bool> edited =
      c10::fmap(buckets_, [&](const Bucket& bucket) { return bucket.outdated(own.factor); });
  if (planned && passes_ == 1 && !warned_ && std::ranges::count(edited, true) > 0) {
    warned_ = true;
    detail::log(LogLevel::kWarning,
                "step: gradients were changed after backward(), when each rank still has its own. "
                "To read, clip or edit their mean, call unscale_() first");
  }
  data_group().meet(kStep, c10::str(" with ", planned_.size(), " parameters"));
  const at::Tensor summed = report(own, !planned, edited);
  data_group().all_reduce(summed, ReduceOp::kSum, kStep).wait();
  const auto* fields = summed.const_data_ptr<double>();
  const double* counts = fields + kCounts;
  const bool stale = fields[kStale] > 0;
  const bool mixed = fields[kWeighted] > 0 && fields[kUnweighted] > 0;
  const bool wanted = !stale && !mixed && count_in(data_group(), counts) > 0;

  struct Row {
    Bucket* bucket;
    bool sent, outdated;
    std::span<const double> used;
  };
  std::vector<Row> rows;
  const double* next = counts + data_group().size();
  for (Bucket& bucket : buckets_) {
    rows.push_back({.bucket = &bucket,
                    .sent = next[0] > 0,
                    .outdated = next[1] > 0,
                    .used = {next + 2, bucket.parameters().size()}});
    next += 2 + bucket.parameters().size();
  }
  for (const Row& row : rows) {
    const bool used =
        wanted && std::ranges::any_of(row.used, [](double ranks) { return ranks > 0; });
    if (row.bucket->sent() || (!row.sent && !used)) continue;
    // If the parameters have changed, this only matches the all-reduces that others have begun.
    stale ? row.bucket->send_as_is() : row.bucket->send(own.factor);
  }
  for (const Row& row : rows) {
    if (wanted && row.outdated) row.bucket->send(own.factor);
  }
  next_bucket_ = 0;
  if (passes_ > 0) passes_last_update_ = std::exchange(passes_, 0);
  std::set<std::pair<const Group*, c10::DeviceIndex>> checked;
  for (const Row& row : rows) {
    row.bucket->finish();
    const double count = count_in(row.bucket->group(), counts);
    for (std::size_t i = 0; wanted && i < row.used.size(); ++i) {
      if (row.used[i] == 0) continue;
      const at::Tensor& parameter = row.bucket->parameters()[i];
      const Group& group = row.bucket->group();
      if (parameter.is_cuda() && parameter.numel() > 0 && group.size() > 1 &&
          checked.emplace(&group, parameter.device().index()).second)
        row.bucket->spoil_unless_completed(i);
      row.bucket->store(i, count > 0 ? 1 / count : 0, wide);
    }
  }
  require<std::logic_error>(
      !mixed,
      "step: some ranks gave backward() a weight and others did not; give one on all or on none");
  if (stale) {
    plan(parameters, {}, kStep);
    return average(parameters, own, wide);
  }
  if (wanted && model_ && options_.broadcast_buffers) broadcast_buffers();
  return wanted;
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
