// Reading a mirror, and deciding what to send to it and to retire there.
#include "run/mirror/mirror.hpp"

#include <algorithm>
#include <cmath>

#include "catalog/retention/plan.hpp"
#include "catalog/state/codec.hpp"
#include "catalog/state/manifest.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

Path markers_in(const Folder& folder) { return folder.state() / "unsettled"; }

}  // namespace

Mirror::Mirror(FileSystem& fs, const Path& folder, const std::string& label)
    : files_(label),
      local_(Folder{fs, folder, std::make_shared<FolderIdentity>()}),
      remote_(std::make_unique<Inventory>(Folder{files_, label})) {}

void Mirror::serve(const Folder& writer) {
  FolderIdentity& identity = *local_.folder().identity;
  identity.folder = writer.identity->folder;
  identity.locks = writer.identity->locks;
  identity.locked = true;
}

void Mirror::apply(const Findings& findings, Inventory& inventory) {
  for (const Entry& entry : inventory.entries()) {
    const auto found = findings.find(entry.name);
    if (found != findings.end() && found->second.info == entry.info &&
        found->second.member_infos == entry.member_infos && !entry.integrity.is_damaged()) {
      inventory.set_integrity(entry.name, found->second.integrity);
    }
  }
}

void Mirror::note(Findings& findings, Inventory& inventory, const Entry& entry,
                  const Integrity& integrity) {
  std::erase_if(findings, [&](const auto& each) { return inventory.find(each.first) == nullptr; });
  inventory.set_integrity(entry.name, integrity);
  findings[entry.name] = entry;
}

void Mirror::warn_once(const std::string& message) {
  if (warned_.insert(message).second) {
    warn(message);
  }
}

void Mirror::scan_folder() {
  local_.rescan();
  apply(found_here_, local_);
}

std::vector<ListedFiles::Range> Mirror::scan(std::uint64_t margin_bytes) {
  scan_folder();
  auto remote = std::make_unique<Inventory>(remote_->folder(), nullptr, local_.settings());
  remote->rescan();
  auto leftovers = find_leftovers(*remote);
  auto wanted = files_.take_wanted(margin_bytes);
  if (wanted.empty()) {
    apply(found_there_, *remote);
    remote_ = std::move(remote);
    leftovers_ = std::move(leftovers);
    const auto names = files_.list(files_.root());
    names_ = {names.begin(), names.end()};
  }
  return wanted;
}

std::vector<std::string> Mirror::find_leftovers(const Inventory& remote) {
  const Folder& folder = remote.folder();
  std::vector<std::string> keys;
  for (const std::string& name : folder.list_if_present(markers_in(folder))) {
    const Path marker = markers_in(folder) / name;
    const auto record = read_manifest(files_, marker);
    if (record && remote.find(name) == nullptr) {
      for (const Member& member : record->members) {
        keys.push_back(name + "/" + member.name);
      }
    }
    keys.push_back(files_.key_of(marker));
  }
  return keys;
}

Transfer Mirror::transfer_of(const Entry& entry) const {
  const Folder& folder = remote_->folder();
  Transfer transfer{entry.name, entry.record.commit, {}};
  if (entry.shape == Shape::Directory) {
    for (const Member& member : entry.record.members) {
      transfer.keys.push_back(files_.key_of(member_path(folder, entry, member)));
    }
    transfer.marker_key = files_.key_of(markers_in(folder) / entry.name);
    transfer.marker = checksummed_line(encode(entry.record));
  }
  transfer.keys.push_back(files_.key_of(anchor_path(folder, entry.name, entry.shape)));
  return transfer;
}

Chores Mirror::chores() {
  const Folder& here = local_.folder();
  const Folder& there = remote_->folder();
  Chores chores{{}, leftovers_};
  const auto copy = [&](const Path& from, const Path& to) {
    auto bytes = read_file(here.fs, from);
    if (bytes && bytes != read_file(files_, to)) {
      chores.writes.emplace_back(files_.key_of(to), std::move(*bytes));
    }
  };
  if (!local_.has_damaged_settings()) {
    copy(here.settings(), there.settings());
  }
  copy(here.journal(), there.journal());
  for (const std::string& name : here.list_if_present(here.pins())) {
    copy(here.pins() / name, there.pins() / name);
  }
  for (const std::string& name : there.list_if_present(there.pins())) {
    if (!here.fs.stat(here.pins() / name, Follow::No)) {
      chores.removals.push_back(files_.key_of(there.pins() / name));
    }
  }
  return chores;
}

