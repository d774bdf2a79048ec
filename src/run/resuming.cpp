#include "run/resuming.hpp"

#include <algorithm>

#include "catalog/selection.hpp"
#include "foreign/layouts/names.hpp"
#include "foreign/opening.hpp"
#include "format/dcp/metadata.hpp"
#include "format/detect.hpp"
#include "run/files.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// Starting from nothing beside other checkpoint files may not be what was meant.
void warn_of_strangers(const Inventory& inventory) {
  const Folder& folder = inventory.folder();
  std::vector<std::string> names = inventory.foreign();
  for (const Entry& entry : inventory.entries()) {
    names.push_back(entry.name);
  }
  for (const std::string& link :
       {inventory.settings().best_link, inventory.settings().latest_link}) {
    names.push_back(link);
  }
  std::erase_if(names, [&](const std::string& name) {
    return !is_checkpoint_file(folder.fs, folder.path / name) &&
           (name.empty() || !is_dcp_folder(folder.fs, folder.path / name));
  });
  if (!names.empty()) {
    warn(compose(
        "starting a new run in {}, although it holds {}, which this run did not save under that "
        "name; to go on from such a file, pass its path to resume, at this start only, or as init "
        "if it holds only weights",
        quote_path(folder.path), quote_some(names)));
  }
}

// A checkpoint that another program has saved over is no longer the run's.
void warn_of_rewritten(const Inventory& inventory, std::uint64_t resumed_commit) {
  for (const std::string& name : inventory.foreign()) {
    const Event* saved = inventory.journal().last_save_as(name);
    if (saved != nullptr && saved->record.commit > resumed_commit) {
      warn(
          compose("passing over {}, which is newer, but was rewritten by another program; to go on "
                  "from it, pass its path to resume",
                  quote_path(inventory.folder().path / name)));
    }
  }
}

// A checkpoint that was renamed is no longer the run's either.
void warn_of_renamed(const Inventory& inventory, std::uint64_t resumed_commit) {
  for (const Entry& entry : inventory.entries()) {
    const Entry* original = inventory.find(entry.record.name);
    if (entry.status == EntryStatus::Copy && entry.record.run_id == inventory.settings().run_id &&
        entry.record.commit > resumed_commit &&
        (original == nullptr || original->status == EntryStatus::Copy)) {
      warn(
          compose("passing over {}, which is newer, but was saved as {}; to go on from it, pass "
                  "its path to resume",
                  quote_path(inventory.folder().path / entry.name), quote(entry.record.name)));
    }
  }
}

void warn_of_divergence_on_resume(const Inventory& inventory, Which which, const Entry& chosen) {
  const Path path = inventory.folder().path / chosen.name;
  const Event* rewind = inventory.rewind();
  if (chosen.record.has_diverged()) {
    if (rewind == nullptr || rewind->record.lineage.parent != chosen.record.commit) {
      warn(no_good_checkpoint_text(path, chosen.record));
    }
  } else if (const std::string lines = diverged_before(inventory, which, chosen); !lines.empty()) {
    warn(compose("resumed from step {} in {}, passing over checkpoints that have diverged:{}\n{}",
                 chosen.record.step, quote_path(path), lines, kRemedyForDivergence));
  }
}

// A file from elsewhere may have no record, but often has a step.
Checkpoint describe_outsider(const Path& path, Record record, std::uint64_t size_bytes,
                             const Value& root) {
  const auto* entries = root.get_if<Dict>();
  const Value* step = entries == nullptr ? nullptr : entries->find("step");
  if (record.commit == 0 && step != nullptr && step->kind() == Kind::Int) {
    record.step = step->as_int();
  } else if (record.commit == 0 && entries != nullptr) {
    // Whether the loop's steps are those epochs or iterations is not ours to guess.
    const auto counter = std::ranges::find_if(
        layouts::kStepEntries, [&](const char* name) { return entries->find(name) != nullptr; });
    if (counter != layouts::kStepEntries.end()) {
      warn(compose(
          "{} counts by {} and has no int under 'step', so the run goes on from step 0. To keep "
          "the count, load that entry and pass it to save",
          quote_path(path), quote(*counter)));
    }
  }
  return to_checkpoint(path, record, size_bytes, false);
}

}  // namespace

std::optional<Checkpoint> Resumer::resume(const Selector& source, const Restore& restore) {
  const auto path = named_path(source);
  FileSystem& fs = catalog_.folder().fs;
  if (path) {
    await_saves_to(*path);
  }
  if (path && has_type(fs, *path, FileType::Regular)) {
    catch_up();
    return resume_file(*path, restore);
  }
  return resume_by_path(source, [&](const Path& each) {
    Reader reader = open_checkpoint(fs, each, Check::WholeFile);
    restore(reader);
  });
}

std::optional<Checkpoint> Resumer::resume_by_path(const Selector& source, const Visit& visit) {
  catch_up();
  const auto path = named_path(source);
  return path ? resume_named(*path, visit) : resume_own(source, visit);
}

