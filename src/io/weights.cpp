#include "ampengine/io/weights.h"

#include "hooks/thread_modes.h"
#include "io/checkpoint_format.h"
#include "io/named_state.h"

namespace ampengine {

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
  const detail::OrdinaryThread ordinary;
  io::Tensors tensors;
  io::reading("load_weights", file, [&] {
    io::Reader reader(io::open_source(file));
    const bool is_checkpoint = io::open_checkpoint(reader);
    const std::string prefix = is_checkpoint ? io::kModelPrefix : "";
    tensors = io::items_under(
        io::read_joined(reader, is_checkpoint,
                        [&](const std::string& name) { return name.starts_with(prefix); }),
        prefix);
    // The other names of tied weights.
    for (const auto& [name, stored] : io::items_under(reader.header().metadata, prefix)) {
      const auto found =
          stored.starts_with(prefix) ? tensors.find(stored.substr(prefix.size())) : tensors.end();
      if (found != tensors.end() && name != "format") tensors.emplace(name, found->second);
    }
  });
  return tensors;
}

UnmatchedNames load_weights(const detail::InputFile& file, detail::ModuleRef model, bool strict) {
  const detail::OrdinaryThread ordinary;
  io::Mismatch mismatch;
  io::reading("load_weights", file, [&] {
    io::Reader reader(io::open_source(file));
    const bool is_checkpoint = io::open_checkpoint(reader);
    const io::ModelMatch match(io::tensors_of(*model.module), reader.header(),
                               is_checkpoint ? io::kModelPrefix : "", mismatch);
    if (is_checkpoint) std::erase_if(mismatch.unmatched.unexpected, io::is_outside_model);
    // A checkpoint's names are judged after its checksum, so that damage is reported as damage.
    if (!is_checkpoint) mismatch.check(strict);
    const io::Tensors tensors = io::read_joined(
        reader, is_checkpoint,
        [&](const std::string& name) { return match.wants(name) && mismatch.misshapen.empty(); });
    mismatch.check(strict);
    io::copy_values(match.pairs(tensors));
  });
  return mismatch.unmatched;
}

}  // namespace ampengine
