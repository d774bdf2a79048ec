// Bringing a mirror's history and checkpoints back into the folder.
#include <algorithm>

#include "catalog/selection.hpp"
#include "catalog/state/locks.hpp"
#include "catalog/state/pins.hpp"
#include "run/mirror/mirror.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// By commit number, retired ones too.
std::map<std::uint64_t, Event> saves_known_to(const Inventory& inventory) {
  auto saves = inventory.journal().saves();
  for (const Entry& entry : inventory.entries()) {
    const auto known = saves.find(entry.record.commit);
    if (entry.status != EntryStatus::Copy && entry.record.commit > 0 &&
        (known == saves.end() || !is_same_save(known->second.record, entry.record))) {
      saves[entry.record.commit] = {Event::Type::Saved, entry.record, entry.size};
    }
  }
  std::erase_if(saves, [&](const auto& each) {
    return each.second.record.run_id != inventory.settings().run_id;
  });
  return saves;
}

// What `ours` must be told to know all that `theirs` does.
std::vector<Event> news_for(const Journal& ours, const Inventory& theirs, bool theirs_is_newer) {
  std::vector<Event> news;
  for (const auto& [commit, saved] : saves_known_to(theirs)) {
    const auto known = ours.saves().find(commit);
    if (known == ours.saves().end() || !is_same_save(known->second.record, saved.record)) {
      news.push_back(saved);
    }
    Event report{Event::Type::Reported, saved.record};
    Metrics& late = report.record.metrics;
    Metrics own;
    late.clear();
    theirs.journal().add_late_metrics(saved.record, late);
    ours.add_late_metrics(saved.record, own);
    std::erase_if(late, [&](const auto& metric) {
      const auto mine = own.find(metric.first);
      return mine != own.end() && (!theirs_is_newer || mine->second == metric.second);
    });
    if (!late.empty()) {
      news.push_back(std::move(report));
    }
  }
  return news;
}

}  // namespace

bool Mirror::is_ahead() const {
  return local_.head() == nullptr ||
         (remote_->head() != nullptr && remote_->next_commit() > local_.next_commit());
}

bool Mirror::conflicts() const {
  if (local_.head() == nullptr || remote_->head() == nullptr) {
    return false;
  }
  const auto ours = saves_known_to(local_);
  const auto theirs = saves_known_to(*remote_);
  return local_.settings().run_id != remote_->settings().run_id ||
         (is_ahead() && !theirs.contains(local_.head()->record.commit)) ||
         std::any_of(ours.begin(), ours.end(), [&](const auto& own) {
           const auto other = theirs.find(own.first);
           return other != theirs.end() && !is_same_save(other->second.record, own.second.record);
         });
}

bool Mirror::reconcile(bool resuming) {
  const Folder& folder = local_.folder();
  if (conflicts()) {
    fail<MismatchError>(
        "the mirror {} holds another run than {}, or the two have gone separate ways: it is at "
        "step {}, and the folder at step {}. To go on from the mirror, resume in an empty folder; "
        "to go on from the folder, choose an empty mirror",
        quote_path(files_.root()), quote_path(folder.path), remote_->head()->record.step,
        local_.head()->record.step);
  }
  const bool ahead = is_ahead();
  if (remote_->head() == nullptr || (ahead && !resuming)) {
    return !ahead;
  }
  const MetadataLock lock(folder);
  local_.refresh();
  const auto news = news_for(local_.journal(), *remote_, ahead);
  // The folder's journal is about to replace the mirror's, and must not hide that it lost a line.
  if (ahead && !remote_->journal().damaged_lines().empty() &&
      local_.journal().damaged_lines().empty()) {
    local_.journal().add_damaged_line(lock);
  }
  local_.journal().append(lock, news);
  if (!news.empty()) {
    local_.journal().sync(lock);
  }
  merge_pins(lock, ahead);
  local_.refresh();
  for (const BookkeepingDamage& damage : local_.bookkeeping_damage()) {
    warn_once(damage.text());
  }
  return true;
}

// An unpin that the mirror once had is noted in the folder, since a pin found there afterwards is
// the newer of the two.
void Mirror::merge_pins(const MetadataLock& lock, bool ahead) {
  const Folder& folder = local_.folder();
  const Path notes = folder.state() / "unpins-sent";
  const auto pins = read_pins(folder);
  for (const auto& [commit, pinned] : read_pins(remote_->folder())) {
    const Path note = notes / std::to_string(commit);
    const bool noted = folder.fs.stat(note, Follow::No).has_value();
    const auto own = pins.find(commit);
    if (own == pins.end() || (own->second != pinned && (ahead || (pinned && noted)))) {
      write_pin(lock, commit, pinned);
    }
    if (!pinned && !noted) {
      make_directories(folder.fs, notes);
      folder.fs.open(note, OpenMode::Update);
      folder.fs.sync_directory(notes);
    } else if (pinned && noted) {
      folder.fs.remove(note);
    }
  }
}

