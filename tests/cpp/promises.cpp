// Holds a folder against its ledger. What the rules keep is worked out here, not by the product.
#include <algorithm>
#include <cstring>
#include <set>

#include "foreign/conventions.hpp"
#include "io/durable.hpp"
#include "story.hpp"

namespace waypost {
namespace {

using Tags = std::set<std::size_t>;

void require(bool holds, const char* promise, const std::string& subject = {}) {
  if (!holds) {
    throw BrokenPromise(promise + (subject.empty() ? "" : ": " + subject));
  }
}

// The sound ones that were acknowledged or are there anyway, less those that one of them has
// replaced.
Tags standing(const Ledger& ledger, const Tags& listed) {
  Tags tags;
  std::set<std::string> names;
  for (std::size_t tag = ledger.attempts.size(); tag-- > 0;) {
    const Attempt& each = ledger.attempts[tag];
    const bool promised = (each.acknowledged || each.counted_on) && each.removed == false;
    if ((promised || listed.contains(tag)) && !each.damaged &&
        (each.name.empty() || names.insert(each.name).second)) {
      tags.insert(tag);
    }
  }
  return tags;
}

// The names of the folders that a Trainer began, and that it may have left without a seal.
std::set<std::string> unfinished_folders(const Ledger& ledger) {
  std::set<std::string> names;
  for (const Attempt& each : ledger.attempts) {
    if (!each.acknowledged && !each.trainer_folder.empty()) {
      names.insert(each.trainer_folder);
    }
  }
  return names;
}

std::optional<std::size_t> newest_of(const Tags& tags) {
  return tags.empty() ? std::nullopt : std::optional(*tags.rbegin());
}

// The tag that the program goes on from.
std::optional<std::size_t> resumed(Process& process) {
  const auto& attempts = process.ledger.attempts;
  const std::size_t warned = process.warnings.size();
  std::optional<std::size_t> tag;
  try {
    tag = process.program->resume();
  } catch (const DamagedError&) {
    // One folder without a seal is a first save that was cut off. Several may be a lost run.
    if (unfinished_folders(process.ledger).size() < 2) {
      throw;
    }
  }
  for (std::size_t newer = tag ? *tag + 1 : 0; newer < attempts.size(); ++newer) {
    require(!attempts[newer].damaged || process.warnings.size() > warned ||
                process.setting.kind == Setting::Kind::Compat,
            "a resume says that it passes over damage");
  }
  return tag;
}

class Audit {
 public:
  explicit Audit(Process& process)
      : fs_(process.fs),
        setting_(process.setting),
        ledger_(process.ledger),
        folder_(process.folder) {}

  // What anyone may count on, even before a writer has cleared up.
  void look() {
    const Inventory inventory = scan();
    look_at(inventory);
    for (const Entry& entry : inventory.entries()) {
      check_bytes(inventory, entry);
    }
    // A prune would go by the stored rules.
    if (ledger_.rules_acknowledged && !listed_.empty() && !inventory.has_damaged_settings()) {
      require(inventory.settings().rules == ledger_.rules(), "the folder has the last rules");
    }
    check_old_files();
    check_links(!ledger_.interrupted && !ledger_.failed);
  }

  void recover_and_save(Process& process) {
    const Tags before = listed_;
    if (setting_.kind == Setting::Kind::Run) {  // Its catalog shows what the writer itself knows.
      process.program = start_program(process, Setting::Kind::Catalog);
      process.ledger.settings_damaged = false;
    } else {
      act::open().run(process);
    }
    const Catalog* catalog = process.program->catalog();
    std::optional<Inventory> scanned;
    const auto look_again = [&]() -> const Inventory& {
      const Inventory& inventory = catalog ? catalog->inventory() : scanned.emplace(scan());
      look_at(inventory);
      check_tidy(inventory);
      return inventory;
    };
    look_again();
    require(listed_ == before, "opening neither deletes a checkpoint nor finds a new one");

    for (const std::size_t tag : listed_) {
      process.ledger.attempts[tag].counted_on = true;
    }
    if (setting_.kind != Setting::Kind::Catalog) {
      require(resumed(process) == newest_of(listed_), "a resume gives the newest sound checkpoint");
    }
    act::save(99).run(process);
    const Inventory& inventory = look_again();
    check_bytes(inventory, inventory.entries().back());
  }

