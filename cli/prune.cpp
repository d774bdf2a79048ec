#include "catalog/retention/spelling.hpp"
#include "command.hpp"
#include "foreign/conventions.hpp"
#include "json_output.hpp"
#include "run/drill/job.hpp"
#include "terminal.hpp"

namespace waypost::cli {
namespace {

const char* reason_for(const Inventory& inventory, const Entry& entry) {
  if (entry.status == EntryStatus::Abandoned) {
    return "abandoned";
  }
  return are_same_rules(entry.record.rules, inventory.settings().rules) ? "no rule keeps it"
                                                                        : "saved under other rules";
}

std::uint64_t total_size(std::span<const Entry> entries) {
  std::uint64_t size = 0;
  for (const Entry& entry : entries) {
    size += entry.size;
  }
  return size;
}

std::vector<std::string> rule_texts(const Inventory& inventory) {
  std::vector<std::string> texts;
  for (const KeepRule& rule : inventory.settings().rules) {
    texts.push_back(rule_text(rule));
  }
  return texts;
}

class Prune final : public Command {
 public:
  Usage usage() override {
    return {"prune",
            "Remove the checkpoints that a run's rules do not keep, abandoned ones too",
            "  waypost prune runs/demo --dry-run\n"
            "  waypost prune runs/demo\n",
            {{"RUN", &path_, "The folder of a run, whose trainer may be running", true},
             {"-n,--dry-run", &dry_run_, "Only say what would be removed"}}};
  }

  Status run(bool json) override {
    path_ = drill::folder_to_view(path_);
    dry_run_ = dry_run_ || drill::is_read_only(path_);
    Inventory inventory(existing_folder(real_file_system(), path_), is_governed_by);
    const Pruning pruning = prune_any_folder(inventory, dry_run_);
    if (inventory.entries().empty() && inventory.settings().run_id.empty()) {
      fail<UsageError>(
          "{} is not the folder of a Waypost run, so nothing was removed; other tools' checkpoints "
          "are never pruned",
          quote_path(path_));
    }
    for (const Entry& entry : inventory.entries()) {
      if (entry.status == EntryStatus::Damaged) {
        damaged_.push_back(entry);
      } else if (entry.is_usable()) {
        ++kept_;
      }
    }
    kept_ -= dry_run_ ? pruning.removed.size() : 0;
    if (json) {
      print_json(to_json(inventory, pruning));
    } else {
      print(inventory, pruning);
    }
    return !pruning.failed.empty()                                      ? Status::Failed
           : damaged_.empty() && inventory.bookkeeping_damage().empty() ? Status::Fine
                                                                        : Status::Found;
  }

 private:
  Json to_json(const Inventory& inventory, const Pruning& pruning) const {
    const auto list = [&](std::span<const Entry> entries) {
      Json rows = Json::array();
      for (const Entry& entry : entries) {
        rows.push_back({{"name", entry.name},
                        {"path", (inventory.folder().path / entry.name).native()},
                        {"step", entry.record.name.empty() ? Json() : Json(entry.record.step)},
                        {"size", entry.size},
                        {"reason", entry.is_usable() ? reason_for(inventory, entry)
                                                     : entry.integrity.reason()}});
      }
      return rows;
    };
    return {{"path", inventory.folder().path.native()},
            {"dry_run", dry_run_},
            {"rules", rule_texts(inventory)},
            {"removed", list(pruning.removed)},
            {"held", list(pruning.held)},
            {"damaged", list(damaged_)},
            {"failed", list(pruning.failed)},
            {"freed", total_size(pruning.removed)},
            {"kept", kept_},
            {"absent_metric", or_null(pruning.absent_metric)}};
  }

  void print(const Inventory& inventory, const Pruning& pruning) const {
    Table table("llrl");
    const auto add = [&](const char* label, Colour colour, const Entry& entry, std::string note) {
      table.add(
          {{label, colour}, {entry.name}, {size_text(entry.size)}, {std::move(note), Colour::Dim}});
    };
    for (const Entry& entry : pruning.removed) {
      add(dry_run_ ? "would remove" : "removed", Colour::None, entry, reason_for(inventory, entry));
    }
    for (const Entry& entry : pruning.held) {
      add("held", Colour::Yellow, entry, "in use, or awaited by an evaluator");
    }
    for (const Entry& entry : damaged_) {
      add("DAMAGED", Colour::Red, entry, "left in place: " + entry.integrity.reason());
    }
    for (const Entry& entry : pruning.failed) {
      add("FAILED", Colour::Red, entry, "could not be removed");
    }
    table.print();
    if (pruning.absent_metric) {
      print_line(compose(
          "No checkpoint has the metric {} that a Best rule ranks by, so all stay; report it, or "
          "correct the rule.",
          quote(*pruning.absent_metric)));
    }
    std::string rules;
    for (const std::string& rule : rule_texts(inventory)) {
      rules += (rules.empty() ? "" : ", ") + rule;
    }
    print_line(compose("{} {} ({}), leaving {}. Rules: {}", dry_run_ ? "Would remove" : "Removed",
                       count_text(pruning.removed.size(), "checkpoint"),
                       size_text(total_size(pruning.removed)), kept_,
                       rules.empty() ? "keep all" : rules));
  }

  std::string path_;
  bool dry_run_ = false;
  std::vector<Entry> damaged_;
  std::size_t kept_ = 0;
};

}  // namespace

std::unique_ptr<Command> make_prune() { return std::make_unique<Prune>(); }

}  // namespace waypost::cli
