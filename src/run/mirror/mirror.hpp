// A run's folder and its mirror, seen side by side. A mirror is a run's folder without links or
// locks, so the same inventory and the same retention plan serve for it. A key is the path of a
// file below either. The core only decides, in `history`, `sending` and `fetching`; its caller
// moves bytes.
#pragma once

#include <map>
#include <set>

#include "catalog/inventory.hpp"
#include "run/mirror/differences.hpp"
#include "run/mirror/journal_copy.hpp"
#include "run/mirror/listed_files.hpp"
#include "value/messages.hpp"

namespace waypost {

// A checkpoint as files to move or remove.
struct Transfer {
  std::string name;
  std::uint64_t commit = 0;
  std::vector<std::string> keys;  // The one that holds the record is last.
  // For several files. While they are being written or removed, this marks them as ours.
  std::string marker_key{};
  std::string marker{};
  bool blocked = false;  // Something else has its name in the mirror.
};

// For one thread at a time, which may work beside the folder's writer.
class Mirror {
 public:
  // `label` stands for the mirror in messages.
  Mirror(FileSystem& fs, const Path& folder, const std::string& label);

  // From now on nothing is done unless the folder is still the one that `writer` has locked.
  void serve(const Folder& writer);

  // Reads both sides. Returns the bytes that `files` lacks for that; `remote`, `names` and
  // `leftovers` go by the last scan that lacked none.
  std::vector<ListedFiles::Range> scan(std::uint64_t margin_bytes);

  ListedFiles& files() { return files_; }
  JournalCopy& journal_copy() { return journal_copy_; }
  Inventory& local() { return local_; }
  Inventory& remote() { return *remote_; }
  // Names that a new checkpoint must not take.
  const std::set<std::string>& names() const { return names_; }
  // The keys that an interrupted upload or removal left in the mirror.
  const std::vector<std::string>& leftovers() const { return leftovers_; }

  // Whether the mirror knows of saves that the folder does not.
  bool is_ahead() const;
  // Whether the two hold different runs, or have gone separate ways.
  bool conflicts();
  // One side's saves by their commit numbers: those that either side holds, and those on which the
  // two journals differ. The rest are the same on both sides.
  std::map<std::uint64_t, Event> saves_to_compare(const Inventory& side);
  // The run as it would be with the checkpoints of both sides in one folder.
  Inventory merged();

  // Reads every byte of one of `local`'s entries, unless that was done. Returns whether it is
  // sound.
  bool verify_here(const Entry& entry);
  Transfer transfer_of(const Entry& entry) const;
  void warn_once(const std::string& message) { warn_once_(message); }

 private:
  std::vector<std::string> find_leftovers(const Inventory& remote);

  ListedFiles files_;
  std::optional<Folder> writer_;
  Inventory local_;
  std::unique_ptr<Inventory> remote_;
  JournalCopy journal_copy_;
  Differences differences_;
  std::vector<std::string> leftovers_;
  std::set<std::string> names_;
  OnceWarner warn_once_;
};

}  // namespace waypost
