#include "optim/optimizer_state.h"

#include <c10/util/ScopeExit.h>
#include <torch/optim/lbfgs.h>
#include <torch/serialize/archive.h>

#include <cstring>
#include <sstream>

#include "ampengine/detail/bindings.h"
#include "hooks/thread_modes.h"
#include "optim/group_options.h"
#include "optim/joined.h"
#include "optim/optimizer_fields.h"
#include "optim/param_groups.h"
#include "optim/param_store.h"

namespace ampengine::detail {
namespace {

using torch::optim::Optimizer;
using States = std::decay_t<decltype(std::declval<Optimizer>().state())>;

std::string group_prefix(std::size_t index) { return joined("param_groups.", index, "."); }
std::string state_prefix(std::size_t index) { return joined("state.", index, "."); }

struct FieldWriter {
  StateDict* to;
  std::string prefix;
  Copy copy;

  template <class Number>
  void operator()(const char* name, const Number& value) const {
    to->scalars[prefix + name] = static_cast<double>(value);
  }
  void operator()(const char* name, const at::Tensor& tensor) const {
    to->tensors[prefix + name] = saved_form(tensor, copy);
  }
  void optional(const char* name, const at::Tensor& tensor) const {
    if (tensor.defined()) (*this)(name, tensor);
  }
  void with_sign(const char* name, double value) const { (*this)(name, value); }
};

struct FieldReader {
  StateReader* from;
  std::string prefix;
  at::Tensor parameter = {};
  c10::ScalarType type = at::kFloat;

  template <class Number>
  void operator()(const char* name, Number& value) const {
    from->read(prefix + name, value);
  }
  void operator()(const char* name, at::Tensor& tensor) const {
    tensor = from->copy_for(prefix + name, parameter, type);
  }
  void optional(const char* name, at::Tensor& tensor) const {
    if (from->has_tensor(prefix + name)) (*this)(name, tensor);
  }
  void with_sign(const char* name, double& value) const { value = from->scalar(prefix + name); }
};

struct FieldChanger {
  const std::function<void(at::Tensor&)>* change;

  void operator()(const char* /*name*/, const auto& /*number*/) const {}
  void operator()(const char* /*name*/, at::Tensor& tensor) const {
    if (tensor.defined()) (*change)(tensor);
  }
  void optional(const char* name, at::Tensor& tensor) const { (*this)(name, tensor); }
};

/// Where a member's groups and parameters start among those of a joined optimizer.
struct Offsets {
  void pass(const Optimizer& member) {
    group += member.param_groups().size();
    parameter += all_parameters(member).size();
  }

