// Makes a save atomic that the user's own code writes to a path, with whatever it puts beside it.
#pragma once

#include "catalog/catalog.hpp"

namespace waypost {

// A hidden folder inside the catalog's, in which the save has its final name:
//   1. The constructor links the folder's other files into it, so that the user's code can read
//      them or append to them.
//   2. The user's code writes to `path()`, and beside it.
//   3. `commit` moves all that was written into the catalog's folder.
// Destroying it removes what was not committed. Members throw IoError.
class StagedSave {
 public:
  // The draft has a name, and the shape of a group.
  StagedSave(Catalog& catalog, Draft draft);

  Path path() const { return hidden_.path() / name_; }

  // The files that are named after the save are committed as one group. All else is moved first,
  // one file at a time. Durable on return.
  void commit();

 private:
  void link_neighbours();
  // Moves a file, link or folder out of the hidden folder. A folder is merged with its namesake.
  void move_out(const Path& relative);

  Catalog& catalog_;
  FileSystem& fs_;
  Draft draft_;
  std::string name_;
  ScratchGuard hidden_;
};

}  // namespace waypost
