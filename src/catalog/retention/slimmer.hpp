// Rewrites a checkpoint with only some of its entries. A crash at any point leaves it whole or
// slim.
//
//   1. Without a lock, the slim copy is written under a hidden name, and every byte is read back.
//   2. Under the metadata lock, a new plan must still ask for that copy.
//   3. A file is replaced by one rename.
//
// No rename can replace a folder, so a distributed checkpoint takes other steps in place of step 3.
// After each of them, its manifest and its `.metadata` both describe files that are there.
//
//   4. The new members move in beside the old, under names of their own.
//   5. The manifest is replaced, which is the commit.
//   6. `.metadata` is replaced, and the old members are removed. Recovery does that after a crash.
//
// Another program's folder may have each entry in files of its own. Nothing is rewritten there.
// After step 2 the manifest is replaced, and then the files that it no longer lists are removed. A
// crash in between leaves those files for good, since that program may write the same names again.
#pragma once

#include "catalog/retention/retirer.hpp"
#include "format/excerpt.hpp"

namespace waypost {

// Names the entry that a file of such a folder holds. Empty for a file that stays in any case.
using EntryOfFile = std::string (*)(const std::string& file);

// May work beside the folder's writer. For one thread at a time.
class Slimmer {
 public:
  // The inventory is rescanned, and judged with these options.
  Slimmer(Inventory& inventory, RetentionOptions options, EntryOfFile entry_of = nullptr)
      : inventory_(inventory),
        options_(std::move(options)),
        entry_of_(entry_of),
        retirer_(inventory, Retirer::Role::Pruner) {}

  // Returns the slim entry. Returns nothing if the checkpoint is to stay as it is after all, with a
  // warning if that is because it lacks one of the entries. Throws if the rewrite fails.
  std::optional<Entry> slim(const Slimming& slimming);
  // About the size that `slim` would leave, or nothing as above. Writes nothing.
  std::optional<std::uint64_t> size_if_slim(const Slimming& slimming);

 private:
  bool has_entries(const Slimming& slimming, const Excerpt::Names& present);
  std::optional<std::uint64_t> size_without_files(const Slimming& slimming);
  std::optional<Entry> remove_files(const Slimming& slimming);
  bool needs_file(const Slimming& slimming, const Member& member) const;
  Record write_copy(const Slimming& slimming, const Path& hidden) const;
  bool is_still_wanted(const MetadataLock& lock, const Slimming& slimming);

  Inventory& inventory_;
  const RetentionOptions options_;
  const EntryOfFile entry_of_;
  Retirer retirer_;
  OnceWarner warn_once_;
};

// Takes step 6, or undoes step 4, if that is still to do.
void finish_slimming(const MetadataLock& lock, const Entry& entry);

}  // namespace waypost