  std::size_t group = 0;
  std::size_t parameter = 0;
};

template <class Options, class State>
void write_fields(const Optimizer& optimizer, Offsets first, Copy copy, StateDict& to) {
  for (std::size_t i = 0; i < optimizer.param_groups().size(); ++i) {
    Options options = options_of<Options>(optimizer.param_groups()[i], "state_dict");
    const FieldWriter writer{.to = &to, .prefix = group_prefix(first.group + i), .copy = copy};
    fields(writer, options);
    if constexpr (std::is_same_v<Options, FusedOptions>) {
      if (options.in_muon()) writer("use_muon", options.use_muon());
    }
    writer("size", optimizer.param_groups()[i].params().size());
  }
  const std::vector<at::Tensor> parameters = all_parameters(optimizer);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const auto found = optimizer.state().find(parameters[i].unsafeGetTensorImpl());
    if (found == optimizer.state().end()) continue;
    auto& state = dynamic_cast<State&>(*found->second);
    if constexpr (std::is_same_v<State, FusedParamState>) {
      state.write(state_prefix(first.parameter + i), copy, to);
    } else {
      const FieldWriter writer{
          .to = &to, .prefix = state_prefix(first.parameter + i), .copy = copy};
      fields(writer, state);
    }
  }
}

/// Moves loaded values into the tensors that held the old ones, which a CUDA graph may point at.
void keep_addresses(const States& old_states, States& loaded_states) {
  for (const auto& [key, any] : old_states) {
    const auto& old = dynamic_cast<const FusedParamState&>(*any);
    auto& loaded = loaded_states[key];
    if (loaded != nullptr) {
      dynamic_cast<FusedParamState&>(*loaded).take_memory_of(old);
    } else {
      old.clear();
      loaded = old.clone();
    }
  }
}

template <class Options, class State>
std::unique_ptr<State> read_state(StateReader& from, const std::string& prefix,
                                  const at::Tensor& parameter, const Options& options,
                                  bool with_masters) {
  if constexpr (std::is_same_v<State, FusedParamState>) {
    return State::read(from, prefix, parameter, options);
  } else {
    const FieldReader reader{
        .from = &from,
        .prefix = prefix,
        .parameter = parameter,
        .type = with_masters && is_narrow(parameter) ? at::kFloat : parameter.scalar_type()};
    auto state = std::make_unique<State>();
    fields(reader, *state);
    return state;
  }
}

template <class Options, class State>
Commit read_fields(Optimizer& optimizer, Offsets first, StateReader& from, bool with_masters) {
  constexpr bool kFused = std::is_same_v<Options, FusedOptions>;
  auto& groups = optimizer.param_groups();
  std::vector<Options> options;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const FieldReader reader{.from = &from, .prefix = group_prefix(first.group + i)};
    const auto& present = options_of<Options>(groups[i], from.call());
    if constexpr (kFused) {
      bool use_muon = false;
      if (present.in_muon()) reader("use_muon", use_muon);
      require(use_muon == present.use_muon(), from.call(), ": group ", i, " was saved ",
              use_muon ? "with" : "without", " use_muon; make the groups as they were");
    }
    fields(reader, options.emplace_back(present));
    if constexpr (kFused) options.back().check(from.call());
    std::int64_t size = 0;
    reader("size", size);
    require(size == std::ssize(groups[i].params()), from.call(), ": group ", i, " was saved with ",
            size, " parameters, but has ", groups[i].params().size());
  }
  const auto states = std::make_shared<States>();
  std::size_t index = first.parameter;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    for (const at::Tensor& parameter : groups[i].params()) {
      const std::string prefix = state_prefix(index++);
      // Adagrad alone has state before its first step, and cannot do without it.
      constexpr bool kNeeded = std::is_same_v<State, torch::optim::AdagradParamState>;
      if (!kNeeded && !from.has_prefix(prefix)) continue;
      (*states)[parameter.unsafeGetTensorImpl()] =
          read_state<Options, State>(from, prefix, parameter, options[i], with_masters);
    }
  }

  return [&optimizer, &groups, options, states] {
    for (std::size_t i = 0; i < groups.size(); ++i) {
      if constexpr (kFused) {
        assign_options(groups[i].options(), options[i]);
      } else {
        dynamic_cast<Options&>(groups[i].options()) = options[i];
      }
    }
    if constexpr (kFused) {
      // A group added later must agree with the loaded ones on this.
      FusedOptions defaults = fused_options(optimizer.defaults(), "load");
      defaults.set("max_grad_norm", options.at(0).max_grad_norm());
      assign_options(optimizer.defaults(), defaults);
      keep_addresses(optimizer.state(), *states);
    }
    optimizer.state() = std::move(*states);
  };
}

/// `with_known_types` for each member, which `use` gets with its offsets.
bool with_known_members(const Optimizer& optimizer, auto use) {
  sync_groups(optimizer);
  Offsets first;
  return std::ranges::all_of(members_of(optimizer), [&](Optimizer* member) {
    return with_known_types(*member, [&]<class Options, class State>() {
      use.template operator()<Options, State>(*member, first);
      first.pass(*member);
    });
  });
}

at::Tensor archive_bytes(const Optimizer& optimizer) {
  for (const auto& [key, state] : optimizer.state()) {
    // Scratch space that LBFGS rebuilds. It holds undefined tensors, which cannot be saved.
    if (auto* lbfgs = dynamic_cast<torch::optim::LBFGSParamState*>(state.get()))
      lbfgs->al(std::nullopt);
  }
  torch::serialize::OutputArchive archive(std::make_shared<torch::jit::CompilationUnit>());
  optimizer.save(archive);
  std::ostringstream stream;
  archive.save_to(stream);
  const std::string text = std::move(stream).str();
  at::Tensor bytes = at::empty({std::ssize(text)}, at::kByte);
  std::memcpy(bytes.mutable_data_ptr(), text.data(), text.size());
  return bytes;
}