 private:
  Inventory scan() const {
    Inventory inventory({fs_, folder_}, is_governed_by);
    if (fs_.stat(folder_, Links::Resolve)) {
      inventory.rescan();
    }
    return inventory;
  }

  static std::size_t tag_of(const Metrics& metrics) {
    return static_cast<std::size_t>(metrics.at("tag"));
  }

  void look_at(const Inventory& inventory) {
    listed_.clear();
    losses_.clear();
    believed_.clear();
    damaged_.clear();
    const bool has_damaged_line = !inventory.journal().damaged_lines().empty();
    require(has_damaged_line == ledger_.journal_damaged.value_or(has_damaged_line),
            "the journal is damaged from a flipped bit until a repair, and never else");
    require(!inventory.has_damaged_settings() || ledger_.settings_damaged != false,
            "the settings are sound once a writer has opened the folder");
    for (const Entry& entry : inventory.entries()) {
      const bool known = entry.record.metrics.contains("tag");
      const std::size_t tag = known ? tag_of(entry.record.metrics) : 0;
      if (entry.status == EntryStatus::Current) {
        believed_.insert(tag);
      }
      if (known && ledger_.attempts.at(tag).damaged) {
        damaged_[entry.name] = tag;
        continue;
      }
      require(entry.status == EntryStatus::Current, "nothing partial is listed",
              entry.name + " " + entry.integrity.reason());
      const Attempt& attempt = ledger_.attempts.at(tag);
      listed_.insert(tag);
      const double loss = losses_[tag] = entry.record.metrics.at("loss");
      require(ledger_.failed || attempt.removed != true, "a removal lasts", entry.name);
      require(entry.pinned == attempt.pinned.value_or(entry.pinned), "a pin lasts", entry.name);
      const bool reported = attempt.late_loss_acknowledged && !attempt.report_damaged;
      require(loss == attempt.late_loss || (loss == attempt.loss && !reported), "late metrics last",
              entry.name);
    }
    const Tags all = standing(ledger_, listed_);
    std::int64_t newer = std::ssize(all);
    for (const std::size_t tag : all) {
      // The report that is damaged had made its checkpoint the best.
      const bool in_doubt = ledger_.attempts[tag].report_damaged && ledger_.journal_damaged == true;
      const bool kept = ledger_.last == 0 || --newer < ledger_.last || in_doubt ||
                        ledger_.attempts[tag].pinned.value_or(false) || tag == best_of(all);
      require(!kept || listed_.contains(tag),
              "an acknowledged checkpoint that the rules keep stays",
              "save " + std::to_string(tag));
    }
    require(std::includes(all.begin(), all.end(), listed_.begin(), listed_.end()),
            "what was replaced does not come back");
    Tags remembered;
    for (const Checkpoint& each : inventory.history()) {
      remembered.insert(tag_of(each.metrics));
    }
    require(ledger_.failed ||
                std::includes(remembered.begin(), remembered.end(), all.begin(), all.end()),
            "the history has the retired checkpoints");
    for (std::size_t tag = 0; tag < ledger_.attempts.size(); ++tag) {
      require(ledger_.failed || ledger_.attempts[tag].removed == false || remembered.contains(tag),
              "the history has the removed checkpoints");
    }
  }

  std::optional<std::size_t> best_of(const Tags& tags) const {
    const auto loss = [&](std::size_t tag) {
      return losses_.contains(tag) ? losses_.at(tag) : ledger_.attempts[tag].loss;
    };
    const auto best = std::min_element(tags.begin(), tags.end(),
                                       [&](auto a, auto b) { return loss(a) < loss(b); });
    return ledger_.best && best != tags.end() ? std::optional(*best) : std::nullopt;
  }

