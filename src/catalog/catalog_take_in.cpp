// The part of Catalog that makes checkpoints of files which were there before it.
#include <algorithm>
#include <cerrno>

#include "catalog/catalog.hpp"
#include "catalog/state/manifest.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// Returns when it was last changed, in microseconds.
std::int64_t enrol_old_file(const Folder& folder, const std::string& name, Record& record) {
  const Path path = folder.path / name;
  const auto info = folder.fs.stat(path, Follow::Yes);
  if (!info || name.starts_with('.') || name.find('/') != std::string::npos) {
    throw IoError(ENOENT, path, "expected a file in the folder to take in");
  }
  folder.fs.open(path, OpenMode::Read)->sync();  // Others may be retired in its favour.
  record.members.push_back(describe_old_file(folder.fs, path, name));
  return info->modified_ns / 1000;
}

}  // namespace

void Catalog::take_in(Draft draft, std::span<const std::string> files) {
  const Shape shape = draft.shape;
  const bool single = shape == Shape::File && files.size() == 1 && files.front() == draft.name;
  if (!draft.name || files.empty() || !(single || shape == Shape::Group)) {
    throw UsageError("only one file under its own name, or a named group, can be taken in");
  }
  if (inventory_.find(*draft.name) != nullptr) {
    fail<UsageError>("{} is already a checkpoint in {}", quote(*draft.name),
                     quote_path(folder_.path));
  }
  draft.collision = Collision::Replace;
  Record record = begin(std::move(draft))->record();
  record.time_us = 0;
  for (const std::string& file : files) {
    record.time_us = std::max(record.time_us, enrol_old_file(folder_, file, record));
  }

  const auto lock = take_short_lock(folder_);
  const Path anchor = anchor_path(folder_, record.name, shape);
  if (shape == Shape::Group) {
    make_directories(folder_.fs, folder_.groups());
    replace_file(folder_.fs, anchor, manifest_producer(record), Scratch::Catalog, Overwrite::No);
  }
  Entry entry = committed_entry(folder_, record, shape, {});
  // For a single file this line is the record. Were it lost, the file would only be foreign again.
  inventory_.journal().append({Event::Type::Saved, std::move(record), entry.size});
  inventory_.journal().sync();
  inventory_.add(std::move(entry));
}

void Catalog::move_links() {
  const auto lock = take_short_lock(folder_);
  retirer_.move_links();
}

}  // namespace waypost
