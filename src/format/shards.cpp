#include "format/shards.hpp"

#include <algorithm>
#include <cerrno>
#include <unordered_map>

#include "format/json.hpp"
#include "format/safetensors/layout.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

constexpr const char* kWhat = "the shard index record";

using Entries = std::unordered_map<std::string, Value>;

Path checked_name(const std::string& name) {
  Path path = Path(name).lexically_normal();
  const Path given(name);
  if (name.find('\0') != std::string::npos || path.is_absolute() || !path.has_filename() ||
      path == "." || std::find(given.begin(), given.end(), "..") != given.end()) {
    fail<DamagedError>("{} names {}, which is no file inside its folder", kWhat, quote(name));
  }
  return path;
}

Entries add_shard(Index& whole, const Path& name,
                  const std::function<Index(const Path&)>& index_shard) {
  try {
    Index shard = index_shard(name);
    Entries entries;
    if (const auto* dict = shard.root.get_if<Dict>()) {
      for (const auto& [key, value] : dict->entries) {
        if (key.kind() == Kind::String) {
          entries[key.as_string()] = value;
        }
      }
    }
    whole.absorb(std::move(shard));
    return entries;
  } catch (const DamagedError& error) {
    fail<DamagedError>("in the shard {}, {}", quote_path(name), error.what());
  } catch (const IoError& error) {
    if (error.code() == ENOENT) {
      fail<DamagedError>("the shard {} is missing", quote_path(name));
    }
    throw;
  }
}

}  // namespace

Index index_shards(const Source& source, const std::function<Index(const Path&)>& index_shard) {
  if (source.size() > kMaxSafetensorsHeaderBytes) {
    fail<LimitError>("{} is larger than {} bytes", kWhat, kMaxSafetensorsHeaderBytes);
  }
  const Value json = parse_json(source.read_string(0, source.size()), kWhat);
  Index index;
  index.checksummed = true;
  std::unordered_map<std::string, Entries> shards;
  Dict tensors;
  try {
    for (const auto& [key, file] : json.at("weight_map").as<Dict>().entries) {
      const Path name = checked_name(file.as_string());
      const auto [shard, fresh] = shards.try_emplace(name.native());
      if (fresh) {
        shard->second = add_shard(index, name, index_shard);
      }
      auto entry = shard->second.extract(key.as_string());
      if (entry.empty()) {
        fail<DamagedError>("the shard {} lacks tensor {}, or the index lists it twice",
                           quote_path(name), quote(key.as_string()));
      }
      tensors.entries.emplace_back(key, std::move(entry.mapped()));
    }
  } catch (const MismatchError& error) {
    fail<DamagedError>("{} is malformed: {}", kWhat, error.what());
  }
  index.root = std::move(tensors);
  return index;
}

}  // namespace waypost
