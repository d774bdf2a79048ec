#include "foreign/compat_writer.hpp"

#include "catalog/lineage.hpp"
#include "catalog/state/codec.hpp"
#include "foreign/compat_rewritten.hpp"
#include "foreign/conventions.hpp"
#include "foreign/import_files.hpp"
#include "io/parallel_write.hpp"

namespace waypost {
namespace {

CatalogOptions with_scope(CatalogOptions options) {
  options.scope = is_governed_by;
  return options;
}

}  // namespace

CompatWriter::CompatWriter(FileSystem& fs, const Path& path, CatalogOptions options)
    : catalog_(fs, absolute_path(path), with_scope(std::move(options))) {
  record_rewritten_groups(catalog_);
}

void CompatWriter::reacquire() {
  catalog_.reacquire();
  record_rewritten_groups(catalog_);
}

std::vector<FolderCheckpoint> CompatWriter::checkpoints() const {
  const Inventory& inventory = catalog_.inventory();
  return list_compat_folder(inventory, inventory.settings().convention, Members::Trust).checkpoints;
}

void CompatWriter::import_all(std::span<const Import> imports) {
  for (auto [draft, files] : imports) {
    draft.lineage = lineage_after(catalog_.inventory());
    import_files(catalog_, std::move(draft), files);
  }
  if (!imports.empty()) {
    catalog_.retirer().update_bookkeeping(MetadataLock(catalog_.folder()));
  }
}

void CompatWriter::confine(std::set<std::string> names) {
  retention_ = {RetentionOptions::Reach::AnyRules, [names = std::move(names)](const Entry& entry) {
                  return names.contains(entry.name);
                }};
}

bool CompatWriter::would_keep(const Metrics& metrics, std::int64_t step) const {
  Record record;
  record.step = step;
  record.metrics = metrics;
  return waypost::would_keep(catalog_.inventory(), retention_, std::move(record));
}

void CompatWriter::begin(Draft draft, bool afresh) {
  const Inventory& inventory = catalog_.inventory();
  draft.lineage = afresh
                      ? lineage_after(inventory, std::bind_front(&Inventory::governs, &inventory))
                      : lineage_after(inventory);
  transaction_ = catalog_.begin(std::move(draft));
}

Transaction& CompatWriter::transaction() {
  if (!transaction_) {
    throw UsageError("this transaction has ended");
  }
  return *transaction_;
}

void CompatWriter::write(const std::optional<std::string>& member, const Document& document,
                         Feeder* feeder) {
  Plan plan = plan_torch_file(document, member ? "" : encode(transaction().record()));
  const Producer produce = [&](Sink& sink) { stream(plan, sink, feeder); };
  member ? transaction().write(*member, produce) : transaction().write(produce);
}

std::vector<std::string> CompatWriter::commit() {
  if (staged_) {
    staged_->commit();
  } else {
    catalog_.commit(transaction());
  }
  abandon();
  return catalog_.retirer().apply_retention(retention_);
}

void CompatWriter::abandon() {
  transaction_.reset();
  staged_.reset();
}

}  // namespace waypost
