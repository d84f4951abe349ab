#include "io/replica_files.h"

#include <numeric>
#include <set>
#include <sstream>

#include "base/require.h"
#include "distributed/placement.h"
#include "step/window.h"

namespace ampengine::io {
namespace {

using detail::require;
using distributed::Group;

constexpr const char* kWindow = "window.";
constexpr const char* kRanksKey = "ranks";

std::string part_prefix(std::int64_t rank) { return detail::joined(kRankPrefix, rank, "."); }

void copy_all(const Contents& from, const std::string& old_prefix, const std::string& new_prefix,
              Contents& to) {
  for (const auto& [name, tensor] : items_under(from.tensors, old_prefix))
    to.tensors[new_prefix + name] = tensor;
  for (const auto& [name, text] : items_under(from.texts, old_prefix))
    to.texts[new_prefix + name] = text;
}

/// The saved ranks' mean accumulation window, for resuming on another number of ranks.
StateDict mean_window(const Contents& contents, const std::string& prefix, std::int64_t ranks) {
  StateDict mean;
  double weight = 0;
  double dropped = 0;
  const double share = 1 / static_cast<double>(ranks);
  for (std::int64_t rank = 0; rank < ranks; ++rank) {
    StateDict window = contents.under(part_prefix(rank) + prefix);
    const double unit = window.scalars.contains("unit") ? window.scalars["unit"] : 1;
    if (const auto lost = window.scalars.extract("dropped")) dropped += lost.mapped() * share;
    if (window.scalars.contains("weight")) weight += window.scalars["weight"] * share;
    for (const auto& [name, grad] : window.tensors) {
      at::Tensor& sum = mean.tensors[name];
      require(!sum.defined() || sum.sizes() == grad.sizes(), "the ranks' gradients of ",
              quote(name), " differ in shape");
      sum = sum.defined() ? sum.add(grad, unit * share) : grad.mul(unit * share);
    }
    mean.scalars.merge(window.scalars);
  }
  if (dropped > 0 && !mean.scalars.contains("weight")) {
    // The count must be whole, so the gradients are scaled to keep their mean.
    const double kept = mean.scalars["batches"] - dropped;
    mean.scalars["dropped"] = std::floor(dropped);
    for (auto& [name, grad] : mean.tensors) grad = grad.mul(kept > 0 ? std::ceil(kept) / kept : 1);
  }
  if (!mean.scalars.contains("weight")) return mean;
  const double unit = detail::Window::unit_for(weight);
  mean.scalars["weight"] = weight;
  mean.scalars["unit"] = unit;
  for (auto& [name, grad] : mean.tensors) grad = grad.div(unit > 0 ? unit : 1);
  return mean;
}

}  // namespace

Replicas::Replicas(const std::vector<NamedTensor>& model, bool alone, const char* call) {
  distributed::World& world = distributed::World::get();
  int experts = 1;
  for (const NamedTensor& named : model)
    experts = std::lcm(experts, distributed::marks_of(named.tensor).experts);
  const distributed::Ranks self = {world.launch().rank};
  everyone = &world.group(alone ? self : world.ranks(ParallelMode::GLOBAL));
  same_weights = &world.group(alone ? self : world.ranks(ParallelMode::DATA, experts));
  everyone->meet(call);
}

void Replicas::require_own_path(const detail::OutputFile& file, const char* call) const {
  const bool writes = same_weights->rank() == 0 && file.stream == nullptr;
  std::set<std::string> seen;
  for (const std::string& path :
       everyone->all_gather_text(writes ? file.path.lexically_normal().string() : "", call)) {
    require(path.empty() || seen.insert(path).second, call,
            ": ranks with different parts of the model would all write ", quote(path),
            "; put get_rank(ParallelMode::MODEL), or the expert's number, in the name");
  }
}

Contents take_own_part(Contents& contents, const std::vector<OptimizerPart>& optimizers) {
  std::vector<std::string> prefixes = {kRandomPrefix};
  for (const OptimizerPart& part : optimizers) prefixes.push_back(part.prefix + kWindow);
  Contents own;
  for (const std::string& prefix : prefixes) {
    copy_all(contents, prefix, prefix, own);
    const auto matches = [&](const auto& item) { return item.first.starts_with(prefix); };
    std::erase_if(contents.tensors, matches);
    std::erase_if(contents.texts, matches);
  }
  return own;
}

void gather_parts(Group& group, const Contents& own, Contents& contents, const char* call) {
  contents.texts[kRanksKey] = std::to_string(group.size());
  copy_all(own, "", part_prefix(0), contents);
  for (int rank = 1; rank < group.size(); ++rank) {
    std::ostringstream packed;
    if (rank == group.rank()) write_tensors(packed, own.tensors, own.texts, /*sealed=*/false);
    std::istringstream received(group.broadcast_text(std::move(packed).str(), rank, call));
    if (group.rank() != 0) continue;
    Reader reader(open_source(received));
    Contents part{.tensors = read_tensors(reader, [](const std::string& /*name*/) { return true; }),
                  .texts = reader.header().metadata};
    part.texts.erase("format");
    copy_all(part, "", part_prefix(rank), contents);
  }
}

bool is_needed_part(const std::string& name, const Texts& texts, const Group& group) {
  const auto saved = texts.find(kRanksKey);
  const bool same_ranks = saved != texts.end() && saved->second == std::to_string(group.size());
  return name.starts_with(same_ranks ? part_prefix(group.rank()) : kRankPrefix);
}

void restore_own_part(Contents& contents, const std::vector<OptimizerPart>& optimizers,
                      const Group& group) {
  const std::int64_t ranks = contents.integer(kRanksKey);
  require(ranks >= 1 && std::cmp_less_equal(ranks, kMaxEntries), "it was saved by ", ranks,
          " ranks");
  const std::string own = part_prefix(group.rank());
  copy_all(contents, own + kRandomPrefix, kRandomPrefix, contents);
  for (const OptimizerPart& part : optimizers) {
    const std::string window = part.prefix + kWindow;
    if (ranks == group.size()) {
      copy_all(contents, own + window, window, contents);
    } else {
      contents.add(window, mean_window(contents, window, ranks));
    }
  }
}

// The first message holds the source's `may_go_on` and `size`, and an empty one ends the file.
class SharedFile::Sending final : public Source {
 public:
  Sending(SharedFile& shared, std::unique_ptr<Source> real)
      : shared_(&shared), real_(std::move(real)) {
    size = real_->size;
    may_go_on = real_->may_go_on;
    shared.exchange(detail::joined(may_go_on, " ", size ? std::to_string(*size) : ""));
  }

