#include "catalog/catalog.hpp"

#include <algorithm>
#include <cerrno>

#include "catalog/probe.hpp"
#include "catalog/recovery.hpp"
#include "catalog/state/codec.hpp"
#include "catalog/state/manifest.hpp"
#include "io/late_upload.hpp"
#include "io/process.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

std::optional<Settings> stored_settings(const Folder& folder) {
  return decode_settings(checked_json(folder.read(folder.settings()).value_or("")));
}

// Needs no new block on most file systems. A crash may tear the line, and then nothing is retired
// by it. Returns false if even this fails.
bool overwrite_settings(const Folder& folder, std::string json, std::size_t old_size) {
  const std::size_t frame = checksummed_line("").size();
  json.resize(std::max(json.size() + frame, old_size) - frame, ' ');
  try {
    const auto file = folder.fs.open(folder.settings(), OpenMode::Update);
    write_all(*file, 0, bytes_of(checksummed_line(json)), Cache::Use);
    file->sync();
    return true;
  } catch (const IoError&) {
    return false;
  }
}

}  // namespace

Catalog::Catalog(FileSystem& fs, const Path& path, const CatalogOptions& options)
    : options_(options),
      naming_(options.filename),
      folder_{fs, path, std::make_shared<FolderIdentity>()},
      inventory_(folder_, options.scope,
                 Settings{random_id(), options.filename, options.best_link, options.latest_link,
                          options.rules, options.convention}),
      retirer_(inventory_) {
  const auto mirroring =
      options.convention.layout.empty() ? Mirroring::Possible : Mirroring::Impossible;
  make_directories(fs, path);
  const bool proven = probe_before_claiming(folder_, mirroring);
  become_writer();
  if (!proven) {
    probe_as_writer(folder_, mirroring);
  }
  adopt_scan();
  warn_of_late_uploads(fs, path);
}

void Catalog::reacquire() {
  try {
    become_writer();
    adopt_scan();
  } catch (...) {
    release();
    throw;
  }
}

void Catalog::become_writer() {
  const auto stored = options_.convention.layout.empty() && run_id_.empty()
                          ? std::nullopt
                          : stored_settings(folder_);
  if (stored && !run_id_.empty() &&
      stored->run_id != run_id_) {  // Another run has taken its place.
    folder_.refuse_replaced(true);
  }
  // A run and a writer with a convention cannot share a folder, since it stores one set of rules.
  if (stored && stored->convention.layout.empty() && !options_.convention.layout.empty()) {
    fail<UsageError>("{} is the folder of a Waypost run; save to another, such as a subfolder",
                     quote_path(folder_.path));
  }
  make_directories(folder_.fs, folder_.path);
  make_directories(folder_.fs, folder_.state());
  const bool alone = lock_.emplace(folder_).is_enforced();
  const MetadataLock lock(folder_);
  Recovery recovery = recover(lock, inventory_, alone);
  unfinished_ = std::move(recovery.unfinished);
  retirer_.destroy_remains(recovery.leftovers);
  // A writer that was taken for dead can commit no more once its files are gone, but may just have.
  if (lock_->has_replaced_another()) {
    folder_.refresh_listings();
    recover(lock, inventory_, alone);
  }
  retirer_.update_bookkeeping(lock);
}

void Catalog::rescan() {
  inventory_.rescan();
  adopt_scan();
}

void Catalog::store_settings() {
  const std::string json = encode(inventory_.settings());
  const std::string line = checksummed_line(json);
  const auto stored = folder_.read(folder_.settings());
  settings_are_owed_ = false;
  if (checked_json(stored.value_or("")).starts_with(json)) {  // Spaces may follow.
    return;
  }
  try {
    replace_file(folder_.fs, folder_.settings(), text_producer(line), Scratch::Catalog);
  } catch (const IoError& error) {
    if (!means_full_disk(error.code())) {
      throw;
    }
    // The run must open all the same, and `prune` needs the new rules to make room.
    if (!stored || !overwrite_settings(folder_, json, stored->size())) {
      settings_are_owed_ = true;
      warn(
          compose("the disk is too full to store the keep rules in {}; until a save has, give "
                  "'waypost prune' its rules with --keep",
                  quote_path(folder_.path)));
      return;
    }
  }
  if (inventory_.has_damaged_settings()) {
    warn(compose("{} was damaged, and now holds this writer's rules again",
                 quote_path(folder_.settings())));
    inventory_.rescan();
  }
}

// Otherwise `prune` could judge the new checkpoint by the last writer's rules.
void Catalog::store_owed_settings() {
  if (settings_are_owed_) {
    replace_file(folder_.fs, folder_.settings(),
                 text_producer(checksummed_line(encode(inventory_.settings()))), Scratch::Catalog);
    settings_are_owed_ = false;
  }
}