torch::serialize::InputArchive open_archive(const at::Tensor& saved, const Optimizer& optimizer) {
  const at::Tensor bytes = saved.cpu().contiguous();
  const std::vector<at::Tensor> parameters = all_parameters(optimizer);
  std::optional<c10::Device> device;
  const auto elsewhere = [&](const at::Tensor& p) { return p.device() != parameters[0].device(); };
  if (!parameters.empty() && std::ranges::none_of(parameters, elsewhere)) {
    device = parameters[0].device();
  }
  torch::serialize::InputArchive archive;
  archive.load_from(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes(), device);
  return archive;
}

/// Without `keeps`, it only finds out whether the optimizer takes the archive.
void load_archive(Optimizer& optimizer, const at::Tensor& saved, bool keeps, const char* call) {
  const at::Tensor before = archive_bytes(optimizer);
  auto old_state = std::exchange(optimizer.state(), {});
  const auto load = [&](const at::Tensor& bytes) {
    torch::serialize::InputArchive archive = open_archive(bytes, optimizer);
    optimizer.load(archive);
  };
  const auto undo = [&] {
    const auto put_back = c10::make_scope_exit([&] { optimizer.state() = std::move(old_state); });
    load(before);  // for the options
  };
  try {
    load(saved);
  } catch (const std::exception& error) {
    undo();
    const auto* own = dynamic_cast<const c10::Error*>(&error);
    throw std::invalid_argument(
        c10::str(call, ": the optimizer refused \"archive\": ",
                 own != nullptr ? own->what_without_backtrace() : error.what()));
  }
  if (!keeps) undo();
}

/// The names of the options that an optimizer of this kind saves for each group.
struct OptionNames {
  void operator()(const char* name, const auto& /*value*/) { all.insert(name); }
  void with_sign(const char* name, double value) { (*this)(name, value); }

  std::set<std::string> all = {"size"};
};

}  // namespace

StateDict optimizer_state(const Optimizer& optimizer, Copy copy) {
  StateDict state;
  if (with_known_members(optimizer,
                         [&]<class Options, class State>(Optimizer& member, Offsets first) {
                           write_fields<Options, State>(member, first, copy, state);
                         })) {
    return state;
  }
  const at::Tensor bytes = archive_bytes(optimizer);
  require<std::logic_error>(
      optimizer.state().empty() || !open_archive(bytes, optimizer).keys().empty(),
      "state_dict: the optimizer has state, but its save() writes nothing; override save and load");
  state.tensors["archive"] = bytes;
  return state;
}

std::string kind_of(const StateDict& state) {
  const std::string prefix = group_prefix(0);
  std::set<std::string> saved;
  for (const auto& [name, value] : state.scalars) {
    if (name.starts_with(prefix)) saved.insert(name.substr(prefix.size()));
  }
  if (saved.erase("use_muon") > 0) return joined("Fused", rule_info(kMuon).name);  // or AdamW's
  std::string kind;
  const auto try_kind = [&](const std::string& name, auto options) {
    OptionNames names;
    fields(names, options);
    if (kind.empty() && names.all == saved) kind = name;
  };
  kernels::Rules::for_each([&]<class Rule>() {
    if (const std::string name = joined("Fused", Rule::kName);
        kernels::kRuleId<Rule> != kCompactAdam)
      try_kind(name, FusedOptions(name));
  });
  try_kind("LibTorch's Adam or AdamW", torch::optim::AdamOptions());
  try_kind("SGD", torch::optim::SGDOptions(0));
  try_kind("RMSprop", torch::optim::RMSpropOptions());
  try_kind("Adagrad", torch::optim::AdagradOptions());
  return kind.empty() ? "an optimizer of another class" : kind;
}

bool has_known_state(const Optimizer& optimizer) {
  return with_known_members(optimizer, []<class Options, class State>(Optimizer&, Offsets) {});
}

