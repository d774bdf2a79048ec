// What a program does to a folder, and what it has been promised, for the crash tests.
#pragma once

#include <functional>
#include <optional>
#include <stdexcept>

#include "catalog/catalog.hpp"
#include "hooked_file_system.hpp"
#include "run/engine.hpp"
#include "simulated_disk.hpp"
#include "simulated_machine.hpp"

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
  std::string trainer_folder{};  // If a Trainer wrote it.
  bool slim = false;             // Its writer has finished rewriting it.
  bool damaged = false;          // A bit of its weights was flipped.
  bool report_damaged = false;   // A bit of the journal's line on `late_loss` was flipped.
};

// All that was asked for, and which of it was acknowledged. It outlives every crash.
struct Ledger {
  std::vector<Attempt> attempts;
  std::int64_t last = 0;  // The rules: Last(last), and Best(1, "loss", Min) if `best`. 0 keeps all.
  bool best = false;
  bool slim = false;  // The Best rule needs only the weights, and each save has moments too.
  bool rules_acknowledged = false;
  bool interrupted = false;  // An action is under way, or one never finished.
  bool failed = false;       // A call failed, so the steps that only warn may have been left out.
  // Each is empty while its remedy is not acknowledged.
  std::optional<bool> journal_damaged = false;
  std::optional<bool> settings_damaged = false;

  std::vector<KeepRule> rules() const;
  std::string outline() const;
};

// How the folder is used.
struct Setting {
  enum class Kind : std::uint8_t {
    File,  // `waypost.save`, outside any run.
    Run,
    Distributed,
    Trainer,
    Compat,
    Catalog,  // With nothing above it, for the other kinds of commit that it offers.
  };

  Kind kind = Kind::Run;
  Shape shape = Shape::File;
  Collision collision = Collision::Suffix;
  bool has_links = true;
  bool refuses_symlinks = false;
  // If set, the disk is a server's. The writer runs on one machine, and all else on another.
  std::optional<SimulatedMachine::Kind> machines{};

  CatalogOptions options(const Ledger& ledger) const;
  // The name of the link "best" or "latest".
  std::string link(const std::string& stem) const;
};

// What saves to the folder and resumes from it. It opens the folder as it starts.
class Program {
 public:
  virtual ~Program() = default;

  virtual void save(std::size_t tag, std::int64_t step, const Metrics& metrics) = 0;
  // The tag of the state that it goes on from; nothing if it starts anew.
  virtual std::optional<std::size_t> resume() = 0;
  // Null unless it is of Kind::Catalog.
  virtual Catalog* catalog() { return nullptr; }
};

// The life of one process. Each sees the folder under a new path, as it would know nothing of it.
struct Process {
  // The product is given `seam`, which leads to `beneath`.
  Process(FileSystem& seam, SimulatedDisk& beneath, const Setting& use, Ledger& promises);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  // Has both machines cache what the folder holds and lacks, as a look around would.
  void browse();

  SimulatedNetwork network;
  std::unique_ptr<SimulatedMachine> home;  // These two are null on a local disk.
  std::unique_ptr<SimulatedMachine> away;
  FileSystem& fs;
  FileSystem& visitor;  // For those who pin, report, prune and repair.
  SimulatedDisk& disk;
  const Setting& setting;
  Ledger& ledger;
  const Path folder;
  std::vector<std::string> warnings;
  std::unique_ptr<Program> program;
};

// Null for Kind::File.
std::unique_ptr<Program> start_program(Process& process, Setting::Kind kind);

struct Action {
  std::string name;
  std::function<void(Process&)> run;
};
using Script = std::vector<Action>;

namespace act {

// Becomes the writer, under new rules or the ledger's. Saving does so too, if need be.
Action open(std::int64_t last, bool best = false);
Action open();
// Has the later rules make the best checkpoint slim.
Action keep_best_slim();
// Under Collision::Replace, it replaces the earlier save of the step.
Action save(std::int64_t step, double loss = 9, std::size_t members = 2);
Action pin(const Selector& which, bool pinned = true);
Action report(const Selector& which, double loss);
Action prune();
// Throws BrokenPromise unless it gets the newest sound checkpoint.
Action resume();
Action repair();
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

// These four do harm between two processes, so they belong at the end of `Story::before`.
Action damage_latest();
Action damage_last_report();
Action damage_settings();
// Leaves the start of a further line, as a crash may. That is no damage.
Action tear_journal();

}  // namespace act

struct Story {
  std::string name;
  Setting setting;
  Script before;  // Ends with everything durable.
  Script during;  // In a new process; each of its calls is cut off or failed.
  // What a further process does after `during` was killed, with the power cut at each call.
  std::vector<Script> sequels;
  // It tells again, for another shape or with damage, what others tell. To save time, only a
  // sample of its faults is played, unless WAYPOST_SLOW is set.
  bool sampled = false;
};

const std::vector<Story>& stories();

// The state of the attempt with this tag, and the text of its second member.
Value state_of(std::size_t tag);
std::string text_of(std::size_t tag);
std::string trainer_state_of(std::size_t tag, std::int64_t step);
inline constexpr const char* kPlainFile = "model.pt";

class BrokenPromise : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

// The rest throw BrokenPromise.

// The tag of a state. Reads every byte, and compares it with what was saved.
std::size_t tag_in(Reader reader);
std::size_t tag_in(FileSystem& fs, const Path& path);

// Resumes, and holds the outcome against the ledger.
void check_resume(Process& process);
// Takes the process's warnings. Each must be about something that was amiss in the ledger.
void check_warnings(Process& process, const Ledger& before);
// Looks at the folder, recovers it, resumes, saves once more, and looks again.
void check_promises(FileSystem& fs, SimulatedDisk& disk, const Setting& setting,
                    const Ledger& ledger);

}  // namespace waypost