// The run as it would be with the checkpoints of both sides in one folder.
Inventory Mirror::merged() const {
  std::vector<Entry> entries = local_.entries();
  if (!conflicts()) {
    entries.insert(entries.end(), remote_->entries().begin(), remote_->entries().end());
  }
  Inventory both = local_.head() == nullptr && remote_->head() != nullptr ? *remote_ : local_;
  std::vector<std::string> names;
  names.reserve(entries.size());
  for (const Entry& entry : entries) {
    names.push_back(entry.name);
  }
  both.erase(names);
  // Of two with one name the later stays, so a sound one wins over a damaged.
  std::stable_sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) {
    return std::pair(a.record.commit, a.is_usable()) < std::pair(b.record.commit, b.is_usable());
  });
  for (Entry& entry : entries) {
    if (entry.status != EntryStatus::Copy && entry.shape != Shape::Group) {
      both.add(std::move(entry));
    }
  }
  return both;
}

std::vector<Transfer> Mirror::missing() {
  scan_folder();
  const bool conflict = conflicts();
  if (is_ahead() && !conflict) {
    return {};
  }
  const Inventory both = merged();
  const auto unwanted = plan_retention(both).unwanted;
  std::vector<Transfer> transfers;
  for (auto entry = local_.entries().rbegin(); entry != local_.entries().rend(); ++entry) {
    const Entry* judged = both.find(entry->name);
    const Entry* theirs = remote_->find(entry->name);
    const bool same = theirs != nullptr && is_same_save(theirs->record, entry->record);
    if (entry->is_usable() && judged != nullptr && !(same && theirs->is_usable()) &&
        (judged->status == EntryStatus::Current || judged->pinned) &&
        std::find(unwanted.begin(), unwanted.end(), judged) == unwanted.end()) {
      transfers.push_back(transfer_of(*entry));
      transfers.back().blocked = !same && names_.contains(entry->name);
    }
  }
  return transfers;
}

std::vector<std::int64_t> Mirror::unreported() const {
  std::vector<std::int64_t> steps;
  if (is_ahead()) {
    return steps;
  }
  const auto same = [](const auto& a, const auto& b) {
    return a == b || (a.first == b.first && std::isnan(a.second) && std::isnan(b.second));
  };
  // The mirror may keep a checkpoint that the folder has lost, so the journal is asked.
  for (const auto& [commit, saved] : local_.journal().saves()) {
    Metrics theirs;
    remote_->journal().add_late_metrics(saved.record, theirs);
    Metrics both = theirs;
    local_.journal().add_late_metrics(saved.record, both);
    if (!std::ranges::equal(both, theirs, same)) {
      steps.push_back(saved.record.step);
    }
  }
  return steps;
}

bool Mirror::verify_here(const Entry& entry) {
  if (!entry.integrity.is_sound() && !entry.integrity.is_damaged()) {
    const Report report = verify_entry(local_.folder(), entry);
    note(found_here_, local_, entry, Integrity::from(report));
  }
  return entry.integrity.is_sound();
}

bool Mirror::is_fit_to_send(const Transfer& transfer) {
  const Entry* entry = local_.find(transfer.name);
  if (entry != nullptr && !verify_here(*entry)) {
    warn_once(compose("{} is damaged: {}. It is not uploaded",
                      quote_path(local_.folder().path / entry->name), entry->integrity.reason()));
    return false;
  }
  return entry != nullptr;
}

bool Mirror::confirm(const Transfer& transfer) {
  found_there_.erase(transfer.name);  // It may have been a repair.
  remote_ = std::make_unique<Inventory>(remote_->folder(), nullptr, local_.settings());
  remote_->rescan();
  apply(found_there_, *remote_);
  const Entry* theirs = remote_->find(transfer.name);
  if (theirs == nullptr || !theirs->is_usable() || theirs->record.commit != transfer.commit) {
    return false;
  }
  note(found_there_, *remote_, *theirs, Integrity::sound());
  return true;
}

Retirement Mirror::retirement() const {
  if (local_.has_damaged_settings()) {
    return {};
  }
  const RetentionPlan plan = plan_retention(*remote_);
  Retirement retirement;
  if (const Entry* entry = plan.unverified()) {
    retirement.doubted = transfer_of(*entry);
  }
  for (const Entry* entry : plan.retirable()) {
    retirement.unwanted.push_back(transfer_of(*entry));
  }
  return retirement;
}

}  // namespace waypost
