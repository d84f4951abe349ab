#include "io/replica_files.h"

#include <ATen/ops/empty.h>

#include <charconv>
#include <numeric>
#include <set>
#include <sstream>

#include "base/require.h"
#include "distributed/placement.h"
#include "distributed/sharding.h"

namespace ampengine::io {
namespace {

using detail::require;
using distributed::Group;

constexpr const char* kWindow = "window.";
constexpr const char* kRanksKey = "ranks";
constexpr std::string_view kRankPrefix = "rank.";

std::string part_prefix(std::int64_t rank) { return detail::joined(kRankPrefix, rank, "."); }

void copy_all(const Contents& from, const std::string& old_prefix, const std::string& new_prefix,
              Contents& to) {
  for (const auto& [name, tensor] : items_under(from.tensors, old_prefix))
    to.tensors[new_prefix + name] = tensor;
  for (const auto& [name, text] : items_under(from.texts, old_prefix))
    to.texts[new_prefix + name] = text;
}

/// A stub for a tensor that only `owner` has. Other ranks give its shape and type, with no rows.
at::Tensor owned_by(int owner, const Group& group, at::IntArrayRef shape,
                    const at::Tensor& values) {
  const at::Tensor layout = at::empty(shape, at::TensorOptions(c10::kMeta));
  return distributed::make_stub(
      {.sharding = distributed::Sharding(layout, group, owner), .values = values});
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
  if (group.rank() == 0) copy_all(own, "", part_prefix(0), contents);
  // A window's gradient travels later. For now an empty tensor tells its type and shape.
  const auto is_window = [](const std::string& name) { return !name.starts_with(kRandomPrefix); };
  for (int rank = 1; rank < group.size(); ++rank) {
    std::ostringstream packed;
    if (rank == group.rank()) {
      Tensors small = own.tensors;
      for (auto& [name, tensor] : small) {
        if (!is_window(name)) continue;
        contents.tensors[part_prefix(rank) + name] = owned_by(rank, group, tensor.sizes(), tensor);
        tensor = tensor.unsqueeze(0).narrow(0, 0, 0);
      }
      write_tensors(packed, small, own.texts, /*sealed=*/false);
    }
    std::istringstream received(group.broadcast_text(std::move(packed).str(), rank, call));
    if (group.rank() != 0) continue;
    Reader reader(open_source(received));
    Contents part{.tensors = read_tensors(reader, [](const std::string& /*name*/) { return true; }),
                  .texts = reader.header().metadata};
    part.texts.erase("format");
    for (auto& [name, tensor] : part.tensors) {
      if (is_window(name)) tensor = owned_by(rank, group, tensor.sizes().slice(1), tensor);
    }
    copy_all(part, "", part_prefix(rank), contents);
  }
}

// The first rank calls out each name as it comes to it, and an empty one at its end or failure.
void write_together(Group& group, const detail::OutputFile& file, const Contents& contents,
                    const char* call) {
  const auto fetch = [&](const std::string& name) {
    const auto found = contents.tensors.find(name);  // a window is missing on ranks that lack it
    const distributed::Shard* shard =
        found != contents.tensors.end() ? distributed::shard_of(found->second) : nullptr;
    return distributed::gathered_on_first(shard, group, call);
  };
  if (group.rank() != 0) {
    for (std::string name; !(name = group.broadcast_text({}, 0, call)).empty();) {
      try {
        fetch(name);
      } catch (...) {  // the first rank has the same error, and reports it
        if (distributed::World::get().failed()) throw;
      }
    }
    return;
  }
  std::exception_ptr failure;
  try {
    write_tensors(
        file, contents.tensors, contents.texts, /*sealed=*/true,
        [&](const std::string& name) { return fetch(group.broadcast_text(name, 0, call)); });
  } catch (...) {
    if (distributed::World::get().failed()) throw;
    failure = std::current_exception();
  }
  group.broadcast_text({}, 0, call);
  if (failure) std::rethrow_exception(failure);
}

OwnPart::OwnPart(const Texts& texts, const std::vector<OptimizerPart>& optimizers,
                 const Group& group)
    : saved_{.tensors = {}, .texts = texts},
      own_(part_prefix(group.rank())),
      same_ranks_(texts.contains(kRanksKey) &&
                  texts.at(kRanksKey) == std::to_string(group.size())) {
  for (const OptimizerPart& part : optimizers) windows_.push_back(part.prefix + kWindow);
}

bool OwnPart::wants(const std::string& name) const {
  return same_ranks_ ? name.starts_with(own_) : name.starts_with(kRankPrefix);
}

// It throws nothing, as the checksum has not been checked yet, and damage must be reported as such.
bool OwnPart::add_to_mean(const std::string& name, const at::Tensor& gradient) {
  if (same_ranks_ || !wants(name)) return false;
  const std::size_t start = name.find('.', kRankPrefix.size()) + 1;
  const std::string key = name.substr(start);
  const auto window = std::ranges::find_if(
      windows_, [&](const std::string& prefix) { return key.starts_with(prefix); });
  if (window == windows_.end()) return !name.starts_with(own_ + kRandomPrefix);
  const auto number = [&](const char* field) {
    double value = 1;
    const auto text = saved_.texts.find(name.substr(0, start) + *window + field);
    if (text != saved_.texts.end())
      std::from_chars(text->second.data(), text->second.data() + text->second.size(), value);
    return value;
  };
  const double to_sum = number("unit") / number("scale");
  at::Tensor& sum = saved_.tensors[key];
  if (!sum.defined()) {
    sum = gradient.mul(to_sum);
  } else if (sum.sizes() == gradient.sizes()) {
    sum = sum.add(gradient, to_sum);
  } else {
    misshapen_ = key;
  }
  return true;
}

StateDict OwnPart::mean_window(const std::string& prefix, std::int64_t ranks) const {
  StateDict mean{.tensors = items_under(saved_.tensors, prefix)};
  double weight = 0;
  double dropped = 0;
  const double share = 1 / static_cast<double>(ranks);
  for (std::int64_t rank = 0; rank < ranks; ++rank) {
    StateDict window = saved_.under(part_prefix(rank) + prefix);
    if (const auto lost = window.scalars.extract("dropped")) dropped += lost.mapped() * share;
    if (window.scalars.contains("weight")) weight += window.scalars["weight"] * share;
    mean.scalars.merge(window.scalars);
  }
  double factor = share;
  if (mean.scalars.contains("scale")) mean.scalars["scale"] = 1;
  if (mean.scalars.contains("weight")) {
    mean.scalars["weight"] = weight;
    mean.scalars["unit"] = weight > 0 ? 1 : 0;
  } else if (dropped > 0) {
    // The count must be whole, so the gradients are scaled to keep their mean.
    const double kept = mean.scalars["batches"] - dropped;
    mean.scalars["dropped"] = std::floor(dropped);
    if (kept > 0) factor *= std::ceil(kept) / kept;
  }
  for (auto& [name, sum] : mean.tensors) sum.mul_(factor);
  return mean;
}

void OwnPart::restore(Contents& contents) {
  const std::int64_t ranks = contents.integer(kRanksKey);
  require(ranks >= 1 && std::cmp_less_equal(ranks, kMaxEntries), "it was saved by ", ranks,
          " ranks");
  require(misshapen_.empty(), "the ranks' gradients of ", quote(misshapen_), " differ in shape");
  copy_all(contents, own_ + kRandomPrefix, kRandomPrefix, contents);
  for (const std::string& window : windows_) {
    if (same_ranks_) {
      copy_all(contents, own_ + window, window, contents);
    } else {
      contents.add(window, mean_window(window, ranks));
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
