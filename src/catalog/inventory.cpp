#include "catalog/inventory.hpp"

#include <algorithm>
#include <array>
#include <unordered_set>

#include "catalog/retention/ranking.hpp"
#include "catalog/retention/rules.hpp"
#include "catalog/scanning.hpp"
#include "catalog/state/codec.hpp"
#include "catalog/state/pins.hpp"
#include "io/durable.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

bool is_under_own_name(const Entry& entry) {
  return entry.record.commit > 0 && entry.record.name == entry.name;
}

bool lacks_last_save(const FolderContents& found, const Journal& journal) {
  return !journal.saves().empty() && std::ranges::none_of(found.entries, [&](const Entry& entry) {
    return entry.record.commit >= journal.saves().rbegin()->first;
  });
}

}  // namespace

Inventory::Inventory(Folder folder, Scope scope, std::optional<Settings> settings)
    : folder_(std::move(folder)),
      scope_(scope),
      own_settings_(std::move(settings)),
      journal_(std::make_shared<Journal>(
          folder_, own_settings_ ? Journal::Role::Writer : Journal::Role::Visitor)) {}

void Inventory::rescan() {
  folder_.check_identity();
  journal_->refresh();
  const auto line = folder_.read(folder_.settings());
  const auto stored = decode_settings(checked_json(line.value_or("")));
  Settings settings = own_settings_.value_or(stored.value_or(Settings()));
  if (stored) {
    settings.run_id = stored->run_id;
  } else if (line && !journal_->saves().empty()) {
    settings.run_id = journal_->saves().rbegin()->second.record.run_id;
  }
  // Nothing changes until the scan has worked, since the rules must never see half a list.
  FolderContents found = scan_contents(folder_, settings, *journal_, entries_);
  if (folder_.mount().caches_listings && lacks_last_save(found, *journal_)) {
    folder_
        .refresh_listings();  // An old listing may name only checkpoints that are retired by now.
    found = scan_contents(folder_, settings, *journal_, entries_);
  }
  entries_ = std::move(found.entries);
  foreign_ = std::move(found.foreign);
  earlier_links_ = std::move(found.earlier_links);
  settings_ = std::move(settings);
  settings_damaged_ = line && !stored;
  adopt_run_id();
  if (settings_.filename.empty() && head() != nullptr) {  // The settings were lost.
    settings_.rules = head()->record.rules;
  }
  journal_->refresh();
  lost_lines_ = line && lacks_old_saves();  // A copy without `.waypost` is known to lack them.
  refresh();
}

// A crash can cost the journal its last two saves, and no more.
bool Inventory::lacks_old_saves() const {
  bool old = false;
  bool unscored = false;
  for (const Entry& entry : entries_) {
    if (is_under_own_name(entry) && entry.record.run_id == settings_.run_id &&
        !entry.integrity.is_damaged() && !journal_->saves().contains(entry.record.commit)) {
      old = old || entry.record.commit + 1 < head()->record.commit;
      unscored = unscored || find_absent_metric(std::array{&entry}, settings_.rules);
    }
  }
  return old && unscored && journal_->damaged_lines().empty();
}

// Checkpoints that were copied into an empty folder bring their run with them.
void Inventory::adopt_run_id() {
  const Entry* newest = nullptr;
  for (const Entry& entry : entries_) {
    if (!is_under_own_name(entry)) {
      continue;
    }
    if (entry.record.run_id == settings_.run_id) {
      return;
    }
    if (newest == nullptr || entry.record.time_us > newest->record.time_us) {
      newest = &entry;
    }
  }
  if (newest != nullptr) {
    settings_.run_id = newest->record.run_id;
  }
}

void Inventory::refresh() {
  journal_->refresh();
  pins_ = read_pins(folder_);
  classify();
}

// What another process found after this one last checked is the better knowledge: bytes can rot
// with no change that a scan would see.
void Inventory::apply_finding(Entry& entry) const {
  const Journal::Finding* finding = journal_->finding_on(entry.name);
  if (finding == nullptr || finding->number <= entry.findings_seen ||
      finding->event.size != entry.info.size || finding->event.modified_ns != entry.modified_ns()) {
    return;
  }
  if (!finding->event.problem.empty()) {
    entry.integrity = Integrity::damaged(finding->event.problem);
  } else if (entry.findings_seen > 0 && entry.integrity.is_damaged()) {
    entry.integrity = {};  // The earlier finding is withdrawn. What the scan itself saw never is.
  }
  entry.findings_seen = finding->number;
}

