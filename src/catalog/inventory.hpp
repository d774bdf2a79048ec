// What a folder holds, worked out from its files. Changes nothing, and is for one thread at a time.
//
// The head is the run's last commit that is still here. Its lineage says which checkpoints are
// abandoned, unless the journal has a rewind that came after it.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "catalog/entry.hpp"
#include "catalog/naming.hpp"
#include "catalog/state/journal.hpp"

namespace waypost {

inline constexpr const char* kLostLines = "earlier lines are missing";

// A file under `.waypost` that is damaged.
struct BookkeepingDamage {
  Path file;
  std::string problem;  // With what follows from it, and the remedy.

  std::string text() const;
};

// Whether the rules and links of a folder with this convention are about a checkpoint. Several
// programs may save to such a folder, and only the layer above knows how to tell theirs apart.
using Scope = bool (*)(const Convention&, const Entry&);

// Copies share one journal, which can be long.
class Inventory {
 public:
  // A writer gives its own settings; otherwise they are the folder's. Empty until `rescan`.
  // Without a scope, nothing is governed in a folder that has a convention.
  explicit Inventory(Folder folder, Scope scope = nullptr, std::optional<Settings> settings = {});

  // Reads only the records of files that have changed. Throws IoError, and keeps the old list.
  void rescan();
  // Reads only what others may change beside a writer: pins and the journal.
  void refresh();

  const Folder& folder() const { return folder_; }
  Journal& journal() { return *journal_; }
  const Journal& journal() const { return *journal_; }
  // The run id is that of the checkpoints, if there are any.
  const Settings& settings() const { return settings_; }
  // The keep rules: those of the settings, unless `apply_rules` has given others. The links and the
  // ranking always go by the settings.
  const std::vector<KeepRule>& rules() const {
    return given_rules_ ? *given_rules_ : settings_.rules;
  }
  void apply_rules(std::vector<KeepRule> rules) { given_rules_ = std::move(rules); }

  bool has_damaged_settings() const { return settings_damaged_; }
  // Whether the journal was deleted or cut, and may have had late metrics that a Best rule needs.
  bool has_lost_lines() const { return lost_lines_; }
  // A writer has settings of its own, so damage to the stored ones is left out for it.
  std::vector<BookkeepingDamage> bookkeeping_damage() const;

  // By commit number. Their records include the metrics that were reported later.
  const std::vector<Entry>& entries() const { return entries_; }
  // These two are as in FolderContents.
  const std::vector<std::string>& foreign() const { return foreign_; }
  const std::vector<std::string>& earlier_links() const { return earlier_links_; }
  const Entry* find(std::string_view name) const;
  // Those that are ranked, oldest first.
  std::vector<const Entry*> current() const;
  // Those of them that the folder's rules and links are about, which in a run is all.
  std::vector<const Entry*> governed() const;
  bool governs(const Entry& entry) const;
  // It may be damaged.
  const Entry* head() const;
  // The rewind that no save has followed yet, if there is one.
  const Event* rewind() const;
  // Where the run stands: its parent is the head, or the checkpoint that it was rewound to.
  Lineage lineage() const;
  // The newest that is not known to be damaged.
  const Entry* latest() const;
  // The convention's, or the first Best rule; failing that, the one under which a checkpoint here
  // was last saved.
  std::optional<Best> ranking_rule() const;
  // By that rule, best first, and without the diverged while there are others.
  std::vector<const Entry*> ranked() const;
  const Entry* best() const;
  // Every save of the run, retired ones too, oldest first.
  std::vector<Checkpoint> history() const;
  // Those of them with this step or name. These take no longer for a long history.
  std::vector<Checkpoint> history_at(std::int64_t step) const;
  std::vector<Checkpoint> history_named(const std::string& name) const;
  // Whether a pin names a commit that neither the folder nor the journal knows.
  bool has_stray_pin() const;
  // Above every commit number that the folder has seen.
  std::uint64_t next_commit() const;
  // Whether all its files are still what was scanned.
  bool is_unchanged(const Entry& entry) const;

  // These bring it up to date with a change that this process made.
  void set_own_settings(const Settings& settings) { own_settings_ = settings_ = settings; }
  void add(Entry entry);
  // Does nothing unless an entry has the same name and commit number.
  void replace(Entry entry);
  void erase(const std::vector<std::string>& names);
  void set_integrity(const std::string& name, Integrity integrity);

 private:
  // `commits` are the saves of the journal that may be wanted.
  std::vector<Checkpoint> history_among(std::span<const std::uint64_t> commits,
                                        const std::function<bool(const Record&)>& wanted) const;
  void adopt_run_id();
  void apply_finding(Entry& entry) const;
  bool lacks_old_saves() const;
  void mark_doubts();
  void classify();

  Folder folder_;
  Scope scope_;
  std::optional<Settings> own_settings_;
  Settings settings_;
  std::optional<std::vector<KeepRule>> given_rules_;
  bool settings_damaged_ = false;
  std::shared_ptr<Journal> journal_;
  bool lost_lines_ = false;
  std::size_t damaged_lines_ = 0;           // With one more if lines were lost.
  std::uint64_t last_commit_in_doubt_ = 0;  // The last that there was when they were noticed.
  std::map<std::uint64_t, bool> pins_;
  std::vector<Entry> entries_;
  std::vector<std::string> foreign_;
  std::vector<std::string> earlier_links_;
};

}  // namespace waypost
