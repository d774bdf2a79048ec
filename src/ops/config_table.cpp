#include "ops/config_table.hpp"

#include "foreign/layouts/file_probe.hpp"
#include "foreign/layouts/layout.hpp"
#include "run/info.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

// `value` is plain data, so its depth is bounded.
void flatten_config(const std::string& key, const Value& value, FlatConfig& flat) {
  const auto* dict = value.get_if<Dict>();
  if (dict != nullptr && !dict->entries.empty()) {
    for (const auto& [name, item] : dict->entries) {
      flatten_config(key.empty() ? key_text(name) : key + "." + key_text(name), item, flat);
    }
  } else if (!key.empty()) {
    flat[key] = value;
  } else if (dict == nullptr && !value.is_none()) {
    flat["config"] = value;
  }
}

void add_hyperparameters(const Folder& folder, const std::string& file, FlatConfig& flat) {
  const layouts::FileProbe probe(folder, {file});
  const Value stored = probe.entry("hyper_parameters");
  if (const auto* dict = stored.get_if<Dict>()) {
    for (const auto& [name, value] : dict->entries) {
      try {
        flatten_config(key_text(name), plain_copy(value), flat);
      } catch (const UsageError&) {
        // It is an object, such as a module.
      }
    }
  }
}

}  // namespace

FlatConfig read_flat_config(const Folder& folder, const Listing& listing) {
  FlatConfig flat;
  if (!listing.latest) {
    return flat;
  }
  try {
    if (listing.layout == layouts::kLightning.name) {
      add_hyperparameters(folder, *listing.latest, flat);
    } else if (listing.is_run()) {
      flatten_config("", peek_config(folder.fs, folder.path / *listing.latest), flat);
    }
  } catch (const Error&) {
    // Damage shows in `verify`, and a live writer may have just retired the checkpoint.
  }
  return flat;
}

std::vector<std::string> differing_keys(std::span<const FlatConfig* const> configs) {
  struct Seen {
    const Value* first = nullptr;
    std::size_t equal = 0;  // How many configs have that value.
  };
  std::map<std::string_view, Seen> by_key;
  std::size_t count = 0;
  for (const FlatConfig* config : configs) {
    count += config->empty() ? 0U : 1U;
    for (const auto& [key, value] : *config) {
      Seen& seen = by_key.try_emplace(key, Seen{&value}).first->second;
      seen.equal += is_same_config(*seen.first, value) ? 1U : 0U;
    }
  }
  std::vector<std::string> keys;
  for (const auto& [key, seen] : by_key) {
    if (seen.equal < count) {
      keys.emplace_back(key);
    }
  }
  return keys;
}

}  // namespace waypost
