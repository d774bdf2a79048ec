#include "run/mirror/history.hpp"

#include <algorithm>

#include "catalog/state/pins.hpp"
#include "io/durable.hpp"

namespace waypost {
namespace {

// What the folder's journal must be told to know all that the mirror does.
std::vector<Event> news_from(Mirror& mirror, bool theirs_is_newer) {
  const Journal& ours = mirror.local().journal();
  const Inventory& theirs = mirror.remote();
  std::vector<Event> news;
  for (const auto& [commit, saved] : mirror.saves_to_compare(theirs)) {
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
  const Event* rewind = theirs.rewind();
  if (const auto& own = ours.last_rewind();
      rewind != nullptr && (!own || own->order < rewind->order)) {
    news.push_back(*rewind);
  }
  return news;
}

// An unpin that the mirror once had is noted in the folder, since a pin found there afterwards is
// the newer of the two.
void merge_pins(Mirror& mirror, const MetadataLock& lock, bool ahead) {
  const Folder& folder = mirror.local().folder();
  const Path notes = folder.state() / "unpins-sent";
  const auto pins = read_pins(folder);
  for (const auto& [commit, pinned] : read_pins(mirror.remote().folder())) {
    const Path note = notes / std::to_string(commit);
    const bool noted = folder.fs.stat(note, Links::Keep).has_value();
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

}  // namespace

bool reconcile(Mirror& mirror, bool resuming) {
  const Folder& folder = mirror.local().folder();
  if (mirror.conflicts()) {
    fail<MismatchError>(
        "the mirror {} holds another run than {}, or the two have gone separate ways: it is at "
        "step {}, and the folder at step {}. To go on from the mirror, resume in an empty folder; "
        "to go on from the folder, choose an empty mirror",
        quote_path(mirror.files().root()), quote_path(folder.path),
        mirror.remote().head()->record.step, mirror.local().head()->record.step);
  }
  const bool ahead = mirror.is_ahead();
  if (mirror.remote().head() == nullptr || (ahead && !resuming)) {
    return !ahead;
  }
  const MetadataLock lock(folder);
  mirror.local().refresh();
  const auto news = news_from(mirror, ahead);
  // The folder's journal is about to replace the mirror's, and must not hide that it lost a line.
  if (ahead && mirror.local().journal().damaged_lines().empty()) {
    for (const std::string& line : mirror.remote().journal().damaged_lines()) {
      mirror.local().journal().add_damaged_line(lock, line);
    }
    if (mirror.remote().has_lost_lines()) {
      mirror.local().journal().add_damaged_line(lock, kLostLines);
    }
  }
  mirror.local().journal().append(lock, news);
  if (!news.empty()) {
    mirror.local().journal().sync(lock);
  }
  merge_pins(mirror, lock, ahead);
  mirror.local().refresh();
  for (const BookkeepingDamage& damage : mirror.local().bookkeeping_damage()) {
    mirror.warn_once(damage.text());
  }
  return true;
}

Chores chores(Mirror& mirror) {
  const Folder& here = mirror.local().folder();
  const Folder& there = mirror.remote().folder();
  Chores chores{{}, mirror.leftovers()};
  const auto copy = [&](const Path& from, const Path& to) {
    auto bytes = here.read(from);
    if (bytes && bytes != read_file(mirror.files(), to)) {
      chores.writes.emplace_back(mirror.files().key_of(to), std::move(*bytes));
    }
  };
  if (!mirror.local().has_damaged_settings()) {
    copy(here.settings(), there.settings());
  }
  mirror.journal_copy().add_chores(chores);
  for (const std::string& name : here.list_if_present(here.pins())) {
    copy(here.pins() / name, there.pins() / name);
  }
  for (const std::string& name : there.list_if_present(there.pins())) {
    if (!here.stat(here.pins() / name)) {
      chores.removals.push_back(mirror.files().key_of(there.pins() / name));
    }
  }
  return chores;
}

std::vector<std::int64_t> unreported(Mirror& mirror) {
  std::vector<std::int64_t> steps;
  if (mirror.is_ahead()) {
    return steps;
  }
  // The mirror may keep a checkpoint that the folder has lost, so the journal is asked.
  for (const auto& [commit, saved] : mirror.saves_to_compare(mirror.local())) {
    Metrics theirs;
    mirror.remote().journal().add_late_metrics(saved.record, theirs);
    Metrics both = theirs;
    mirror.local().journal().add_late_metrics(saved.record, both);
    if (!are_same_metrics(both, theirs)) {
      steps.push_back(saved.record.step);
    }
  }
  return steps;
}

}  // namespace waypost