// A damaged line may have been a report on any checkpoint that there was by then, which matters to
// a Best rule. It may also have been all that gave an imported file its place and its pin.
void Inventory::mark_doubts() {
  lost_lines_ = lost_lines_ && lacks_old_saves();
  const std::size_t damaged_lines = journal_->damaged_lines().size() + (lost_lines_ ? 1 : 0);
  if (damaged_lines > std::exchange(damaged_lines_, damaged_lines)) {
    last_commit_in_doubt_ = next_commit() - 1;
  }
  const bool ranks = std::ranges::any_of(
      rules(), [](const KeepRule& rule) { return std::holds_alternative<Best>(rule); });
  for (Entry& entry : entries_) {
    entry.in_doubt =
        (settings_damaged_ && !own_settings_) ||
        (damaged_lines > 0 &&
         (entry.record.is_imported() || (ranks && entry.record.commit <= last_commit_in_doubt_)));
  }
}

std::string BookkeepingDamage::text() const {
  return compose("{} is damaged: {}", quote_path(file), problem);
}

std::vector<BookkeepingDamage> Inventory::bookkeeping_damage() const {
  std::vector<BookkeepingDamage> damage;
  if (settings_damaged_ && !own_settings_) {
    damage.push_back(
        {folder_.settings(),
         "the keep rules cannot be read, so nothing is retired by them. Start the program that "
         "saves here again, which stores its rules"});
  }
  if (const auto lines = journal_->damaged_lines(); !lines.empty() || lost_lines_) {
    // The path of a run behind a URL is that URL, which the command does not take.
    const std::string remedy =
        folder_.path.is_absolute()
            ? "Report them again, for those in a mirror too, and then run: waypost repair " +
                  quote_argument(folder_.path)
            : "Resume the run with this mirror, report them again, run 'waypost repair' on the "
              "run's folder, and then close the run";
    damage.push_back(
        {folder_.journal(),
         compose("{}. Late metrics may be lost, so the best may be wrong, and no checkpoint that "
                 "could depend on them is retired. {}",
                 lost_lines_
                     ? kLostLines
                     : compose("{} cannot be read, starting with {}",
                               lines.size() == 1 ? "1 line" : compose("{} lines", lines.size()),
                               quote(lines.front())),
                 remedy)});
  }
  return damage;
}

void Inventory::classify() {
  mark_doubts();
  const Lineage line = lineage();
  for (Entry& entry : entries_) {
    const Record& record = entry.record;
    journal_->add_late_metrics(record, entry.record.metrics);
    apply_finding(entry);
    const auto pin = pins_.find(record.commit);
    entry.pinned = pin == pins_.end() ? record.pinned : pin->second;
    const bool copy = record.commit > 0 && (entry.lacks_manifest || record.name != entry.name ||
                                            record.run_id != settings_.run_id);
    entry.status = copy                           ? EntryStatus::Copy
                   : entry.integrity.is_damaged() ? EntryStatus::Damaged
                   : line.abandons(record.commit) ? EntryStatus::Abandoned
                                                  : EntryStatus::Current;
  }
}

const Entry* Inventory::find(std::string_view name) const {
  const auto found = std::find_if(entries_.rbegin(), entries_.rend(),
                                  [&](const Entry& entry) { return entry.name == name; });
  return found == entries_.rend() ? nullptr : &*found;
}

std::vector<const Entry*> Inventory::current() const {
  std::vector<const Entry*> chosen;
  chosen.reserve(entries_.size());
  for (const Entry& entry : entries_) {
    if (entry.status == EntryStatus::Current) {
      chosen.push_back(&entry);
    }
  }
  return chosen;
}

bool Inventory::governs(const Entry& entry) const {
  return settings_.convention.layout.empty() ||
         (scope_ != nullptr && scope_(settings_.convention, entry));
}

std::vector<const Entry*> Inventory::governed() const {
  auto entries = current();
  std::erase_if(entries, [&](const Entry* entry) { return !governs(*entry); });
  return entries;
}

const Entry* Inventory::head() const {
  const auto found = std::find_if(entries_.rbegin(), entries_.rend(), [&](const Entry& entry) {
    return is_under_own_name(entry) && entry.record.run_id == settings_.run_id;
  });
  return found == entries_.rend() ? nullptr : &*found;
}

const Event* Inventory::rewind() const {
  const auto& last = journal_->last_rewind();
  const Entry* newest = last ? head() : nullptr;
  return newest != nullptr && last->record.run_id == settings_.run_id &&
                 newest->record.commit <= last->record.commit
             ? &*last
             : nullptr;
}

Lineage Inventory::lineage() const {
  if (const Event* rewound = rewind()) {
    return rewound->record.lineage;
  }
  const Entry* newest = head();
  return newest == nullptr ? Lineage()
                           : Lineage{newest->record.commit, newest->record.lineage.abandoned};
}

const Entry* Inventory::latest() const {
  for (const EntryStatus wanted : {EntryStatus::Current, EntryStatus::Abandoned}) {
    const auto found = std::find_if(entries_.rbegin(), entries_.rend(),
                                    [&](const Entry& entry) { return entry.status == wanted; });
    if (found != entries_.rend()) {
      return &*found;
    }
  }
  return nullptr;
}