  void check_bytes(const Inventory& inventory, const Entry& entry) const {
    const std::size_t tag = tag_of(entry.record.metrics);
    const Attempt& attempt = ledger_.attempts.at(tag);
    if (attempt.damaged) {
      return;
    }
    std::vector<Path> files;
    for (const Member& member : entry.record.members) {
      files.push_back(member_path(inventory.folder(), entry, member));
      require(!attempt.acknowledged || entry.record.is_slim() ||
                  files.back().filename() == Path(member.name).filename(),
              "other programs find acknowledged files under their names", member.name);
    }
    const bool has_optimizer_file = std::erase(files, folder_ / entry.name / "optimizer.pt") > 0;
    require(files.size() == attempt.members, "a checkpoint has all its members", entry.name);
    const bool whole = files.empty() || setting_.kind == Setting::Kind::Distributed;
    const std::string notes = setting_.kind == Setting::Kind::Trainer
                                  ? trainer_state_of(tag, entry.record.step)
                                  : text_of(tag);
    require(tag_in(fs_, whole ? folder_ / entry.name : files[0]) == tag &&
                (whole || files.size() < 2 || read_file(fs_, files[1]) == notes),
            "files of two saves never mix", entry.name);
    if (ledger_.slim) {
      require(entry.record.is_slim() || !attempt.slim, "a rewrite lasts", entry.name);
      require(!attempt.slim || setting_.kind != Setting::Kind::Trainer ||
                  !fs_.stat(folder_ / entry.name / "optimizer.pt", Links::Keep),
              "the removal of an optimizer's file lasts", entry.name);
      // A folder's manifest turns slim just before what its readers see does.
      const bool is_settled =
          files.empty() || files.back().filename() == entry.record.members.back().name;
      const bool has_moments =
          setting_.kind == Setting::Kind::Trainer
              ? has_optimizer_file && verify_entry(inventory.folder(), entry).ok()
              : Reader(fs_, folder_ / entry.name, Check::Nothing)
                        .root()
                        .as<Dict>()
                        .find("moments") != nullptr;
      require(has_moments != (entry.record.is_slim() && is_settled),
              "a checkpoint is whole or slim, as its record says", entry.name);
      require(!entry.record.is_slim() || (&entry != inventory.latest() && attempt.pinned != true),
              "the newest and the pinned stay whole", entry.name);
    }
  }

  void check_old_files() const {
    for (std::size_t tag = 0; tag < ledger_.attempts.size(); ++tag) {
      const Attempt& each = ledger_.attempts[tag];
      if (each.old_file_synced && listed_.upper_bound(tag) == listed_.end()) {
        require(tag_in(fs_, folder_ / each.old_file) == tag,
                "another program's file stays until there is a newer checkpoint");
      }
    }
  }

  // Each leads to a whole checkpoint; and to the right one, if the work was finished. Until damage
  // is noticed, that may be the damaged one.
  void check_links(bool finished) const {
    if (!setting_.has_links) {
      return;
    }
    const auto check = [&](const std::string& name, const auto& choose) {
      const Path link = folder_ / name;
      const auto info = fs_.stat(link, Links::Keep);
      const bool is_link = info && info->type == FileType::Symlink;
      if (const auto damaged = damaged_.find(is_link ? fs_.read_link(link).native() : "");
          damaged != damaged_.end()) {
        require(!finished || choose(believed_) == damaged->second,
                "a link leaves a checkpoint that is known to be damaged", name);
        return;
      }
      const auto found = info ? std::optional(tag_in(fs_, link)) : std::nullopt;
      require(!finished || found == choose(listed_), "a link leads to its checkpoint", name);
    };
    check(setting_.link("best"), [&](const Tags& tags) { return best_of(tags); });
    check(setting_.link("latest"), [&](const Tags& tags) {
      return setting_.refuses_symlinks ? std::nullopt : newest_of(tags);
    });
  }

  void check_tidy(const Inventory& inventory) const {
    std::set<std::string> expected = unfinished_folders(ledger_);
    expected.insert({".waypost", setting_.link("best"), setting_.link("latest")});
    for (const Attempt& each : ledger_.attempts) {
      if (!each.acknowledged) {
        expected.insert(each.old_file);
      }
    }
    for (const Entry& entry : inventory.entries()) {
      expected.insert(entry.name);
      for (const Member& member : entry.record.members) {
        expected.insert(member.name);
      }
      if (ledger_.slim && setting_.kind == Setting::Kind::Distributed) {
        require(fs_.list(folder_ / entry.name).size() == entry.record.members.size() + 1,
                "a rewrite's leftovers are cleaned up", entry.name);
      }
    }
    for (const std::string& name : fs_.list(folder_)) {
      require(expected.contains(name), "leftovers are cleaned up", name);
    }
    check_no_scratch_in(inventory.folder().state());
    check_links(true);
  }

