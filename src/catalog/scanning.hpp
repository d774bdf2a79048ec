// Works out what each name in a folder is. Reads records, and not tensors.
#pragma once

#include "catalog/entry.hpp"
#include "catalog/state/journal.hpp"

namespace waypost {

struct FolderContents {
  std::vector<Entry> entries;  // By commit number.
  std::vector<std::string>
      foreign;  // Names that belong to no checkpoint, link or hidden file. Sorted.
  // The `best` and `latest` links that the run made under another extension, as when it saved files
  // and now saves folders.
  std::vector<std::string> earlier_links;
};

// An `earlier` entry whose files are unchanged is kept as it is, with its integrity. Throws
// IoError.
FolderContents scan_contents(const Folder& folder, const Settings& settings, const Journal& journal,
                             std::span<const Entry> earlier);

}  // namespace waypost
