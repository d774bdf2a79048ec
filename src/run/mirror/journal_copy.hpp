// Keeps a mirror's journal the same text as the folder's, at a cost that does not grow with it.
//
// An object store cannot append. A short journal is uploaded whole each time. Of a long one, the
// mirror's `journal` is the start, and the rest are additions, each named for its offset in the
// text. A new addition takes in those before it that are not much longer, so there are few.
#pragma once

#include <map>

#include "catalog/state/additions.hpp"
#include "run/mirror/listed_files.hpp"

namespace waypost {

// Small files to write to a mirror, and then keys to remove from it.
struct Chores {
  std::vector<std::pair<std::string, std::string>> writes;
  std::vector<std::string> removals;
};

class JournalCopy {
 public:
  JournalCopy(const Folder& here, ListedFiles& files)
      : here_(here), there_{files, files.root()}, files_(files), additions_(here) {}

  // Whether `files` has every byte of the mirror's journal. It notes those that it lacks.
  bool is_downloaded();
  // Adds what would bring the mirror's journal up to date.
  void add_chores(Chores& chores);

 private:
  // One of the mirror's files, as a part of the folder's text.
  struct Piece {
    Path path;
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
  };

  // False if the folder has no journal.
  bool read_text();
  // Nothing unless the file, less `trailer`, is the text from `begin` on.
  std::optional<Piece> match(const Path& path, std::uint64_t begin, std::string_view trailer);
  // The mirror's files that give the longest start of the text, in order.
  std::vector<Piece> find_pieces();

  const Folder here_;
  const Folder there_;
  ListedFiles& files_;
  Additions additions_;
  std::string text_;              // The folder's journal, followed by its additions.
  std::uint64_t file_bytes_ = 0;  // How much of it is from the journal's own file.
  std::uint64_t inode_ = 0;
  std::map<Path, FileInfo> matched_;  // These were compared with that part of it.
};

}  // namespace waypost
