#include <algorithm>
#include <set>

#include "catalog/retention/spelling.hpp"
#include "command.hpp"
#include "foreign/conventions.hpp"
#include "foreign/ownership.hpp"
#include "foreign/run_search.hpp"
#include "json_output.hpp"
#include "progress.hpp"
#include "run/drill/job.hpp"
#include "terminal.hpp"

namespace waypost::cli {
namespace {

// Prunes one run as it is made.
class PrunedRun {
 public:
  PrunedRun(const Path& path, const std::vector<KeepRule>& keep, bool dry_run)
      : inventory_(existing_folder(real_file_system(), path), is_governed_by),
        has_own_rules_(keep.empty()),
        dry_run_(dry_run || drill::is_read_only(path)),
        pruning_(prune_any_folder(inventory_, dry_run_, keep)) {
    for (const Entry& entry : inventory_.entries()) {
      if (entry.status == EntryStatus::Damaged) {
        damaged_.push_back(entry);
      } else if (entry.is_usable()) {
        ++kept_;
      }
    }
    kept_ -= dry_run_ ? pruning_.removed.size() : 0;
  }

  const Pruning& pruning() const { return pruning_; }

  Status status() const {
    return !pruning_.failed.empty()                                      ? Status::Failed
           : damaged_.empty() && inventory_.bookkeeping_damage().empty() ? Status::Fine
                                                                         : Status::Found;
  }

  Json json() const {
    const auto list = [&](std::span<const Entry> entries, const char* reason = nullptr) {
      Json rows = Json::array();
      for (const Entry& entry : entries) {
        rows.push_back({{"name", entry.name},
                        {"path", (inventory_.folder().path / entry.name).native()},
                        {"step", entry.record.name.empty() ? Json() : Json(entry.record.step)},
                        {"size", entry.size},
                        {"reason", reason != nullptr ? reason : reason_for(entry)}});
      }
      return rows;
    };
    return {{"path", inventory_.folder().path.native()},
            {"dry_run", dry_run_},
            {"rules", rule_texts()},
            {"removed", list(pruning_.removed)},
            {"slimmed", list(pruning_.slimmed, kSlimReason)},
            {"held", list(pruning_.held)},
            {"damaged", list(damaged_)},
            {"failed", list(pruning_.failed)},
            {"freed", pruning_.freed_bytes},
            {"kept", kept_},
            {"absent_metric", or_null(pruning_.absent_metric)}};
  }

  void print() const {
    Table table("llrl");
    const auto add = [&](const char* label, Colour colour, const Entry& entry, std::string note) {
      table.add(
          {{label, colour}, {entry.name}, {size_text(entry.size)}, {std::move(note), Colour::Dim}});
    };
    for (const Entry& entry : pruning_.removed) {
      add(dry_run_ ? "would remove" : "removed", Colour::None, entry, reason_for(entry));
    }
    for (const Entry& entry : pruning_.slimmed) {
      add(dry_run_ ? "would make slim" : "made slim", Colour::None, entry, kSlimReason);
    }
    for (const Entry& entry : pruning_.held) {
      add("held", Colour::Yellow, entry, "in use, or awaited by an evaluator");
    }
    for (const Entry& entry : damaged_) {
      add("DAMAGED", Colour::Red, entry, "left in place: " + entry.integrity.reason());
    }
    for (const Entry& entry : pruning_.failed) {
      add("FAILED", Colour::Red, entry, "could not be removed or rewritten");
    }
    table.print();
    if (pruning_.absent_metric) {
      print_line(compose(
          "No checkpoint has the metric {} that a Best rule ranks by, so all stay; report it, or "
          "correct the rule.",
          quote(*pruning_.absent_metric)));
    }
    std::string rules;
    for (const std::string& rule : rule_texts()) {
      rules += (rules.empty() ? "" : ", ") + rule;
    }
    const std::size_t slimmed = pruning_.slimmed.size();
    print_line(
        compose("{} {}{} ({}), leaving {}. Rules: {}", dry_run_ ? "Would remove" : "Removed",
                count_text(pruning_.removed.size(), "checkpoint"),
                slimmed == 0 ? "" : compose(" and {} {} slim", dry_run_ ? "make" : "made", slimmed),
                size_text(pruning_.freed_bytes), kept_, rules.empty() ? "keep all" : rules));
  }

 private:
  static constexpr const char* kSlimReason = "no rule needs all of it";

  std::string reason_for(const Entry& entry) const {
    if (!entry.is_usable()) {
      return entry.integrity.reason();
    }
    if (entry.status == EntryStatus::Abandoned) {
      return "abandoned";
    }
    const bool is_older = has_own_rules_ && !are_same_rules(entry.record.rules, inventory_.rules());
    return is_older ? "saved under other rules" : "no rule keeps it";
  }

