#include "io/named_state.h"

#include <array>
#include <optional>
#include <unordered_map>

#include "io/checkpoint_format.h"
#include "optim/optimizer_state.h"
#include "optim/param_groups.h"

namespace ampengine::io {
namespace {

using detail::kind_of;
using detail::require;
using torch::optim::Optimizer;

/// A key that is about one parameter: "state.ID.field", "master.ID" and the like.
struct ParameterKey {
  std::string start;
  std::string id;
  std::string end;
};

std::optional<ParameterKey> split(const std::string& key) {
  constexpr std::array<std::string_view, 7> kStarts = {
      "state.",      "average.", "master.", "remainder.", "window.grad.", "window.sparse_dims.",
      "window.rows."};
  for (const std::string_view start : kStarts) {
    if (!key.starts_with(start)) continue;
    const std::size_t end = start == "state." ? std::max(key.rfind('.'), start.size()) : key.size();
    return ParameterKey{.start = std::string(start),
                        .id = key.substr(start.size(), end - start.size()),
                        .end = key.substr(end)};
  }
  return std::nullopt;
}

/// Replaces each parameter's id. One that `ids` lacks is left out.
StateDict with_ids(const StateDict& state, const Texts& ids) {
  const auto renamed = [&](const auto& map) {
    std::decay_t<decltype(map)> result;
    for (const auto& [key, value] : map) {
      const std::optional<ParameterKey> parts = split(key);
      if (!parts) {
        result[key] = value;
      } else if (const auto id = ids.find(parts->id); id != ids.end()) {
        result[parts->start + id->second + parts->end] = value;
      }
    }
    return result;
  };
  return {.tensors = renamed(state.tensors), .scalars = renamed(state.scalars)};
}

using Scalars = std::map<std::string, double>;

/// The saved options of the group that held these parameters.
Scalars saved_options(const StateDict& named, const std::vector<std::string>& members) {
  Scalars options;
  for (const std::string& name : members) {
    const auto group = named.scalars.find("group." + name);
    require(group != named.scalars.end(), "it lacks the group of ", quote(name));
    Scalars own = items_under(named.scalars, detail::joined("param_groups.", group->second, "."));
    own.erase("size");
    require(!own.empty(), "it lacks the options of group ", group->second);
    require(options.empty() || own == options, quote(members.front()), " and ", quote(name),
            " were saved with different options, but are in one group here; make the groups as "
            "they were");
    options = std::move(own);
  }
  return options;
}

}  // namespace

std::vector<NamedTensor> name_parameters(const Optimizer& optimizer,
                                         const std::vector<NamedTensor>& model,
                                         const std::string& part) {
  std::unordered_map<const void*, const NamedTensor*> known;
  for (const NamedTensor& named : model) known[named.tensor.unsafeGetTensorImpl()] = &named;
  std::vector<NamedTensor> parameters;
  int others = 0;
  for (const at::Tensor& parameter : detail::all_parameters(optimizer)) {
    const auto found = known.find(parameter.unsafeGetTensorImpl());
    parameters.push_back(found != known.end()
                             ? *found->second
                             : NamedTensor{.tensor = parameter,
                                           .names = {detail::joined(part.empty() ? "" : "#" + part,
                                                                    "#", others++)}});
  }
  return parameters;
}

StateDict by_name(const StateDict& numbered, const Optimizer& optimizer,
                  const std::vector<NamedTensor>& parameters) {
  Texts ids;
  for (const NamedTensor& parameter : parameters)
    ids.emplace(std::to_string(ids.size()), parameter.names.front());
  StateDict named = with_ids(numbered, ids);
  std::size_t place = 0;
  for (std::size_t group = 0; group < optimizer.param_groups().size(); ++group) {
    for (const std::size_t end = place + optimizer.param_groups()[group].params().size();
         place < end; ++place) {
      named.scalars["group." + parameters[place].names.front()] = static_cast<double>(group);
      named.scalars["place." + parameters[place].names.front()] = static_cast<double>(place);
    }
  }
  return named;
}

StateDict by_number(const StateDict& named, const Optimizer& optimizer,
                    const std::vector<NamedTensor>& parameters, Mismatch& mismatch) {
  const bool positional = named.tensors.contains("archive");
  Scalars places = items_under(named.scalars, "place.");
  require(!positional || places.size() == parameters.size(), "its optimizer has ", places.size(),
          " parameters, and this one ", parameters.size());
  Texts ids;
  std::vector<std::vector<std::string>> members;
  std::size_t place = 0;
  for (const auto& group : optimizer.param_groups()) {
    members.emplace_back();
    for (const std::size_t end = place + group.params().size(); place < end; ++place) {
      const std::vector<std::string>& names = parameters[place].names;
      const auto saved = std::ranges::find_if(
          names, [&](const std::string& name) { return places.contains(name); });
      require(!positional || (saved != names.end() && places[*saved] == static_cast<double>(place)),
              quote(names.front()),
              " had another place in the saved optimizer, whose own format goes by order; list the "
              "parameters as they were");
      if (saved == names.end()) {
        mismatch.unmatched.missing.push_back("optimizer.state." + names.front());
        continue;
      }
      ids[*saved] = std::to_string(place);
      members.back().push_back(*saved);
      places.erase(*saved);
    }
  }
  for (const auto& [name, unused] : places)
    mismatch.unmatched.unexpected.push_back("optimizer.state." + name);

  StateDict numbered = with_ids(named, ids);
  std::erase_if(numbered.scalars, [](const auto& item) {
    return item.first.starts_with("group.") || item.first.starts_with("place.") ||
           item.first.starts_with("param_groups.");
  });
  if (positional) return numbered;
  const StateDict present = detail::optimizer_state(optimizer, detail::Copy::kNo);
  require(kind_of(named) == kind_of(present), "it holds the state of ", kind_of(named), ", not of ",
          kind_of(present),
          "; use the same kind of optimizer, or leave it out to load the model alone");
  for (std::size_t group = 0; group < members.size(); ++group) {
    const std::string prefix = detail::joined("param_groups.", group, ".");
    Scalars options = members[group].empty() ? items_under(present.scalars, prefix)
                                             : saved_options(named, members[group]);
    options["size"] = static_cast<double>(optimizer.param_groups()[group].params().size());
    for (const auto& [name, value] : options) numbered.scalars[prefix + name] = value;
  }
  // A parameter that the file lacks keeps its state, as it keeps its values.
  Texts unsaved;
  for (std::size_t i = 0; i < parameters.size(); ++i)
    unsaved[std::to_string(i)] = std::to_string(i);
  for (const auto& [name, number] : ids) unsaved.erase(number);
  const StateDict kept = with_ids(present, unsaved);
  const auto keep = [](const auto& from, auto& to) {
    for (const auto& [name, value] : items_under(from, "state.")) to["state." + name] = value;
  };
  keep(kept.tensors, numbered.tensors);
  keep(kept.scalars, numbered.scalars);
  return numbered;
}

}  // namespace ampengine::io
