// The writer of a folder of checkpoints. Everything that commits stands on this.
//
// To commit a checkpoint is to make it durable and visible, by one rename. Each commit has a
// number, and "newest" means by that number.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

#include "catalog/retention/retirer.hpp"
#include "catalog/state/writer_lock.hpp"
#include "catalog/transaction.hpp"

namespace waypost {

// What to do when a name is taken. A Directory cannot be replaced.
enum class Collision : std::uint8_t { Suffix, Replace, Refuse };

struct CatalogOptions {
  std::string filename = kDefaultFilename;
  std::string best_link{};  // Empty for no link.
  std::string latest_link{};
  Collision collision = Collision::Suffix;
  std::vector<KeepRule> rules{};
  Convention convention{};
  Scope scope = nullptr;
};

// What the caller decides about a checkpoint. The catalog makes a Record of it.
struct Draft {
  std::int64_t step = 0;
  Metrics metrics{};
  bool pinned = false;
  Lineage lineage{};
  Shape shape = Shape::File;
  std::optional<std::string> name{};     // In place of the one from the template.
  std::optional<Collision> collision{};  // In place of the catalog's.
};

// `begin`, `avoid_names` and `last_commit` may be called while another thread is in any member. The
// others are for one thread at a time.
class Catalog {
 public:
  // Creates the folder, becomes its writer, and clears up after the last one. Deletes no
  // checkpoint. Throws BusyError, or IoError if nothing could be committed there.
  Catalog(FileSystem& fs, const Path& path, const CatalogOptions& options);

  // Takes the next commit number and a name. Writes nothing, and never waits for a commit.
  std::shared_ptr<Transaction> begin(Draft draft);
  // Durable on return. Commit in the order of `begin`, and then call `retirer().apply_retention`.
  Checkpoint commit(Transaction& transaction);

  // Takes the next commit number for files that another program has written under the draft's name.
  Record begin_in_place(Draft draft);
  // Commits them, once the caller has synced them and added them to the record as its members.
  // Changes none of them. Durable on return.
  void commit_in_place(Record record, Shape shape, Integrity integrity);

  // Later saves get a suffix in place of these names, which are taken elsewhere.
  void avoid_names(std::set<std::string> names);
  // These hold for the saves that begin from now on.
  void set_rules(std::vector<KeepRule> rules, std::optional<Best> ranking);

  // Lets other writers have the folder. No transaction may be open, and only `reacquire` may
  // follow.
  void release() { lock_.reset(); }
  // Becomes the writer again, still knowing what was verified. Throws as the constructor does, and
  // IoError if the path now leads to another run.
  void reacquire();

  // Notices checkpoints that were copied here since. No transaction may be open.
  void rescan();

  // The checkpoints that the last writer began and never committed. Each is given once.
  std::vector<std::string> take_unfinished() { return std::exchange(unfinished_, {}); }
  // The highest number given out.
  std::uint64_t last_commit() const;

  const Folder& folder() const { return folder_; }
  const Naming& naming() const { return naming_; }
  Inventory& inventory() { return inventory_; }
  const Inventory& inventory() const { return inventory_; }
  Retirer& retirer() { return retirer_; }

 private:
  using Lock = std::lock_guard<std::mutex>;

  void become_writer();
  // Throws IoError if another writer has used this commit number, while this one had no claim.
  void confirm_being_alone(std::uint64_t commit);
  // A full disk may put this off until the next commit.
  void store_settings();
  void store_owed_settings();
  // Stores the settings, and takes over the run id and the commit numbers that a scan has found.
  void adopt_scan();
  std::string choose_name(const Lock& lock, const Draft& draft, Collision collision);
  Record new_record(const Lock& lock, std::string name, Draft draft);

  CatalogOptions options_;
  const Naming naming_;
  const Folder folder_;
  std::optional<WriterLock> lock_;
  Inventory inventory_;
  Retirer retirer_;
  std::vector<std::string> unfinished_;
  bool settings_are_owed_ = false;

  mutable std::mutex mutex_;  // For the rest.
  std::string run_id_;
  std::uint64_t last_commit_ = 0;
  std::map<std::string, std::weak_ptr<void>> names_in_flight_;
  std::set<std::string> avoided_names_;
};

}  // namespace waypost
