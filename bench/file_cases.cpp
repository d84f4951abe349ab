#include <ampengine/ampengine.h>
#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "cases.h"

namespace bench {
namespace {

void sync_to_disk(const std::filesystem::path& path) {
  const int file = open(path.c_str(), O_RDONLY);
  TORCH_CHECK(file >= 0 && fsync(file) == 0 && close(file) == 0, "cannot sync ", path);
}

/// As durable as `save_checkpoint`: written aside, synced, and renamed.
template <class Saved>
void save_durably(const Saved& saved, const std::filesystem::path& file) {
  const std::string aside = file.string() + ".part";
  torch::save(saved, aside);
  sync_to_disk(aside);
  std::filesystem::rename(aside, file);
}

}  // namespace

Work checkpoint_file(const Json& spec, torch::Device device) {
  const std::filesystem::path file = spec.at("file").get<std::string>();
  const bool ours = spec.at("ours");
  const bool compact = spec.value("compact", false);
  const torch::nn::ParameterList net;
  for (const torch::Tensor& parameter : make_parameters(spec.at("shapes"), device))
    net.ptr()->append(parameter);
  const std::shared_ptr<torch::optim::Optimizer> adam =
      ours ? ampengine::get_optimizer("adam", net->parameters(), 1e-4, {.compact_state = compact})
           : std::make_shared<torch::optim::Adam>(net->parameters());
  if (compact) {
    auto optimizer =
        std::get<1>(ampengine::convert_to_naive_amp(net, adam, {.dtype = torch::kBFloat16}));
    optimizer.step();
    return [=] {
      ampengine::save_checkpoint(file, 1, net, optimizer);
      return torch::Tensor();
    };
  }
  adam->step();
  adam->zero_grad();

  const std::string optimizer_file = file.string() + ".optimizer";
  Work save = [=] {
    if (ours) {
      ampengine::save_checkpoint(file, 1, net, adam);
    } else {
      save_durably(net, file);
      save_durably(*adam, optimizer_file);
      sync_to_disk(file.parent_path());
    }
    return torch::Tensor();
  };
  if (spec.at("action") == "save") return save;
  save();
  return [=, net = torch::nn::ParameterList(net)]() mutable {
    if (ours) {
      ampengine::load_checkpoint(file, net, adam);
    } else {
      torch::load(net, file.string());
      torch::load(*adam, optimizer_file);
    }
    return torch::Tensor();
  };
}

}  // namespace bench
