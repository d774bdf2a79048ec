#include "foreign/import_files.hpp"

#include <algorithm>
#include <cerrno>

#include "value/messages.hpp"

namespace waypost {

void import_files(Catalog& catalog, Draft draft, std::span<const std::string> files) {
  const Folder& folder = catalog.folder();
  const Shape shape = draft.shape;
  const bool single = shape == Shape::File && files.size() == 1 && files.front() == draft.name;
  if (!draft.name || files.empty() || !(single || shape == Shape::Group)) {
    throw UsageError("only one file under its own name, or a named group, can be imported");
  }
  if (catalog.inventory().find(*draft.name) != nullptr) {
    fail<UsageError>("{} is already a checkpoint in {}", quote(*draft.name),
                     quote_path(folder.path));
  }
  // The file may have been imported and pinned before, by a line that the journal has lost.
  draft.pinned = draft.pinned || catalog.inventory().has_stray_pin();
  Record record = catalog.begin_in_place(std::move(draft));
  record.time_us = 0;
  for (const std::string& name : files) {
    const Path path = folder.path / name;
    const auto info = folder.fs.stat(path, Links::Resolve);
    if (!info || name.starts_with('.') || name.find('/') != std::string::npos) {
      throw IoError(ENOENT, path, "expected a file in the folder to import");
    }
    folder.fs.open(path, OpenMode::Read)->sync();  // Others may be retired in its favour.
    record.members.push_back(describe_old_file(folder.fs, path, name));
    record.time_us = std::max(record.time_us, info->modified_ns / 1000);
  }
  catalog.commit_in_place(std::move(record), shape, {});
}

}  // namespace waypost