void Catalog::adopt_scan() {
  store_settings();
  const Lock lock(mutex_);
  run_id_ = inventory_.settings().run_id;
  last_commit_ = std::max(last_commit_, inventory_.next_commit() - 1);
}

void Catalog::set_rules(std::vector<KeepRule> rules, std::optional<Best> ranking) {
  Settings settings = inventory_.settings();
  settings.rules = options_.rules = std::move(rules);
  settings.convention.ranking = std::move(ranking);
  inventory_.set_own_settings(settings);
  adopt_scan();
}

void Catalog::avoid_names(std::set<std::string> names) {
  const Lock lock(mutex_);
  avoided_names_ = std::move(names);
}

std::string Catalog::choose_name(const Lock& /*lock*/, const Draft& draft, Collision collision) {
  std::string plain = draft.name.value_or(naming_.name(draft.step, draft.metrics));
  if (plain.empty() || plain.starts_with('.') || plain.find('/') != std::string::npos ||
      plain == options_.best_link || plain == options_.latest_link) {
    fail<UsageError>("{} cannot name a checkpoint: it is hidden, a path, or a link's name",
                     quote(plain));
  }
  std::erase_if(names_in_flight_, [](const auto& each) { return each.second.expired(); });
  if (collision == Collision::Replace && draft.shape != Shape::Directory) {
    return plain;
  }
  const Path place = draft.shape == Shape::Group ? folder_.groups() : folder_.path;
  return naming_.free_variant(plain, [&](const std::string& name) {
    const bool taken = names_in_flight_.contains(name) || avoided_names_.contains(name) ||
                       folder_.fs.stat(place / name, Links::Keep);
    if (taken && collision != Collision::Suffix) {
      throw IoError(EEXIST, folder_.path / name, "would overwrite a checkpoint");
    }
    return taken;
  });
}

Record Catalog::new_record(const Lock& /*lock*/, std::string name, Draft draft) {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return {run_id_,
          std::move(name),
          ++last_commit_,
          std::move(draft.lineage),
          draft.step,
          std::move(draft.metrics),
          now / std::chrono::microseconds(1),
          draft.pinned,
          options_.rules,
          {}};
}

std::shared_ptr<Transaction> Catalog::begin(Draft draft) {
  const Lock lock(mutex_);
  const Shape shape = draft.shape;
  const Collision collision = draft.collision.value_or(options_.collision);
  const std::string name = choose_name(lock, draft, collision);
  auto transaction = std::make_shared<Transaction>(
      folder_, new_record(lock, name, std::move(draft)), shape,
      collision == Collision::Replace ? Overwrite::Yes : Overwrite::No);
  names_in_flight_[name] = transaction;
  return transaction;
}

void Catalog::confirm_being_alone(std::uint64_t commit) {
  if (lock_ && lock_->restore_claim()) {
    folder_.refresh_listings();
    Inventory found(folder_);
    found.rescan();
    if (found.next_commit() > commit && found.settings().run_id == inventory_.settings().run_id) {
      lock_->give_way();
    }
  }
}

Checkpoint Catalog::commit(Transaction& transaction) {
  confirm_being_alone(transaction.record().commit);
  store_owed_settings();
  Entry entry = transaction.publish();
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  entry.duration_s =
      std::max(0.0, Seconds(now - std::chrono::microseconds(entry.record.time_us)).count());
  Checkpoint checkpoint = to_checkpoint(folder_, entry);
  inventory_.add(std::move(entry));
  warn_of_divergence(inventory_);
  if (transaction.dropped_) {
    retirer_.destroy_remains({&*transaction.dropped_, 1});
  }
  return checkpoint;
}

Record Catalog::begin_in_place(Draft draft) {
  const Lock lock(mutex_);
  std::string name = draft.name.value();
  return new_record(lock, std::move(name), std::move(draft));
}

void Catalog::commit_in_place(Record record, Shape shape, Integrity integrity) {
  confirm_being_alone(record.commit);
  store_owed_settings();
  const MetadataLock lock(folder_);
  if (shape == Shape::Group) {
    make_directories(folder_.fs, folder_.groups());
  }
  if (shape != Shape::File) {
    replace_file(folder_.fs, anchor_path(folder_, record.name, shape), manifest_producer(record),
                 Scratch::Catalog);
  }
  Entry entry = committed_entry(folder_, std::move(record), shape, std::move(integrity));
  if (shape == Shape::File) {  // The file has no room for the record, so the journal holds it.
    inventory_.journal().append(lock, {Event::Type::Saved, entry.record, entry.size});
    inventory_.journal().sync(lock);
  }
  inventory_.add(std::move(entry));
}

std::uint64_t Catalog::last_commit() const {
  const Lock lock(mutex_);
  return last_commit_;
}

}  // namespace waypost
