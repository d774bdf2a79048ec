// Decides what goes to a run's mirror, what leaves it, and what comes back. It moves no bytes.
#pragma once

#include <map>
#include <set>

#include "catalog/inventory.hpp"
#include "io/durable.hpp"
#include "run/mirror/listed_files.hpp"
#include "waypost/run.hpp"

namespace waypost {

// A checkpoint as files to move. Keys are the same below the folder and below the mirror.
struct Transfer {
  std::string name;
  std::uint64_t commit = 0;
  std::vector<std::string> keys;  // The one that holds the record is last.
  // For several files. While they are being written or removed, this marks them as ours.
  std::string marker_key{};
  std::string marker{};
  bool blocked = false;  // Something else has its name in the mirror.
};

// Small files to write to the mirror, and then keys to remove from it.
struct Chores {
  std::vector<std::pair<std::string, std::string>> writes;
  std::vector<std::string> removals;
};

struct Retirement {
  std::vector<Transfer> unwanted;
  std::optional<Transfer> doubted;  // A survivor to download and `check` first.
};

// A mirror is a run's folder without links or locks, so the same inventory and rules judge it.
// For one thread at a time, which may work beside the folder's writer.
class Mirror {
 public:
  // `label` stands for the mirror in messages.
  Mirror(FileSystem& fs, const Path& folder, const std::string& label);

  // From now on nothing is done unless the folder is still the one that `writer` has locked.
  void serve(const Folder& writer);

  ListedFiles& files() { return files_; }
  // Reads both sides. Returns the bytes that `files` lacks for that; the other members go by the
  // last scan that lacked none.
  std::vector<ListedFiles::Range> scan(std::uint64_t margin_bytes);

  // Copies the mirror's history and pins into the folder's, so that no commit number is used
  // twice. If the mirror is ahead, that is only safe when `resuming`: otherwise it returns false,
  // and the mirror must be left alone. Throws MismatchError if the two hold different runs.
  bool reconcile(bool resuming);

  // Brings the mirror's settings, history and pins up to date, and clears up after a crash.
  Chores chores();
  // What the rules keep and the mirror lacks, newest first.
  std::vector<Transfer> missing();
  // After `missing`: the steps whose late metrics the mirror lacks.
  std::vector<std::int64_t> unreported() const;
  // Reads every byte of the folder's copy, unless that was done. Warns if it is damaged.
  bool is_fit_to_send(const Transfer& transfer);
  // After an upload and a scan: whether the mirror now holds it.
  bool confirm(const Transfer& transfer);
  Retirement retirement() const;

  // Nothing if the folder has what `source` means. Throws DamagedError if only the mirror has any
  // checkpoint that could serve, and all are damaged.
  std::optional<Transfer> to_fetch(const Selector& source);
  // Where to download to; it does not exist yet. The next writer removes it after a crash.
  Path new_staging() const;
  // Reads every byte of a download. Returns its damage, if any; the mirror's then no longer counts.
  std::optional<std::string> check(const Transfer& transfer, const Path& staging);
  // Moves a checked download into the folder, durably. What had its name is renamed.
  void adopt(const Transfer& transfer, const Path& staging);

  // Names that a new checkpoint must not take.
  const std::set<std::string>& names() const { return names_; }
  bool has_best() const { return remote_->best() != nullptr; }

 private:
  using Findings = std::map<std::string, Entry>;  // Each holds while its files are unchanged.

  static void apply(const Findings& findings, Inventory& inventory);
  static void note(Findings& findings, Inventory& inventory, const Entry& entry,
                   const Integrity& integrity);
  void scan_folder();
  bool is_ahead() const;
  bool conflicts() const;
  void merge_pins(const MetadataLock& lock, bool ahead);
  Inventory merged() const;
  bool verify_here(const Entry& entry);
  Transfer transfer_of(const Entry& entry) const;
  std::vector<std::string> find_leftovers(const Inventory& remote);
  void warn_once(const std::string& message);

  ListedFiles files_;
  Inventory local_;
  std::unique_ptr<Inventory> remote_;
  Findings found_here_;
  Findings found_there_;
  std::vector<std::string> leftovers_;
  std::set<std::string> names_;
  std::set<std::string> warned_;
};

// Whether the records are of one and the same save.
inline bool is_same_save(const Record& a, const Record& b) {
  return a.commit == b.commit && a.time_us == b.time_us && a.run_id == b.run_id;
}

}  // namespace waypost