std::optional<Best> Inventory::ranking_rule() const {
  const auto first_best = [](const std::vector<KeepRule>& rules) -> std::optional<Best> {
    for (const KeepRule& rule : rules) {
      if (const auto* best = std::get_if<Best>(&rule)) {
        return *best;
      }
    }
    return std::nullopt;
  };
  auto rule =
      settings_.convention.ranking ? settings_.convention.ranking : first_best(settings_.rules);
  for (auto entry = entries_.rbegin(); !rule && entry != entries_.rend(); ++entry) {
    rule = entry->is_usable() ? first_best(entry->record.rules) : std::nullopt;
  }
  return rule;
}

std::vector<const Entry*> Inventory::ranked() const {
  const auto rule = ranking_rule();
  return rule ? rank_past_divergence(current(), *rule, settings_.convention)
              : std::vector<const Entry*>();
}

const Entry* Inventory::best() const {
  const auto entries = ranked();
  return entries.empty() ? nullptr : entries.front();
}

std::vector<Checkpoint> Inventory::history() const {
  std::vector<std::uint64_t> commits;
  commits.reserve(journal_->saves().size());
  for (const auto& [commit, saved] : journal_->saves()) {
    commits.push_back(commit);
  }
  return history_among(commits, [](const Record& /*record*/) { return true; });
}

std::vector<Checkpoint> Inventory::history_at(std::int64_t step) const {
  return history_among(journal_->commits_at(step),
                       [&](const Record& record) { return record.step == step; });
}

std::vector<Checkpoint> Inventory::history_named(const std::string& name) const {
  return history_among(journal_->commits_named(name),
                       [&](const Record& record) { return record.name == name; });
}

std::vector<Checkpoint> Inventory::history_among(
    std::span<const std::uint64_t> commits,
    const std::function<bool(const Record&)>& wanted) const {
  std::map<std::uint64_t, Checkpoint> by_commit;
  for (const std::uint64_t commit : commits) {
    const Event& saved = journal_->saves().at(commit);
    if (saved.record.run_id == settings_.run_id && wanted(saved.record)) {
      Checkpoint& each = by_commit[commit] =
          to_checkpoint(folder_.path / saved.record.name, saved.record, saved.size, false);
      journal_->add_late_metrics(saved.record, each.metrics);
    }
  }
  for (const Entry& entry : entries_) {
    if (entry.is_usable() && wanted(entry.record)) {
      by_commit[entry.record.commit] = to_checkpoint(folder_, entry);
    }
  }
  std::vector<Checkpoint> history;
  history.reserve(by_commit.size());
  for (auto& [commit, checkpoint] : by_commit) {
    history.push_back(std::move(checkpoint));
  }
  return history;
}

bool Inventory::has_stray_pin() const {
  return std::ranges::any_of(pins_, [&](const auto& pin) {
    const auto has_it = [&](const Entry& entry) { return entry.record.commit == pin.first; };
    return pin.second && !journal_->saves().contains(pin.first) &&
           std::ranges::none_of(entries_, has_it);
  });
}

std::uint64_t Inventory::next_commit() const {
  std::uint64_t last = journal_->last_commit();
  last = std::max(last, pins_.empty() ? 0 : pins_.rbegin()->first);
  for (const Entry& entry : entries_) {
    last = std::max(last, entry.record.run_id == settings_.run_id ? entry.record.commit : 0);
  }
  return last + 1;
}

bool Inventory::is_unchanged(const Entry& entry) const {
  revalidate_members(folder_, entry);
  return folder_.stat(anchor_path(folder_, entry.name, entry.shape)) == entry.info &&
         stat_members(folder_, entry) == entry.member_infos;
}

void Inventory::add(Entry entry) {
  if (const Entry* replaced = find(entry.name)) {
    entries_.erase(entries_.begin() + (replaced - entries_.data()));
  }
  entry.findings_seen = journal_->finding_count();
  entries_.push_back(std::move(entry));
  classify();
}

void Inventory::replace(Entry entry) {
  auto* old = const_cast<Entry*>(find(entry.name));
  if (old != nullptr && old->record.commit == entry.record.commit) {
    entry.findings_seen = journal_->finding_count();
    *old = std::move(entry);
    classify();
  }
}

void Inventory::erase(const std::vector<std::string>& names) {
  const std::unordered_set<std::string_view> gone(names.begin(), names.end());
  std::erase_if(entries_, [&](const Entry& entry) { return gone.contains(entry.name); });
}

void Inventory::set_integrity(const std::string& name, Integrity integrity) {
  if (auto* entry = const_cast<Entry*>(find(name))) {
    entry->integrity = std::move(integrity);
    entry->findings_seen = journal_->finding_count();
    classify();
  }
}

}  // namespace waypost
