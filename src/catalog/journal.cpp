#include "catalog/journal.hpp"

#include <algorithm>

#include "catalog/codec.hpp"
#include "io/sink.hpp"
#include "io/source.hpp"

namespace waypost {

void Journal::refresh() {
  const FileInfo info = folder_.fs.stat(folder_.journal(), Follow::Yes).value_or(FileInfo());
  if (info.inode != inode_ || info.size < read_bytes_) {
    inode_ = info.inode;
    read_bytes_ = 0;
    name_synced_ = false;
    unsynced_line_.clear();
    saves_.clear();
    commits_by_name_.clear();
    findings_.clear();
    reports_.clear();
  }
  if (info.size == read_bytes_) {
    return;
  }
  const std::string text =
      open_source(folder_.fs, folder_.journal())->read_string(read_bytes_, info.size);
  std::string_view rest = text;
  while (const std::size_t length = rest.find('\n') + 1) {  // A line with no end is left for later.
    std::string_view line = rest.substr(0, length);
    line.remove_prefix(line.rfind('\0') + 1);  // Lines that a failed sync lost leave a hole.
    if (auto event = decode_event(checked_json(line))) {
      take_in(std::move(*event));
    }
    rest.remove_prefix(length);
    read_bytes_ += length;
  }
}

void Journal::take_in(Event event) {
  const std::string name = event.record.name;
  if (event.type == Event::Type::Damaged) {
    findings_[name] = {std::move(event), ++finding_count_};
    return;
  }
  const std::uint64_t commit = event.record.commit;
  if (event.type == Event::Type::Reported) {
    for (const auto& [metric, value] : event.record.metrics) {
      reports_[{commit, event.record.run_id}][metric] = value;
    }
    return;
  }
  commits_by_name_[name] = commit;
  saves_[commit] = std::move(event);
}

void Journal::append(const Event& event) {
  refresh();
  const auto file = folder_.fs.open(folder_.journal(), OpenMode::Update);
  const std::uint64_t end = file->size();
  const std::string torn_line_end = end > read_bytes_ ? "\n" : "";
  std::string line = torn_line_end + checksummed_line(encode(event));
  write_all(*file, end, bytes_of(line), Cache::Use);
  refresh();
  unsynced_line_ = std::move(line);
  unsynced_offset_ = end;
}

void Journal::sync() {
  refresh();  // Forgets the last line if the file was replaced.
  const auto file = folder_.fs.open(folder_.journal(), OpenMode::Update);
  try {
    file->sync();
  } catch (const IoError&) {
    // The line can still be read, so others may be retired on its word. But no later sync would
    // write it, unless it is written again.
    write_all(*file, unsynced_offset_, bytes_of(unsynced_line_), Cache::Use);
    throw;
  }
  unsynced_line_.clear();
  if (!name_synced_) {
    folder_.fs.sync_directory(folder_.state());
    name_synced_ = true;
  }
}

const Event* Journal::last_save_as(const std::string& name) const {
  const auto found = commits_by_name_.find(name);
  return found == commits_by_name_.end() ? nullptr : &saves_.at(found->second);
}

const Journal::Finding* Journal::finding_on(const std::string& name) const {
  const auto found = findings_.find(name);
  return found == findings_.end() ? nullptr : &found->second;
}

void Journal::add_late_metrics(const Record& record, Metrics& metrics) const {
  const auto found =
      reports_.empty() ? reports_.end() : reports_.find({record.commit, record.run_id});
  if (found != reports_.end()) {
    for (const auto& [metric, value] : found->second) {
      metrics[metric] = value;
    }
  }
}

std::uint64_t Journal::last_commit() const {
  return std::max(saves_.empty() ? 0 : saves_.rbegin()->first,
                  reports_.empty() ? 0 : reports_.rbegin()->first.first);
}

}  // namespace waypost