void require_savable(const Optimizer& optimizer, const char* call) {
  require(has_known_state(optimizer) ||
              !open_archive(archive_bytes(optimizer), optimizer).keys().empty(),
          call,
          ": the optimizer's save() writes nothing, so its state would be lost; override save and "
          "load, or leave the optimizer out");
}

Commit prepare_optimizer_load(Optimizer& optimizer, StateReader& reader, bool with_masters) {
  std::vector<Commit> commits;
  if (with_known_members(
          optimizer, [&]<class Options, class State>(Optimizer& member, Offsets first) {
            commits.push_back(read_fields<Options, State>(member, first, reader, with_masters));
          })) {
    reader.require_all_read();
    return [commits, &optimizer] {
      for (const Commit& commit : commits) commit();
      sync_groups(optimizer);
    };
  }
  const at::Tensor saved = reader.tensor("archive");
  reader.require_all_read();
  load_archive(optimizer, saved, /*keeps=*/false, reader.call());
  return [&optimizer, saved, call = reader.call()] {
    load_archive(optimizer, saved, /*keeps=*/true, call);
  };
}

StateDict live_state_dict(Optimizer& optimizer) {
  const OrdinaryThread ordinary(optimizer);
  return ParamStore(optimizer, /*makes_masters=*/false, "save").state(Copy::kNo, "save");
}

void load_state_dict(Optimizer& optimizer, const StateDict& state) {
  const OrdinaryThread ordinary(optimizer);
  StateReader reader(state, "load");
  ParamStore(optimizer, /*makes_masters=*/false, "load").prepare_load(reader)();
}

void save_state(const Optimizer& optimizer, torch::serialize::OutputArchive& archive) {
  const OrdinaryThread ordinary(optimizer);
  const StateDict state = live_state_dict(const_cast<Optimizer&>(optimizer));
  c10::Dict<std::string, at::Tensor> tensors;
  c10::Dict<std::string, double> scalars;
  for (const auto& [name, tensor] : state.tensors) {
    require<std::logic_error>(
        !distributed::is_stub(tensor),
        "save: with shard_state this rank has only a shard of the optimizer's "
        "state; call save_checkpoint on all ranks");
    tensors.insert(name, tensor);
  }
  for (const auto& [name, scalar] : state.scalars) scalars.insert(name, scalar);
  archive.write("ampengine_tensors", c10::IValue(tensors));
  archive.write("ampengine_scalars", c10::IValue(scalars));
}

void load_state(Optimizer& optimizer, torch::serialize::InputArchive& archive) {
  const OrdinaryThread ordinary(optimizer);
  c10::IValue tensors;
  c10::IValue scalars;
  require<std::runtime_error>(archive.try_read("ampengine_tensors", tensors) &&
                                  archive.try_read("ampengine_scalars", scalars),
                              "load: the archive holds no fused optimizer; it must come from "
                              "saving one, such as FusedAdam");
  StateDict state;
  for (const auto& item : tensors.toGenericDict()) {
    state.tensors[item.key().toStringRef()] = item.value().toTensor();
  }
  for (const auto& item : scalars.toGenericDict()) {
    state.scalars[item.key().toStringRef()] = item.value().toDouble();
  }
  load_state_dict(optimizer, state);
}

void widen_state(Optimizer& optimizer, const at::Tensor& parameter) {
  for (Optimizer* member : members_of(optimizer)) {
    change_stock_state(*member, parameter, [](at::Tensor& tensor) {
      if (is_narrow(tensor)) tensor = tensor.to(at::kFloat);
    });
  }
}

void change_stock_state(Optimizer& optimizer, const at::Tensor& parameter,
                        const std::function<void(at::Tensor&)>& change) {
  const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  if (found == optimizer.state().end()) return;
  with_known_types(optimizer, [&]<class Options, class State>() {
    if constexpr (!std::is_same_v<State, FusedParamState>) {
      const FieldChanger changer{&change};
      fields(changer, dynamic_cast<State&>(*found->second));
    }
  });
}

}  // namespace ampengine::detail
