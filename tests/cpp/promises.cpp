// Holds a folder against its ledger. What the rules keep is worked out here, not by the product.
#include <algorithm>
#include <cstring>
#include <set>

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

// Reads every byte.
std::size_t tag_in(FileSystem& fs, const Path& path) {
  const Value loaded = Reader(fs, path, Check::WholeFile).load();
  const auto found = loaded.at("weights").as<Tensor>().elements<float>();
  const auto tag = static_cast<std::size_t>(found[0]);
  const Value saved = state_of(tag);
  const auto expected = saved.at("weights").as<Tensor>().elements<float>();
  require(found.size() == expected.size() &&
              std::memcmp(found.data(), expected.data(), found.size_bytes()) == 0,
          "a checkpoint loads exactly", path);
  return tag;
}

// Those that were acknowledged or are there anyway, less those that one of them has replaced.
Tags standing(const Ledger& ledger, const Tags& listed) {
  Tags tags;
  std::set<std::string> names;
  for (std::size_t tag = ledger.attempts.size(); tag-- > 0;) {
    const Attempt& each = ledger.attempts[tag];
    const bool promised = (each.acknowledged || each.counted_on) && each.removed == false;
    if ((promised || listed.contains(tag)) &&
        (each.name.empty() || names.insert(each.name).second)) {
      tags.insert(tag);
    }
  }
  return tags;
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
    Inventory inventory({fs_, folder_});
    if (fs_.stat(folder_, Follow::Yes)) {
      inventory.rescan();
    }
    look_at(inventory);
    for (const Entry& entry : inventory.entries()) {
      check_bytes(inventory, entry);
    }
    if (ledger_.rules_acknowledged && !listed_.empty()) {  // A prune would go by them.
      require(inventory.settings().rules == ledger_.rules(), "the folder has the last rules");
    }
    check_old_files();
    check_links(!ledger_.interrupted && !ledger_.failed);
  }

  void recover_and_save(Process& process) {
    const Tags before = listed_;
    Catalog& catalog = process.catalog.emplace(fs_, folder_, setting_.options(ledger_));
    look_at(catalog.inventory());
    require(listed_ == before, "opening neither deletes a checkpoint nor finds a new one");
    check_tidy(catalog.inventory());

    for (const std::size_t tag : listed_) {
      process.ledger.attempts[tag].counted_on = true;
    }
    act::save(99).run(process);
    look_at(catalog.inventory());
    check_bytes(catalog.inventory(), catalog.inventory().entries().back());
    check_tidy(catalog.inventory());
  }

 private:
  static std::size_t tag_of(const Metrics& metrics) {
    return static_cast<std::size_t>(metrics.at("tag"));
  }

  void look_at(const Inventory& inventory) {
    listed_.clear();
    losses_.clear();
    for (const Entry& entry : inventory.entries()) {
      require(entry.status == EntryStatus::Current, "nothing partial is listed",
              entry.name + " " + entry.integrity.reason());
      const std::size_t tag = tag_of(entry.record.metrics);
      const Attempt& attempt = ledger_.attempts.at(tag);
      listed_.insert(tag);
      const double loss = losses_[tag] = entry.record.metrics.at("loss");
      require(ledger_.failed || attempt.removed != true, "a removal lasts", entry.name);
      require(entry.pinned == attempt.pinned.value_or(entry.pinned), "a pin lasts", entry.name);
      require(
          loss == attempt.late_loss || (loss == attempt.loss && !attempt.late_loss_acknowledged),
          "late metrics last", entry.name);
    }
    const Tags all = standing(ledger_, listed_);
    std::int64_t newer = std::ssize(all);
    for (const std::size_t tag : all) {
      const bool kept = ledger_.last == 0 || --newer < ledger_.last ||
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
    std::vector<Path> files;
    for (const Member& member : entry.record.members) {
      files.push_back(member_path(inventory.folder(), entry, member));
      require(!attempt.acknowledged || files.back().filename() == member.name,
              "other programs find acknowledged files under their names", member.name);
    }
    require(files.size() == attempt.members, "a checkpoint has all its members", entry.name);
    require(tag_in(fs_, files.empty() ? folder_ / entry.name : files[0]) == tag &&
                (files.size() < 2 || read_file(fs_, files[1]) == text_of(tag)),
            "files of two saves never mix", entry.name);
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

  // Each leads to a whole checkpoint; and to the right one, if the work was finished.
  void check_links(bool finished) const {
    const auto check = [&](const char* name, std::optional<std::size_t> expected) {
      const bool present = fs_.stat(folder_ / name, Follow::No).has_value();
      const auto found = present ? std::optional(tag_in(fs_, folder_ / name)) : std::nullopt;
      require(!finished || found == expected, "a link leads to its checkpoint", name);
    };
    if (setting_.has_links) {
      check("best.pt", best_of(listed_));
      check("latest.pt", listed_.empty() || setting_.refuses_symlinks
                             ? std::nullopt
                             : std::optional(*listed_.rbegin()));
    }
  }

  void check_tidy(const Inventory& inventory) const {
    std::set<std::string> expected = {".waypost", "best.pt", "latest.pt"};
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
      if (fs_.stat(folder / name, Follow::No).value().type == FileType::Directory) {
        check_no_scratch_in(folder / name);
      }
    }
  }

  FileSystem& fs_;
  const Setting& setting_;
  const Ledger& ledger_;
  const Path& folder_;
  Tags listed_;
  std::map<std::size_t, double> losses_;
};

void check_plain_file(Process& process) {
  const Path path = process.folder / kPlainFile;
  const auto check = [&] {
    const Tags found = process.fs.stat(path, Follow::No) ? Tags{tag_in(process.fs, path)} : Tags{};
    require(found == standing(process.ledger, found),
            "the file is the last acknowledged, or newer");
  };
  check();
  act::save(1).run(process);
  check();
  require(process.fs.list(process.folder).size() == 1, "leftovers are cleaned up");
}

}  // namespace

void check_promises(FileSystem& disk, const Setting& setting, Ledger ledger) {
  try {
    Process process(disk, setting, ledger);
    if (setting.kind == Setting::Kind::File) {
      check_plain_file(process);
      return;
    }
    Audit audit(process);
    audit.look();
    audit.recover_and_save(process);
  } catch (const Error& error) {
    throw BrokenPromise(std::string("loading, opening and saving work: ") + error.what());
  }
}

}  // namespace waypost
