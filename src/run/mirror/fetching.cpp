#include "run/mirror/fetching.hpp"

#include <algorithm>
#include <functional>

#include "catalog/divergence.hpp"
#include "catalog/selection.hpp"
#include "io/durable.hpp"

namespace waypost {

std::optional<Transfer> to_fetch(Mirror& mirror, const Selector& source) {
  if (named_path(source)) {
    return std::nullopt;
  }
  mirror.local().rescan();
  const std::string place = quote_path(mirror.files().root());
  while (true) {
    const Inventory both = mirror.merged();
    auto entries = candidates_to_resume(both, source);
    const bool none_at_all = entries.empty();
    // The resume that follows will report the damage of those that the folder has.
    std::erase_if(entries, [&](const Entry* entry) {
      return !entry->is_usable() && mirror.local().find(entry->name) != nullptr;
    });
    const Fallback fallback(names_of(entries),
                            [&](std::size_t at) { return entries[at]->integrity.reason(); });
    fallback.require_sound("resume from the mirror " + place,
                           is_latest(source)
                               ? "Restore a copy of one, or choose an empty mirror to start over"
                               : "Restore a copy of one, or name another step");
    if (!fallback.passed_over().empty()) {
      mirror.warn_once(compose("passing over damaged checkpoints in the mirror {}:{}", place,
                               fallback.passed_over()));
    }
    if (const auto& saves = mirror.remote().journal().saves();
        both.entries().empty() && !saves.empty()) {
      mirror.warn_once(compose(
          "starting a new run, although the mirror {} has the history of one up to step {}: all "
          "its checkpoints are gone. Does a lifecycle rule expire them?",
          place, saves.rbegin()->second.record.step));
    } else if (none_at_all &&
               !(mirror.remote().foreign().empty() && mirror.remote().entries().empty())) {
      mirror.warn_once(
          compose("starting a new run, although the mirror {} holds other files", place));
    }
    if (!fallback.chosen()) {
      return std::nullopt;
    }
    const Entry& chosen = *entries[*fallback.chosen()];
    // The resume that follows will report the divergence of those that the folder has.
    if (is_latest(source) && mirror.local().find(both.head()->name) == nullptr) {
      if (const std::string lines = diverged_before(both, Which::Latest, chosen); !lines.empty()) {
        mirror.warn_once(
            compose("passing over checkpoints in the mirror {} that have diverged:{}\n{}", place,
                    lines, kRemedyForDivergence));
      }
    }
    const Entry* own = mirror.local().find(chosen.name);
    if (own == nullptr || !own->is_usable() || !is_same_save(own->record, chosen.record) ||
        (is_latest(source) && own->record.is_slim())) {
      return mirror.transfer_of(chosen);
    }
    if (mirror.verify_here(*own)) {
      return std::nullopt;
    }
  }
}

Path new_download_folder(Mirror& mirror) {
  return scratch_path(mirror.local().folder().path / "mirror", Scratch::Catalog);
}

std::optional<std::string> check(Mirror& mirror, const Transfer& transfer, const Path& download) {
  const Entry* theirs = mirror.remote().find(transfer.name);
  if (theirs == nullptr) {
    return "it is gone";
  }
  const Folder folder{mirror.local().folder().fs, download};
  const auto copy = read_entry(folder, theirs->name, theirs->shape, {});
  Report report = verify_entry(folder, *theirs);
  if (!copy || !is_same_save(copy->record, theirs->record)) {
    report.problems.emplace_back("its record is not the one that was listed");
  }
  mirror.remote().set_integrity(transfer.name, Integrity::from(report));
  return report.ok() ? std::nullopt : std::optional(report.problems.front());
}

void adopt(Mirror& mirror, const Transfer& transfer, const Path& download) {
  const Folder& folder = mirror.local().folder();
  FileSystem& fs = folder.fs;
  for (const std::string& key : transfer.keys) {
    fs.open(download / key, OpenMode::Read)->sync();
  }
  fs.sync_directory((download / transfer.keys.back()).parent_path());
  const Path target = folder.path / transfer.name;
  const MetadataLock lock(folder);
  if (fs.stat(target, Links::Keep)) {
    const Path aside = folder.path / free_name(transfer.name + ".replaced", "-", "",
                                               std::bind_front(&Folder::has_name, &folder));
    fs.rename(target, aside, Overwrite::No);
    warn(compose("{} was damaged or out of date, and the mirror's takes its place; it is now {}",
                 quote_path(target), quote_path(aside)));
  }
  fs.rename(download / transfer.name, target, Overwrite::No);
  fs.sync_directory(folder.path);
  mirror.local().rescan();
  mirror.local().set_integrity(transfer.name, Integrity::sound());
}

}  // namespace waypost
