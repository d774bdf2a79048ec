#include "run/mirror/mirror.hpp"

#include <algorithm>

#include "catalog/state/codec.hpp"
#include "catalog/state/manifest.hpp"

namespace waypost {
namespace {

Path markers_in(const Folder& folder) { return folder.state() / "unsettled"; }

}  // namespace

Mirror::Mirror(FileSystem& fs, const Path& folder, const std::string& label)
    : files_(label),
      local_(Folder{fs, folder, std::make_shared<FolderIdentity>()}),
      remote_(std::make_unique<Inventory>(Folder{files_, label}, nullptr, Settings())),
      journal_copy_(local_.folder(), files_) {}

void Mirror::serve(const Folder& writer) {
  FolderIdentity& identity = *local_.folder().identity;
  identity.folder = writer.identity->folder;
  identity.locks = writer.identity->locks;
  identity.holder = writer.identity->holder;
  identity.is_named = writer.identity->is_named.load();
  identity.locked = true;
  writer_.emplace(writer);
}

std::vector<ListedFiles::Range> Mirror::scan(std::uint64_t margin_bytes) {
  if (writer_) {  // A writer that another has replaced must leave the mirror to that one.
    writer_->check_identity();
  }
  local_.rescan();
  if (!journal_copy_.is_downloaded()) {  // The journal must never read bytes that are lacking.
    return files_.take_wanted(margin_bytes);
  }
  // A copy is scanned, since what it makes of bytes that are still lacking must be thrown away.
  auto remote = std::make_unique<Inventory>(*remote_);
  remote->set_own_settings(local_.settings());
  remote->rescan();
  auto leftovers = find_leftovers(*remote);
  auto wanted = files_.take_wanted(margin_bytes);
  if (wanted.empty()) {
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
  for (const Entry& entry : remote.entries()) {
    for (const Path& file : superseded_files(folder, entry)) {
      keys.push_back(files_.key_of(file));
    }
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

bool Mirror::is_ahead() const {
  return local_.head() == nullptr ||
         (remote_->head() != nullptr && remote_->next_commit() > local_.next_commit());
}

std::map<std::uint64_t, Event> Mirror::saves_to_compare(const Inventory& side) {
  std::map<std::uint64_t, Event> saves;
  const auto add_from_journal = [&](std::uint64_t commit) {
    if (const auto found = side.journal().saves().find(commit);
        found != side.journal().saves().end()) {
      saves.insert(*found);
    }
  };
  std::ranges::for_each(differences_.between(local_.journal(), remote_->journal()),
                        add_from_journal);
  for (const Inventory* each : {&local_, remote_.get()}) {
    for (const Entry& entry : each->entries()) {
      add_from_journal(entry.record.commit);
    }
  }
  for (const Entry& entry : side.entries()) {
    const auto known = saves.find(entry.record.commit);
    if (entry.is_own() &&
        (known == saves.end() || !is_same_save(known->second.record, entry.record))) {
      saves[entry.record.commit] = {Event::Type::Saved, entry.record, entry.size};
    }
  }
  std::erase_if(
      saves, [&](const auto& each) { return each.second.record.run_id != side.settings().run_id; });
  return saves;
}

bool Mirror::conflicts() {
  if (local_.head() == nullptr || remote_->head() == nullptr) {
    return false;
  }
  const auto ours = saves_to_compare(local_);
  const auto theirs = saves_to_compare(*remote_);
  return local_.settings().run_id != remote_->settings().run_id ||
         (is_ahead() && !theirs.contains(local_.head()->record.commit)) ||
         std::any_of(ours.begin(), ours.end(), [&](const auto& own) {
           const auto other = theirs.find(own.first);
           return other != theirs.end() && !is_same_save(other->second.record, own.second.record);
         });
}

Inventory Mirror::merged() {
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
  // Of two with one name the later stays, so a sound one wins over a damaged, and a whole over a
  // slim.
  std::stable_sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) {
    return std::tuple(a.record.commit, a.is_usable(), !a.record.is_slim()) <
           std::tuple(b.record.commit, b.is_usable(), !b.record.is_slim());
  });
  for (Entry& entry : entries) {
    if (entry.status != EntryStatus::Copy && entry.shape != Shape::Group) {
      both.add(std::move(entry));
    }
  }
  return both;
}

bool Mirror::verify_here(const Entry& entry) {
  if (!entry.integrity.is_sound() && !entry.integrity.is_damaged()) {
    local_.set_integrity(entry.name, Integrity::from(verify_entry(local_.folder(), entry)));
  }
  return entry.integrity.is_sound();
}

}  // namespace waypost
