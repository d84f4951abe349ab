#include "ampengine/io/weights.h"

#include <deque>

#include "hooks/thread_modes.h"
#include "io/checkpoint_format.h"
#include "io/named_state.h"
#include "io/shards.h"
#include "optim/param.h"

namespace ampengine {
namespace io {
namespace {

constexpr const char* kLoadWeights = "load_weights";

/// A file, or a folder's shards as if they were one.
class WeightFiles {
 public:
  explicit WeightFiles(const detail::InputFile& file) {
    std::vector<std::filesystem::path> paths;
    if (file.stream == nullptr) reading(kLoadWeights, file, [&] { paths = shards_of(file.path); });
    files_ = file.stream == nullptr ? std::vector<detail::InputFile>(paths.begin(), paths.end())
                                    : std::vector{file};
    std::set<std::string> names;
    for (const detail::InputFile& each : files_) {
      reading(kLoadWeights, each, [&] {
        Reader& reader = readers_.emplace_back(open_source(each));
        is_checkpoint = files_.size() == 1 && open_checkpoint(reader);
        header.metadata.insert(reader.header().metadata.begin(), reader.header().metadata.end());
        for (const TensorInfo& info : reader.header().tensors) {
          detail::require(files_.size() == 1 || names.insert(info.name).second, quote(info.name),
                          " is also in an earlier shard");
          header.tensors.push_back(info);
        }
      });
    }
  }

  [[nodiscard]] std::string prefix() const { return is_checkpoint ? kModelPrefix : ""; }

  Tensors read(const std::function<bool(const std::string&)>& wanted, const Keep& keep = {}) {
    Tensors tensors;
    for (std::size_t i = 0; i < files_.size(); ++i)
      reading(kLoadWeights, files_[i],
              [&] { tensors.merge(read_joined(readers_[i], is_checkpoint, wanted, keep)); });
    return tensors;
  }

  Header header;
  bool is_checkpoint = false;

 private:
  std::vector<detail::InputFile> files_;
  std::deque<Reader> readers_;
};

}  // namespace
}  // namespace io

void save_weights(const detail::OutputFile& file,
                  const std::map<std::string, at::Tensor>& tensors) {
  const detail::OrdinaryThread ordinary;
  io::writing("save_weights", file,
              [&] { io::write_tensors(file, tensors, {}, /*sealed=*/false); });
}

void save_weights(const detail::OutputFile& file, detail::ModuleRef model) {
  io::Tensors tensors;
  for (const io::NamedTensor& named : io::tensors_of(*model.module)) {
    for (const std::string& name : named.names) tensors[name] = named.tensor;
  }
  save_weights(file, tensors);
}

std::map<std::string, at::Tensor> load_weights(const detail::InputFile& file) {
  return load_converted_weights(file, {});
}

std::map<std::string, at::Tensor> load_converted_weights(const detail::InputFile& file,
                                                         const ConvertWeight& convert) {
  const detail::OrdinaryThread ordinary;
  io::WeightFiles files(file);
  const std::string prefix = files.prefix();
  io::Tensors tensors =
      io::items_under(files.read([&](const std::string& name) { return name.starts_with(prefix); },
                                 files.is_checkpoint ? nullptr : convert),
                      prefix);
  // A checkpoint's weights are whole only once their remainders have been read.
  for (auto& [name, tensor] : tensors) {
    if (files.is_checkpoint && convert) tensor = convert(name, tensor);
  }
  std::erase_if(tensors, [](const auto& item) { return !item.second.defined(); });
  // The other names of tied weights.
  for (const auto& [name, stored] : io::items_under(files.header.metadata, prefix)) {
    const auto found =
        stored.starts_with(prefix) ? tensors.find(stored.substr(prefix.size())) : tensors.end();
    if (found != tensors.end() && name != "format") tensors.emplace(name, found->second);
  }
  return tensors;
}

UnmatchedNames load_weights(const detail::InputFile& file, detail::ModuleRef model,
                            const LoadWeightsOptions& options) {
  const detail::OrdinaryThread ordinary;
  const std::vector<io::NamedTensor> targets = io::tensors_of(*model.module);
  for (const io::NamedTensor& each : targets)
    detail::require_loadable(each.tensor, io::kLoadWeights);
  io::WeightFiles files(file);
  io::Mismatch mismatch;
  const io::ModelMatch match(targets, files.header, files.prefix(), mismatch,
                             options.skip_mismatched);
  if (files.is_checkpoint) std::erase_if(mismatch.unmatched.unexpected, io::is_outside_model);
  // A checkpoint's names are judged after its checksum, so that damage is reported as damage.
  if (!files.is_checkpoint)
    io::reading(io::kLoadWeights, file, [&] { mismatch.check(options.strict); });
  const io::Tensors tensors = files.read(
      [&](const std::string& name) { return match.wants(name) && mismatch.misshapen.empty(); });
  io::reading(io::kLoadWeights, file, [&] {
    mismatch.check(options.strict);
    io::prepare_values(match.pairs(tensors))();
  });
  return mismatch.unmatched;
}

}  // namespace ampengine
