// What a program does to a folder, and what it has been promised, for the crash tests.
#pragma once

#include <functional>
#include <optional>
#include <stdexcept>

#include "catalog/catalog.hpp"
#include "run/engine.hpp"

namespace waypost {

// One attempt to save. Its place in the ledger is its tag, which decides every byte of its state.
struct Attempt {
  std::string name;  // Empty unless it replaces what has that name.
  double loss = 0;
  bool acknowledged = false;
  bool counted_on = false;             // It was pinned or recovered, even if never acknowledged.
  std::optional<bool> pinned = false;  // Empty while a change is not acknowledged.
  std::optional<double> late_loss{};
  bool late_loss_acknowledged = false;
  std::size_t members = 0;
  std::optional<bool> removed = false;  // On request. Empty while that is not acknowledged.
  // If another program wrote it: its file, and whether that was written in full, and synced.
  std::string old_file{};
  bool old_file_whole = false;
  bool old_file_synced = false;
};

// All that was asked for, and which of it was acknowledged. It outlives every crash.
struct Ledger {
  std::vector<Attempt> attempts;
  std::int64_t last = 0;  // The rules: Last(last), and Best(1, "loss", Min) if `best`. 0 keeps all.
  bool best = false;
  bool rules_acknowledged = false;
  bool interrupted = false;  // An action is under way, or one never finished.
  bool failed = false;       // A call failed, so the steps that only warn may have been left out.

  std::vector<KeepRule> rules() const;
  std::string outline() const;
};

// How the folder is used.
struct Setting {
  enum class Kind : std::uint8_t { File, Run, Catalog };

  Kind kind = Kind::Run;
  Shape shape = Shape::File;
  Collision collision = Collision::Suffix;
  bool has_links = true;
  bool refuses_symlinks = false;

  CatalogOptions options(const Ledger& ledger) const;
};

// The life of one process. Each sees the folder under a new path, as it would know nothing of it.
struct Process {
  Process(FileSystem& disk, const Setting& use, Ledger& promises);

  FileSystem& fs;
  const Setting& setting;
  Ledger& ledger;
  const Path folder;
  std::shared_ptr<Engine> engine;
  std::optional<Catalog> catalog;
};

struct Action {
  std::string name;
  std::function<void(Process&)> run;
};
using Script = std::vector<Action>;

namespace act {

// Becomes the writer, under new rules or the ledger's. Saving does so too, if need be.
Action open(std::int64_t last, bool best = false);
Action open();
// Under Collision::Replace, it replaces the earlier save of the step.
Action save(std::int64_t step, double loss = 9, std::size_t members = 2);
Action pin(const Selector& which, bool pinned = true);
Action report(const Selector& which, double loss);
Action prune();
// Retires the last save, whatever the rules say.
Action remove_latest();
// Another program writes a checkpoint, which `import_files` makes the catalog's.
Action leave_old_file(bool synced);
Action import_files();
// Lets go of the folder and takes it again, as the compat classes do between saves.
Action reopen();
// As a script would, without a sync.
Action make_folder();
// Makes a killed writer look like one that closed the folder after a failure.
Action give_up();

}  // namespace act

struct Story {
  std::string name;
  Setting setting;
  Script before;  // Ends with everything durable.
  Script during;  // In a new process; each of its calls is cut off or failed.
  // What a further process does after `during` was killed, with the power cut at each call.
  std::vector<Script> sequels;
};

const std::vector<Story>& stories();

// The state of the attempt with this tag, and the text of its second member.
Value state_of(std::size_t tag);
std::string text_of(std::size_t tag);
inline constexpr const char* kPlainFile = "model.pt";

class BrokenPromise : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

// Looks at the folder, recovers it, saves once more, and looks again. Throws BrokenPromise.
void check_promises(FileSystem& disk, const Setting& setting, Ledger ledger);

}  // namespace waypost