  void check_no_scratch_in(const Path& folder) const {
    for (const std::string& name : fs_.list(folder)) {
      require(!name.starts_with('.'), "leftovers are cleaned up", name);
      if (fs_.stat(folder / name, Links::Keep).value().type == FileType::Directory) {
        check_no_scratch_in(folder / name);
      }
    }
  }

  FileSystem& fs_;
  const Setting& setting_;
  const Ledger& ledger_;
  const Path& folder_;
  Tags listed_;    // The sound ones.
  Tags believed_;  // The same, with those whose damage has not been noticed.
  std::map<std::string, std::size_t> damaged_;  // Tags by name.
  std::map<std::size_t, double> losses_;
};

void check_plain_file(Process& process) {
  const Path path = process.folder / kPlainFile;
  const auto check = [&] {
    const Tags found = process.fs.stat(path, Links::Keep) ? Tags{tag_in(process.fs, path)} : Tags{};
    require(found == standing(process.ledger, found),
            "the file is the last acknowledged, or newer");
  };
  check();
  act::save(1).run(process);
  check();
  require(process.fs.list(process.folder).size() == 1, "leftovers are cleaned up");
}

}  // namespace

std::size_t tag_in(Reader reader) {
  const std::string name = reader.name();
  const Value loaded = std::move(reader).load();
  const auto found = loaded.at("weights").as<Tensor>().elements<float>();
  const auto tag = static_cast<std::size_t>(found[0]);
  const Value saved = state_of(tag);
  const auto expected = saved.at("weights").as<Tensor>().elements<float>();
  require(found.size() == expected.size() &&
              std::memcmp(found.data(), expected.data(), found.size_bytes()) == 0,
          "a checkpoint loads exactly", name);
  return tag;
}

std::size_t tag_in(FileSystem& fs, const Path& path) {
  return tag_in(Reader(fs, path, Check::WholeFile));
}

void check_resume(Process& process) {
  const auto tag = resumed(process);
  // A save that was never acknowledged may be there all the same.
  require(tag == newest_of(standing(process.ledger, tag ? Tags{*tag} : Tags{})),
          "a resume gives the newest sound checkpoint");
  if (tag && !process.ledger.failed) {
    process.ledger.attempts[*tag].counted_on = true;
  }
}

void check_warnings(Process& process, const Ledger& before) {
  const bool damaged = std::ranges::any_of(before.attempts, &Attempt::damaged);
  const bool unsealed = !unfinished_folders(before).empty();
  for (const std::string& warning : std::exchange(process.warnings, {})) {
    const auto says = [&](const char* text) { return warning.find(text) != std::string::npos; };
    const bool expected = says("journal' is damaged") ? before.journal_damaged != false
                          : says("settings' is damaged") || says("settings' was damaged")
                              ? before.settings_damaged != false
                          : says("ended before it had saved") ? before.interrupted || before.failed
                          : says("shows no sign of life")     ? process.setting.machines.has_value()
                          : says("the first save in")         ? unsealed
                          : says("passing over:")             ? damaged || unsealed
                                                              : damaged && says("damaged");
    require(expected, "there is no warning without a cause", warning);
  }
}

void check_promises(FileSystem& fs, SimulatedDisk& disk, const Setting& setting,
                    const Ledger& ledger) {
  try {
    Ledger continued = ledger;
    Process process(fs, disk, setting, continued);
    if (setting.kind == Setting::Kind::File) {
      check_plain_file(process);
    } else {
      Audit audit(process);
      audit.look();
      audit.recover_and_save(process);
    }
    check_warnings(process, ledger);
  } catch (const Error& error) {
    throw BrokenPromise(std::string("loading, opening and saving work: ") + error.what());
  }
}

}  // namespace waypost