void Resumer::catch_up() {
  const std::uint64_t known = catalog_.last_commit();
  catalog_.rescan();
  if (catalog_.last_commit() >
      known) {  // A mirror had more saves. They count even if this resume fails.
    position_ = Position(catalog_.inventory());
  }
  if (const auto names = catalog_.take_unfinished(); !names.empty()) {
    warn(compose("the last job in {} ended before it had saved {}, so that is passed over",
                 quote_path(catalog_.folder().path), quote_some(names)));
  }
}

Checkpoint Resumer::resume_file(const Path& path, const Restore& restore) {
  const Inventory& inventory = catalog_.inventory();
  FileSystem& fs = inventory.folder().fs;
  // The file is opened once, so that its record and its state match even if a link moves meanwhile.
  const std::shared_ptr<const Source> file = open_source(fs, path);
  Reader reader(file, quote_path(path), Check::WholeFile, &fs, path.parent_path());
  const auto record = embedded_record(*file);
  const Entry* entry = entry_for(inventory, path, record);
  Checkpoint checkpoint =
      entry != nullptr && entry->is_usable()
          ? to_checkpoint(inventory.folder(), *entry)
          : describe_outsider(path, record.value_or(Record()), file->size(), reader.root());
  restore(reader);
  position_.resumed(inventory, entry, checkpoint.step, catalog_.last_commit());
  return checkpoint;
}

Checkpoint Resumer::resume_named(const Path& link, const Visit& visit) {
  const Inventory& inventory = catalog_.inventory();
  FileSystem& fs = inventory.folder().fs;
  // A folder's files are opened one by one, and a link to it may move meanwhile.
  const auto info = fs.stat(link, Links::Keep);
  const Path path =
      info && info->type == FileType::Symlink ? link.parent_path() / fs.read_link(link) : link;
  const auto record = checkpoint_record(fs, path);
  const Entry* entry = entry_for(inventory, path, record);
  Checkpoint checkpoint;
  if (entry != nullptr && entry->is_usable()) {
    checkpoint = to_checkpoint(inventory.folder(), *entry);
  } else {
    const Reader reader = open_checkpoint(fs, path, Check::WhatIsRead);
    std::uint64_t size_bytes = 0;
    for (const Blob& blob : reader.index().blobs) {
      size_bytes += blob.joined || blob.is_whole_file ? 0 : blob.stored_size;
    }
    checkpoint = describe_outsider(path, record.value_or(Record()), size_bytes, reader.root());
  }
  visit(path);
  position_.resumed(inventory, entry, checkpoint.step, catalog_.last_commit());
  return checkpoint;
}

std::optional<Checkpoint> Resumer::resume_own(const Selector& source, const Visit& visit) {
  const Inventory& inventory = catalog_.inventory();
  const Folder& folder = inventory.folder();
  const std::vector<const Entry*> entries = candidates_to_resume(inventory, source);
  if (entries.empty()) {
    warn_of_strangers(inventory);
    return std::nullopt;
  }
  const Fallback fallback(names_of(entries),
                          [&](std::size_t at) { return attempt(*entries[at], visit); });
  fallback.require_sound("resume " + quote_path(folder.path),
                         is_latest(source) ? remedy_for_lost_run(inventory)
                                           : "Restore a copy of one, or name another step");
  const Entry* entry = entries[fallback.chosen().value()];
  const Checkpoint checkpoint = to_checkpoint(folder, *entry);
  position_.resumed(inventory, entry, checkpoint.step, catalog_.last_commit());
  if (is_latest(source)) {
    warn_of_rewritten(inventory, checkpoint.commit);
    warn_of_renamed(inventory, checkpoint.commit);
  }
  if (const auto* which = std::get_if<Which>(&source)) {
    warn_of_divergence_on_resume(inventory, *which, *entry);
  }
  if (!fallback.passed_over().empty()) {
    warn(compose("resumed from step {} in {}, passing over damaged checkpoints:{}", checkpoint.step,
                 quote_path(checkpoint.path), fallback.passed_over()));
  }
  return checkpoint;
}

// Even a checkpoint that was found damaged before gets a new chance, since a read can go wrong too.
std::string Resumer::attempt(const Entry& entry, const Visit& visit) {
  const Folder& folder = catalog_.folder();
  const Path path = folder.path / entry.name;
  try {
    if (entry.record.commit == 0) {  // Opening it may give a better reason than the scan had.
      throw DamagedFile(Reader(folder.fs, path, Check::WholeFile).name(), entry.integrity.reason());
    }
    if (entry.shape == Shape::Directory) {
      if (const auto problem = manifest_problem(folder.fs, path)) {
        throw DamagedFile(quote_path(path), *problem);
      }
    }
    visit(path);
  } catch (const DamagedFile& damage) {
    catalog_.retirer().record_integrity(entry.name, Integrity::damaged(damage.problem()));
    return damage.problem();
  }
  // The ranks read only what they need of a folder, which proves nothing of the rest.
  if (entry.shape == Shape::File ||
      (entry.integrity.is_damaged() && verify_entry(folder, entry).ok())) {
    catalog_.retirer().record_integrity(entry.name, Integrity::sound());
  }
  return "";
}

}  // namespace waypost