std::optional<Transfer> Mirror::to_fetch(const Selector& source) {
  if (named_path(source)) {
    return std::nullopt;
  }
  scan_folder();
  while (true) {
    const Inventory both = merged();
    const auto entries = candidates(both, source);
    const auto chosen =
        std::find_if(entries.begin(), entries.end(), std::mem_fn(&Entry::is_usable));
    std::string passed_over;
    for (auto entry = entries.begin(); entry != chosen; ++entry) {
      if (local_.find((*entry)->name) == nullptr) {  // The folder's own are for `resume` to report.
        passed_over +=
            compose("\n  {}: {}", printable((*entry)->name), (*entry)->integrity.reason());
      }
    }
    if (chosen == entries.end() && !passed_over.empty()) {
      fail<DamagedError>(
          "cannot resume from the mirror {}, because every checkpoint that could serve is "
          "damaged:{}\nRestore a copy of one, or choose an empty mirror to start over",
          quote_path(files_.root()), passed_over);
    }
    if (!passed_over.empty()) {
      warn_once(compose("passing over damaged checkpoints in the mirror {}:{}",
                        quote_path(files_.root()), passed_over));
    }
    if (const auto& saves = remote_->journal().saves(); both.entries().empty() && !saves.empty()) {
      warn_once(compose(
          "starting a new run, although the mirror {} has the history of one up to step {}: all "
          "its checkpoints are gone. Does a lifecycle rule expire them?",
          quote_path(files_.root()), saves.rbegin()->second.record.step));
    } else if (entries.empty() && !(remote_->foreign().empty() && remote_->entries().empty())) {
      warn_once(compose("starting a new run, although the mirror {} holds other files",
                        quote_path(files_.root())));
    }
    if (chosen == entries.end()) {
      return std::nullopt;
    }
    const Entry* own = local_.find((*chosen)->name);
    if (own == nullptr || !own->is_usable() || !is_same_save(own->record, (*chosen)->record)) {
      return transfer_of(**chosen);
    }
    if (verify_here(*own)) {
      return std::nullopt;
    }
  }
}

Path Mirror::new_staging() const {
  return scratch_path(local_.folder().path / "mirror", Scratch::Catalog);
}

std::optional<std::string> Mirror::check(const Transfer& transfer, const Path& staging) {
  const Entry* theirs = remote_->find(transfer.name);
  if (theirs == nullptr) {
    return "it is gone";
  }
  const Folder folder{local_.folder().fs, staging};
  const auto copy = read_entry(folder, theirs->name, theirs->shape, {});
  Report report = verify_entry(folder, *theirs);
  if (!copy || !is_same_save(copy->record, theirs->record)) {
    report.problems.emplace_back("its record is not the one that was listed");
  }
  note(found_there_, *remote_, *theirs, Integrity::from(report));
  return report.ok() ? std::nullopt : std::optional(report.problems.front());
}

void Mirror::adopt(const Transfer& transfer, const Path& staging) {
  const Folder& folder = local_.folder();
  FileSystem& fs = folder.fs;
  for (const std::string& key : transfer.keys) {
    fs.open(staging / key, OpenMode::Read)->sync();
  }
  fs.sync_directory((staging / transfer.keys.back()).parent_path());
  const Path target = folder.path / transfer.name;
  const MetadataLock lock(folder);
  if (fs.stat(target, Follow::No)) {
    Path aside = target.native() + ".replaced";
    for (int nth = 2; fs.stat(aside, Follow::No); ++nth) {
      aside = compose("{}.replaced-{}", target.native(), nth);
    }
    fs.rename(target, aside, Overwrite::No);
    warn(compose("{} was damaged or out of date, and the mirror's takes its place; it is now {}",
                 quote_path(target), quote_path(aside)));
  }
  fs.rename(staging / transfer.name, target, Overwrite::No);
  fs.sync_directory(folder.path);
  local_.rescan();
  if (const Entry* entry = local_.find(transfer.name)) {
    note(found_here_, local_, *entry, Integrity::sound());
  }
}

}  // namespace waypost
