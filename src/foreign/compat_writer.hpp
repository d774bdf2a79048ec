// The writer of a compat class's folder. The class names and fills its checkpoints itself.
#pragma once

#include "catalog/catalog.hpp"
#include "foreign/compat_folder.hpp"
#include "foreign/compat_staging.hpp"
#include "format/torch/writer.hpp"

namespace waypost {

// For one thread at a time, and one save at a time: `begin` or `stage`, fill it, and `commit` or
// `abandon`.
class CompatWriter {
 public:
  CompatWriter(FileSystem& fs, const Path& path, CatalogOptions options);

  Catalog& catalog() { return catalog_; }
  // Becomes the writer again, after the catalog's `release` has let others have the folder.
  void reacquire();
  // As of the last scan, with this writer's changes. Reads no member.
  std::vector<FolderCheckpoint> checkpoints() const;

  using Import = std::pair<Draft, std::vector<std::string>>;
  // Imports each draft's files, oldest first, and then moves the links.
  void import_all(std::span<const Import> imports);

  // From now on the rules see only these, whatever rules they were saved under.
  void confine(std::set<std::string> names);
  bool would_keep(const Metrics& metrics, std::int64_t step) const;

  // With `afresh`, the save abandons all that the convention governs.
  void begin(Draft draft, bool afresh);
  // Throws UsageError unless a save has begun.
  Transaction& transaction();
  // Begins a save that other code writes, to the path that is returned.
  Path stage(Draft draft) { return staged_.emplace(catalog_, std::move(draft)).path(); }
  // Writes a torch file. A checkpoint of one file has no `member`.
  void write(const std::optional<std::string>& member, const Document& document, Feeder* feeder);
  // Durable on return. Then applies the keep rules, and returns the names that went.
  std::vector<std::string> commit();
  void abandon();

 private:
  Catalog catalog_;
  RetentionOptions retention_;
  std::shared_ptr<Transaction> transaction_;
  std::optional<StagedSave> staged_;
};

}  // namespace waypost
