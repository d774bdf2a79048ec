#include "catalog/catalog.hpp"

#include <algorithm>
#include <cerrno>

#include "catalog/state/codec.hpp"
#include "io/process.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// A run's rules would retire checkpoints that were saved under a convention, or be lost to it.
void refuse_a_run(const Folder& folder) {
  const auto stored =
      decode_settings(checked_json(read_file(folder.fs, folder.settings()).value_or("")));
  if (stored && stored->convention.layout.empty()) {
    fail<UsageError>("{} is the folder of a Waypost run; save to another, such as a subfolder",
                     quote_path(folder.path));
  }
}

Folder created(FileSystem& fs, const Path& path, const CatalogOptions& options) {
  Folder folder{fs, path, std::make_shared<FolderIdentity>()};
  if (!options.convention.layout.empty()) {
    refuse_a_run(folder);
  }
  make_directories(fs, path);
  make_directories(fs, folder.state());
  return folder;
}

}  // namespace

Catalog::Catalog(FileSystem& fs, const Path& path, const CatalogOptions& options)
    : options_(options),
      naming_(options.filename),
      folder_(created(fs, path, options)),
      lock_(std::in_place, folder_),
      inventory_(folder_, Settings{random_id(), options.filename, options.best_link,
                                   options.latest_link, options.rules, options.convention}),
      retirer_(inventory_) {
  retirer_.recover(lock_->is_enforced());
  probe();
  follow_inventory();
}

void Catalog::reacquire() {
  created(folder_.fs, folder_.path, options_);
  const bool enforced = lock_.emplace(folder_).is_enforced();
  try {
    retirer_.recover(enforced);
    follow_inventory();
  } catch (...) {
    release();
    throw;
  }
}

void Catalog::rescan() {
  inventory_.rescan();
  follow_inventory();
}

void Catalog::follow_inventory() {
  store_settings();
  const std::lock_guard lock(mutex_);
  run_id_ = inventory_.settings().run_id;
  last_commit_ = std::max(last_commit_, inventory_.next_commit() - 1);
}

// Finds out now, and not at the first save an hour later, whether a commit can work here.
void Catalog::probe() const {
  const ScratchGuard first(folder_.fs, scratch_path(folder_.path / "probe", Scratch::Catalog));
  const ScratchGuard second(folder_.fs, scratch_path(folder_.path / "probe", Scratch::Catalog));
  try {
    folder_.fs.open(first.path(), OpenMode::Create)->sync();
    folder_.fs.rename(first.path(), second.path(), Overwrite::No);
  } catch (const IoError& error) {
    const bool weak = means_unsupported(error.code()) || error.code() == EXDEV;
    throw IoError(error.code(), folder_.path,
                  weak ? "this folder cannot sync and rename files, so saves could be torn; choose "
                         "one on a local or POSIX network file system, and name this one as its "
                         "mirror"
                       : "cannot write checkpoints to this folder");
  }
}

void Catalog::store_settings() const {
  const std::string line = checksummed_line(encode(inventory_.settings()));
  if (read_file(folder_.fs, folder_.settings()) != line) {
    replace_file(folder_.fs, folder_.settings(), text_producer(line), Scratch::Catalog);
  }
  if (inventory_.has_damaged_settings()) {
    warn(compose("{} was damaged, and now holds this writer's rules again",
                 quote_path(folder_.settings())));
  }
}

std::string Catalog::choose_name(const Draft& draft) {
  const std::string plain = draft.name.value_or(naming_.name(draft.step, draft.metrics));
  if (plain.empty() || plain.starts_with('.') || plain.find('/') != std::string::npos ||
      plain == options_.best_link || plain == options_.latest_link) {
    fail<UsageError>("{} cannot name a checkpoint: it is hidden, a path, or a link's name",
                     quote(plain));
  }
  std::erase_if(names_in_flight_, [](const auto& each) { return each.second.expired(); });
  const auto is_taken = [&](const std::string& name) {
    const Path place = draft.shape == Shape::Group ? folder_.groups() : folder_.path;
    return names_in_flight_.contains(name) || folder_.fs.stat(place / name, Follow::No);
  };
  const Collision collision = draft.collision.value_or(options_.collision);
  const bool replaces = collision == Collision::Replace && draft.shape != Shape::Directory;
  std::string name = plain;
  for (std::size_t nth = 2; !replaces && is_taken(name); ++nth) {
    if (collision != Collision::Suffix) {
      throw IoError(EEXIST, folder_.path / name, "would overwrite a checkpoint");
    }
    name = naming_.with_suffix(plain, nth);
  }
  return name;
}

std::shared_ptr<Transaction> Catalog::begin(Draft draft) {
  const std::lock_guard lock(mutex_);
  Record record;
  record.run_id = run_id_;
  record.name = choose_name(draft);
  record.commit = ++last_commit_;
  record.lineage = std::move(draft.lineage);
  record.step = draft.step;
  record.metrics = std::move(draft.metrics);
  record.time_us =
      std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
  record.pinned = draft.pinned;
  record.rules = options_.rules;
  const Overwrite overwrite = draft.collision.value_or(options_.collision) == Collision::Replace
                                  ? Overwrite::Yes
                                  : Overwrite::No;
  auto transaction =
      std::make_shared<Transaction>(folder_, std::move(record), draft.shape, overwrite);
  names_in_flight_[transaction->record().name] = transaction;
  return transaction;
}

Checkpoint Catalog::commit(Transaction& transaction) {
  Entry entry = transaction.publish();
  Checkpoint checkpoint = to_checkpoint(folder_, entry);
  inventory_.add(std::move(entry));
  retirer_.tidy();
  return checkpoint;
}

std::uint64_t Catalog::last_commit() const {
  const std::lock_guard lock(mutex_);
  return last_commit_;
}

}  // namespace waypost