  std::size_t read(std::span<std::byte> to) override {
    const std::size_t count = real_->read(to);
    if (count > 0) shared_->exchange({reinterpret_cast<const char*>(to.data()), count});
    return count;
  }

 private:
  SharedFile* shared_;
  std::unique_ptr<Source> real_;
};

class SharedFile::Receiving final : public Source {
 public:
  explicit Receiving(SharedFile& shared) : shared_(&shared) {
    std::istringstream facts(shared.exchange({}));
    if (std::uint64_t bytes = 0; facts >> may_go_on >> bytes) size = bytes;
  }

  std::size_t read(std::span<std::byte> to) override {
    std::size_t done = 0;
    while (done < to.size() && !shared_->ended_) {
      if (taken_ == piece_.size()) {
        piece_ = shared_->exchange({});
        taken_ = 0;
      }
      const std::size_t count =
          piece_.copy(reinterpret_cast<char*>(to.data() + done), to.size() - done, taken_);
      taken_ += count;
      done += count;
    }
    return done;
  }

 private:
  SharedFile* shared_;
  std::string piece_;
  std::size_t taken_ = 0;
};

std::string SharedFile::exchange(const std::string& message) {
  std::string received = group_->broadcast_text(message, 0, call_);
  ended_ = received.empty();
  return received;
}

std::unique_ptr<Source> SharedFile::open(const detail::InputFile& file) {
  if (group_->size() == 1) return open_source(file);
  if (group_->rank() == 0) return std::make_unique<Sending>(*this, open_source(file));
  return std::make_unique<Receiving>(*this);
}

void SharedFile::read(const detail::InputFile& file,
                      const std::function<void(std::unique_ptr<Source>)>& use) {
  std::exception_ptr failure;
  try {
    use(open(file));
  } catch (...) {
    failure = std::current_exception();
  }
  while (!ended_) exchange({});
  if (failure) std::rethrow_exception(failure);
}

}  // namespace ampengine::io
