#include "run/info.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "format/dcp/metadata.hpp"
#include "format/pickle/reader.hpp"
#include "format/pickle/writer.hpp"
#include "format/zip/reader.hpp"
#include "io/git.hpp"
#include "run/files.hpp"
#include "value/describe.hpp"
#include "value/messages.hpp"
#include "value/walk.hpp"
#include "waypost/checkpoint.hpp"

namespace waypost {
namespace {

// Copies plain data into a tree that shares no container, with lists in place of tuples.
class PlainCopier {
 public:
  Value copy(const Value& value) {
    const NestingScope nesting(depth_);
    // A few shared containers can stand for more values than memory holds.
    size_ += 1 + (value.kind() == Kind::String ? value.as_string().size() / 16 : 0);
    if (size_ > kMostValues) {
      fail<LimitError>("the config has more than {} values; track large data instead", kMostValues);
    }
    if (const auto* items = items_of(value)) {
      List list;
      for (const Value& item : *items) {
        list.items.push_back(copy(item));
      }
      return list;
    }
    if (const auto* entries = value.get_if<Dict>()) {
      Dict dict;
      for (const auto& [key, item] : entries->entries) {
        dict.entries.emplace_back(key.kind() <= Kind::String ? copy(key) : key_text(key),
                                  copy(item));
      }
      return dict;
    }
    if (value.kind() > Kind::String) {
      fail<UsageError>("a config holds only numbers, strings, lists and dicts, and not {}",
                       kind_name(value.kind()));
    }
    return value;
  }

 private:
  static constexpr std::size_t kMostValues = 1'000'000;

  std::size_t depth_ = 0;
  std::size_t size_ = 0;
};

class PlainDialect final : public PickleDialect {
 public:
  Value persistent(const Value& /*id*/) override { throw DamagedError("it refers to a tensor"); }
  std::optional<Value> fold(const Object& /*call*/) override { return std::nullopt; }
};

bool is_same_scalar(const Value& a, const Value& b) {
  if (a.kind() == Kind::Float || b.kind() == Kind::Float) {
    const auto is_number = [](Kind kind) { return kind == Kind::Int || kind == Kind::Float; };
    return is_number(a.kind()) && is_number(b.kind()) &&
           (a.as_float() == b.as_float() || (std::isnan(a.as_float()) && std::isnan(b.as_float())));
  }
  return a.kind() == b.kind() && (a.kind() == Kind::String ? a.as_string() == b.as_string()
                                                           : value_text(a) == value_text(b));
}

void list_changes(const std::string& path, const Value& before, const Value& now,
                  std::vector<std::string>& changes) {
  const auto inside = [&](const std::string& key) { return path.empty() ? key : path + "." + key; };
  if (before.kind() == Kind::Dict && now.kind() == Kind::Dict) {
    std::map<std::string, std::pair<const Value*, const Value*>> sides;
    for (const auto& [key, value] : before.as<Dict>().entries) {
      sides[inside(key_text(key))].first = &value;
    }
    for (const auto& [key, value] : now.as<Dict>().entries) {
      sides[inside(key_text(key))].second = &value;
    }
    for (const auto& [name, pair] : sides) {
      if (pair.first == nullptr) {
        changes.push_back(compose("{} is new, as {}", quote(name), value_text(*pair.second)));
      } else if (pair.second == nullptr) {
        changes.push_back(compose("{} was {} and is gone", quote(name), value_text(*pair.first)));
      } else {
        list_changes(name, *pair.first, *pair.second, changes);
      }
    }
    return;
  }
  const auto* old_items = items_of(before);
  const auto* new_items = items_of(now);
  if (old_items != nullptr && new_items != nullptr && old_items->size() == new_items->size()) {
    for (std::size_t i = 0; i < new_items->size(); ++i) {
      list_changes(inside(std::to_string(i)), (*old_items)[i], (*new_items)[i], changes);
    }
  } else if (now.kind() > Kind::String || !is_same_scalar(before, now)) {
    changes.push_back(compose("{} was {} and is now {}", path.empty() ? "it" : quote(path),
                              value_text(before), value_text(now)));
  }
}

Value git_value(const std::optional<GitState>& state) {
  return state ? Dict{{"commit", state->commit}, {"dirty", state->is_dirty}} : Value();
}

}  // namespace

RunInfo::RunInfo(const Value& config, const Dict& versions, const std::vector<Path>& code_folders)
    : config_(PlainCopier().copy(config)) {
  Dict all_versions{{"waypost", WAYPOST_VERSION}};
  for (const auto& [name, version] : versions.entries) {
    all_versions.set(name, version);
  }
  Dict info{{"config", config_}, {"git", Value()}, {"versions", std::move(all_versions)}};
  plain_pickle(info);  // What cannot be stored is refused now, and not at the first save.
  stored_ = std::async(std::launch::deferred, [info, git = ask_git(code_folders)]() mutable {
    info.set("git", git_value(git.get()));
    return plain_pickle(info);
  });
}

std::optional<std::string> RunInfo::config_changes(const Index& checkpoint) const {
  const Value saved = config_.is_none() ? Value() : read_info(checkpoint).at("config");
  std::vector<std::string> changes;
  if (!saved.is_none()) {
    list_changes("", saved, config_, changes);
  }
  if (changes.empty()) {
    return std::nullopt;
  }
  return printable(
      compose("the config differs from the checkpoint's: {}. The config stays as you gave it, but "
              "tracked objects get their saved state, whatever they were built from",
              fmt::join(changes, "; ")));
}

Value read_info(const Index& checkpoint) {
  Dict info{{"config", Value()}, {"git", Value()}, {"versions", Dict()}};
  if (checkpoint.info.empty()) {
    return info;
  }
  try {
    CycleGuard cycles;
    PlainDialect dialect;
    const Value stored = PlainCopier().copy(parse_pickle(checkpoint.info, dialect, cycles).root);
    for (auto& [name, value] : info.entries) {
      value = stored.at(name);
    }
  } catch (const Error& error) {
    fail<DamagedError>("the checkpoint's info is malformed: {}", error.what());
  }
  return info;
}

Value peek_config(FileSystem& fs, const Path& checkpoint) {
  constexpr std::size_t kEntriesBeforeTensors = 8;  // At most.
  const bool is_folder = has_type(fs, checkpoint, FileType::Directory);
  const Path file = is_folder ? checkpoint / dcp_member_name(0) : checkpoint;
  if (is_folder && !has_type(fs, file, FileType::Regular)) {
    return {};
  }
  const auto source = open_source(fs, file);
  for (const ZipEntry& entry : walk_own_entries(*source, kEntriesBeforeTensors)) {
    if (entry.name == kInfoEntry) {
      Index index;
      index.info = read_own_entry(*source, entry).value_or("");
      return read_info(index).at("config");
    }
  }
  return {};
}

Value plain_copy(const Value& value) { return PlainCopier().copy(value); }

bool is_same_config(const Value& a, const Value& b) {
  if (a.kind() <= Kind::String && b.kind() <= Kind::String) {
    return is_same_scalar(a, b);
  }
  std::vector<std::string> changes;
  list_changes("", a, b, changes);
  return changes.empty();
}

Value Checkpoint::info() const { return read_info(open_to_load(path, {}).index()); }

}  // namespace waypost
