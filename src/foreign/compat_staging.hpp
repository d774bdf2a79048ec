// Makes a save atomic that the user's own code writes to a path, with whatever it puts beside it.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "catalog/catalog.hpp"

namespace waypost {

// A hidden folder inside the catalog's, in which the save has its final name:
//   1. The constructor links the folder's other files into it, so that the user's code can read
//      them, append to them or rename them.
//   2. The user's code writes to `path()`, and beside it.
//   3. `commit` renames each file whose link was renamed, and moves all that was written into the
//      catalog's folder. A file whose link was removed stays.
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
  using Renames = std::map<Path, Path>;  // Old and new names, relative to the catalog's folder.

  // A neighbour is another file of the catalog's folder. Its link goes through this path, which
  // tells it from the user's own links, and holds wherever the link is moved to.
  Path way_out() const { return hidden_.path() / ".."; }
  // Returns the neighbour's name, if `link` is the link to one.
  std::optional<Path> neighbour_of(const Path& link) const;
  bool has_its_link(const Path& name) const { return neighbour_of(hidden_.path() / name) == name; }

  void link_neighbours();
  // Removes the links that were renamed into this part of the hidden folder, and notes them.
  void take_renamed_links(const Path& relative, Renames& renames);
  void rename_neighbours(Renames renames);
  // Moves a file, link or folder out of the hidden folder. A folder is merged with its namesake.
  void move_out(const Path& relative);

  Catalog& catalog_;
  FileSystem& fs_;
  Draft draft_;
  std::string name_;
  ScratchGuard hidden_;
  std::vector<Path> linked_;
};

}  // namespace waypost
