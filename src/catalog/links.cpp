#include "catalog/links.hpp"

#include "io/durable.hpp"
#include "io/memory.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

void copy_file(const Folder& folder, const Entry& entry, const Path& to) {
  const auto source = open_source(folder.fs, folder.path / entry.name);
  const auto produce = [&](Sink& sink) {
    const Buffer buffer(8U << 20U);
    sink.prepare(source->size());
    for (std::uint64_t at = 0; at < source->size(); at += buffer.bytes().size()) {
      const auto chunk = buffer.bytes().first(std::min(buffer.bytes().size(), source->size() - at));
      source->read(at, chunk, Cache::Bypass);
      sink.write(at, chunk);
    }
  };
  replace_file(folder.fs, to, produce, Scratch::Catalog);
}

// False if symbolic links are refused.
bool try_symlink(FileSystem& fs, const std::string& target, const Path& link) {
  ScratchGuard staged(fs, scratch_path(link, Scratch::Catalog));
  try {
    fs.symlink(target, staged.path());
  } catch (const IoError& error) {
    if (means_unsupported(error.code())) {
      return false;
    }
    throw;
  }
  fs.rename(staged.path(), link, Overwrite::Yes);
  staged.release();
  fs.sync_directory(link.parent_path());
  return true;
}

// Whether a file is a copy of a checkpoint that is still here and sound, or of one that it
// replaced.
bool is_spare_copy(const Record& copied, const Entry* original) {
  return original != nullptr && original->is_sound() && original->record.run_id == copied.run_id &&
         original->record.commit >= copied.commit;
}

// False if the name holds something that must not be replaced. A change is durable on return, so
// that a power cut leaves no link to a checkpoint that is retired next.
bool update_link(const Inventory& inventory, const std::string& name, const Entry* target,
                 bool may_copy) {
  const Folder& folder = inventory.folder();
  const Path link = folder.path / name;
  const auto info = folder.fs.stat(link, Follow::No);
  bool up_to_date = false;
  if (info && info->type == FileType::Symlink) {
    up_to_date = target != nullptr && folder.fs.read_link(link) == target->name;
  } else if (info) {
    const auto copied = info->type == FileType::Regular
                            ? embedded_record(*open_source(folder.fs, link))
                            : std::nullopt;
    const Entry* original = copied ? inventory.find(copied->name) : nullptr;
    if (!copied || !is_spare_copy(*copied, original)) {
      return target == nullptr;
    }
    up_to_date = original == target && copied->commit == target->record.commit &&
                 info->size == target->size && may_copy;
  }
  if (up_to_date) {
    return true;
  }
  const bool linkable = target != nullptr && target->shape != Shape::Group;
  if (linkable && try_symlink(folder.fs, target->name, link)) {
    return true;
  }
  if (linkable && may_copy && target->shape == Shape::File) {
    copy_file(folder, *target, link);
  } else if (info) {
    folder.fs.remove(link);
    folder.fs.sync_directory(folder.path);
  }
  return true;
}

}  // namespace

std::vector<std::string> update_links(const Inventory& inventory) {
  std::vector<std::string> warnings;
  const auto update = [&](const std::string& name, const Entry* target, bool may_copy) {
    if (!name.empty() && !update_link(inventory, name, target, may_copy)) {
      warnings.push_back(
          compose("{} is not a link of this run, so it is left as it is and not kept up to "
                  "date; move it away to get the link back",
                  quote_path(inventory.folder().path / name)));
    }
  };
  update(inventory.settings().best_link, inventory.best(), true);
  update(inventory.settings().latest_link, inventory.latest(), false);
  return warnings;
}

}  // namespace waypost