  std::vector<std::string> rule_texts() const {
    std::vector<std::string> texts;
    std::ranges::transform(inventory_.rules(), std::back_inserter(texts), rule_text);
    return texts;
  }

  Inventory inventory_;
  bool has_own_rules_;
  bool dry_run_;
  Pruning pruning_;
  std::vector<Entry> damaged_;
  std::size_t kept_ = 0;
};

// The folder itself if it is a run, and otherwise Waypost's runs below it. A link below it is left
// alone, since it may lead to a run that belongs to something else.
std::vector<Path> runs_to_prune(const Path& path) {
  Inventory inventory(existing_folder(real_file_system(), path));
  inventory.rescan();
  if (holds_a_run(inventory) || !inventory.settings().run_id.empty()) {
    return {path};
  }
  const FoundRuns found = find_runs(inventory.folder());
  std::ranges::for_each(found.passed_over, warn);
  std::vector<Path> runs;
  for (const FoundRun& run : found.runs) {
    if (run.has_settings && !run.is_link) {
      runs.push_back(run.path);
    }
  }
  if (runs.empty()) {
    fail<UsageError>(
        "{} is not the folder of a Waypost run, and has none below it, so nothing was removed; "
        "other tools' checkpoints "
        "are never pruned",
        quote_path(path));
  }
  return runs;
}

class Prune final : public Command {
 public:
  Usage usage() override {
    return {"prune",
            "Remove the checkpoints that the keep rules do not want, abandoned ones too",
            "  waypost prune runs/demo --dry-run\n"
            "  waypost prune runs/demo\n"
            "  waypost prune runs/a runs/b --keep last:1 --keep best:1:val_loss:min\n"
            "  waypost prune runs --keep best:3:val_loss:min:only=model --keep every:6h\n",
            {{"PATH", &paths_, "Runs, or folders of runs. Their trainers may be running", true},
             {"--keep", &keep_,
              "A rule in place of the run's: last:N, best:N:METRIC:min|max or every:STEPS|TIME, "
              "with :only=NAMES to keep just those entries"},
             {"-n,--dry-run", &dry_run_, "Only say what would be removed or made slim"}}};
  }

  Status run(bool json) override {
    std::vector<KeepRule> keep;
    std::ranges::transform(keep_, std::back_inserter(keep), parse_rule);
    const std::vector<Path> runs = find_all();
    const bool is_one_run = paths_.size() == 1 && runs.size() == 1 &&
                            runs.front() == drill::folder_to_view(paths_.front());
    const CleanStop stop;
    for (const Path& path : runs) {
      if (!json && !is_one_run) {
        print_line(paint(path.native(), Colour::Bold));
      }
      attempt(path, is_one_run, [&] { prune_one(path, keep, json); });
    }
    if (json) {
      print_json(is_one_run
                     ? reports_.front()
                     : Json{{"dry_run", dry_run_}, {"freed", freed_bytes_}, {"runs", reports_}});
    } else if (!is_one_run) {
      print_line(compose("{} {} in {}.", dry_run_ ? "Would free" : "Freed", size_text(freed_bytes_),
                         count_text(runs.size(), "run")));
    }
    return status_;
  }

 private:
  // Each run once, however often it is named.
  std::vector<Path> find_all() {
    std::vector<Path> runs;
    std::set<Path> seen;
    for (const std::string& given : paths_) {
      attempt(given, paths_.size() == 1, [&] {
        for (Path& path : runs_to_prune(drill::folder_to_view(given))) {
          if (seen.insert(std::filesystem::canonical(path)).second) {
            runs.push_back(std::move(path));
          }
        }
      });
    }
    return runs;
  }

  void prune_one(const Path& path, const std::vector<KeepRule>& keep, bool json) {
    ProgressBar bar("pruning");
    const PrunedRun run(path, keep, dry_run_);
    bar.clear();
    freed_bytes_ += run.pruning().freed_bytes;
    status_ = std::max(status_, run.status());
    if (json) {
      reports_.push_back(run.json());
    } else {
      run.print();
    }
  }

  // Trouble with one of several does not keep the others from being pruned.
  void attempt(const Path& path, bool is_alone, const std::function<void()>& work) {
    try {
      work();
    } catch (const Error& error) {
      if (is_alone) {
        throw;
      }
      print_error(error.what());
      reports_.push_back({{"path", absolute_path(path).native()}, {"error", error.what()}});
      status_ = Status::Failed;
    }
  }

  std::vector<std::string> paths_;
  std::vector<std::string> keep_;
  bool dry_run_ = false;
  Json reports_ = Json::array();
  std::uint64_t freed_bytes_ = 0;
  Status status_ = Status::Fine;
};

}  // namespace

std::unique_ptr<Command> make_prune() { return std::make_unique<Prune>(); }

}  // namespace waypost::cli
