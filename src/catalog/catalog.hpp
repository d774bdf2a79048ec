// The writer of a folder of checkpoints. Everything that commits or retires stands on this.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "catalog/retention/retirer.hpp"
#include "catalog/state/locks.hpp"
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
};

struct Draft {
  std::int64_t step = 0;
  Metrics metrics{};
  bool pinned = false;
  Lineage lineage{};
  Shape shape = Shape::File;
  std::optional<std::string> name{};     // In place of the one from the template.
  std::optional<Collision> collision{};  // In place of the catalog's.
};

// `begin` and `last_commit` may be called while another thread is in any member. The others are
// for one thread at a time.
class Catalog {
 public:
  // Creates the folder, becomes its writer, and clears up after the last one. Deletes no
  // checkpoint. Throws BusyError, or IoError if nothing could be committed there.
  Catalog(FileSystem& fs, const Path& path, const CatalogOptions& options);

  // Takes the next commit number and a name. Writes nothing, and never waits for a commit.
  std::shared_ptr<Transaction> begin(Draft draft);

  // Publishes it durably, and then applies the keep rules. Commit in the order of `begin`.
  Checkpoint commit(Transaction& transaction);

  // Makes files that another program left here a checkpoint, as the newest, without changing them.
  // The draft has a name: that of the one file for Shape::File. Durable on return, and a crash
  // leaves them taken in or not. Retires nothing, and leaves the links, since a better one may
  // follow.
  void take_in(Draft draft, std::span<const std::string> files);
  // Commits the folder that the draft names, which another program has just written in place:
  // syncs and checksums its files, and then writes its manifest, over any earlier one. Durable on
  // return. Retires nothing.
  void seal(Draft draft);
  // Warns if it cannot.
  void move_links();

  // Lets other writers have the folder. No transaction may be open, and only `reacquire` may
  // follow.
  void release() { lock_.reset(); }
  // Becomes the writer again, still knowing what was verified. Throws as the constructor does.
  void reacquire();

  // Notices checkpoints that were copied here since. No transaction may be open.
  void rescan();

  // The highest number given out.
  std::uint64_t last_commit() const;

  const Naming& naming() const { return naming_; }
  Inventory& inventory() { return inventory_; }
  const Inventory& inventory() const { return inventory_; }
  Retirer& retirer() { return retirer_; }

 private:
  void probe() const;
  void follow_inventory();
  void store_settings() const;
  std::string choose_name(const Draft& draft);

  const CatalogOptions options_;
  const Naming naming_;
  const Folder folder_;
  std::optional<WriterLock> lock_;
  Inventory inventory_;
  Retirer retirer_;
  std::string run_id_;

  mutable std::mutex mutex_;
  std::uint64_t last_commit_ = 0;
  std::map<std::string, std::weak_ptr<void>> names_in_flight_;
};

}  // namespace waypost
