#include "catalog/state/journal.hpp"

#include <algorithm>

#include "catalog/state/codec.hpp"
#include "io/durable.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

constexpr std::size_t kLongLine = 1024;

// Whether a crash can have left this of the last line: its end, after zeros or stale bytes.
bool has_lost_its_start(std::string_view line) {
  const auto is_stale = [](char byte) { return byte < ' ' || byte > '~'; };
  return line.starts_with('\0') || (line.size() > 1 && is_stale(line[0]) && is_stale(line[1]));
}

}  // namespace

void Journal::refresh() {
  const FileInfo info = folder_.fs.stat(folder_.journal(), Links::Resolve).value_or(FileInfo());
  if (info.inode == read_.inode && info.size >= read_.settled_bytes) {
    const std::size_t damaged = read_.damaged.size();
    read_lines(info.size);
    // A new damaged line may only mean that the file was edited, and its lines have moved.
    if (read_.damaged.size() <= damaged) {
      return;
    }
  }
  read_ = {info.inode};
  read_lines(info.size);
}

void Journal::read_lines(std::uint64_t size_bytes) {
  const std::string text = size_bytes == read_.settled_bytes
                               ? ""
                               : open_source(folder_.fs, folder_.journal())
                                     ->read_string(read_.settled_bytes, size_bytes);
  read_.has_tail = false;
  read_.damaged.erase(read_.settled_bytes);
  for (std::string_view rest = text; !rest.empty();) {
    std::string_view body = rest.substr(0, rest.find('\n'));
    const bool ended = body.size() < rest.size();
    const bool last = body.size() + 1 >= rest.size();
    // A crash tears one line. Zeros that go on for longer have covered others.
    const bool may_be_torn = last && body.size() <= std::max(kLongLine, 2 * read_.longest_line);
    if (may_be_torn && !ended) {
      body = body.substr(0, body.find_last_not_of('\0') + 1);
    }
    std::string line = std::string(body) + '\n';
    // Zeros that cover a line's end join it to the next, which can still be read.
    const std::size_t start = line.rfind('\0') + 1;
    auto event = decode_event(checked_json(std::string_view(line).substr(start)));
    // Release 0.1 left a line that was cut short where it was, and wrote on after it.
    const bool torn = !event && (is_cut_short(body) || (may_be_torn && has_lost_its_start(body)));
    if (!torn && (!event || start > 0)) {
      read_.damaged[read_.settled_bytes] = body;
    }
    if (event) {
      add(std::move(*event));
      read_.longest_line = std::max(read_.longest_line, line.size() - start);
    }
    if (last && (torn || !ended)) {  // It may be being written, so read it again.
      read_.has_tail = true;
      read_.tail_to_keep = torn ? "" : line;
      return;
    }
    rest.remove_prefix(line.size());
    read_.settled_bytes += line.size();
    read_.last_line = std::move(line);
  }
}

void Journal::add(Event event) {
  const std::string name = event.record.name;
  const std::uint64_t commit = event.record.commit;
  if (event.type == Event::Type::Damaged) {
    read_.findings[name] = {std::move(event), ++finding_count_};
  } else if (event.type == Event::Type::Reported) {
    for (const auto& [metric, value] : event.record.metrics) {
      read_.reports[{commit, event.record.run_id}][metric] = value;
    }
  } else {
    read_.commits_by_name[name] = commit;
    for (const Member& member : event.record.members) {
      if (!member.scratch.empty() || (member.imported && member.name != name)) {
        read_.commits_by_member[member.name] = commit;
      }
    }
    read_.saves[commit] = std::move(event);
  }
}

void Journal::append(const MetadataLock& /*lock*/, std::span<const Event> events) {
  std::string lines;
  for (const Event& event : events) {
    lines += checksummed_line(encode(event));
  }
  if (lines.empty()) {
    return;
  }
  refresh();
  if (read_.has_tail || events.size() > 1) {  // In place, a crash could tear more than one line.
    replace(untorn_text() + lines);
    return;
  }
  const auto file = folder_.fs.open(folder_.journal(), OpenMode::Update);
  if (read_.synced_bytes < read_.settled_bytes) {
    sync_contents(*file);
  }
  write_all(*file, file->size(), bytes_of(lines), Cache::Use);
  refresh();
}

void Journal::sync(const MetadataLock& /*lock*/) {
  refresh();
  sync_contents(*folder_.fs.open(folder_.journal(), OpenMode::Update));
  if (!read_.name_synced) {
    folder_.fs.sync_directory(folder_.state());
    read_.name_synced = true;
  }
}

void Journal::sync_contents(File& file) {
  try {
    file.sync();
  } catch (const IoError&) {
    // The last line can still be read, so checkpoints may be retired on its word. But no later
    // sync would write it, unless it is written again.
    write_all(file, read_.settled_bytes - read_.last_line.size(), bytes_of(read_.last_line),
              Cache::Use);
    throw;
  }
  read_.synced_bytes = read_.settled_bytes;
}

void Journal::add_damaged_line(const MetadataLock& /*lock*/, std::string_view text) {
  refresh();
  replace(untorn_text() + "lost: " + printable(text) + "\n");
}

void Journal::repair(const MetadataLock& /*lock*/) {
  refresh();
  std::string text = untorn_text();
  for (auto each = read_.damaged.rbegin(); each != read_.damaged.rend(); ++each) {
    const auto& [offset, line] = *each;
    const std::size_t start = line.rfind('\0') + 1;
    const bool ends_soundly = decode_event(checked_json(line.substr(start) + '\n')).has_value();
    text.erase(offset, ends_soundly ? start : line.size() + 1);
  }
  replace(text);
}

std::string Journal::untorn_text() const {
  return read_file(folder_.fs, folder_.journal()).value_or("").substr(0, read_.settled_bytes) +
         (read_.has_tail ? read_.tail_to_keep : "");
}

void Journal::replace(const std::string& text) {
  replace_file(folder_.fs, folder_.journal(), text_producer(text), Scratch::Catalog);
  read_ = {};
  refresh();
}

const Event* Journal::last_save_as(const std::string& name) const {
  const auto found = read_.commits_by_name.find(name);
  return found == read_.commits_by_name.end() ? nullptr : &read_.saves.at(found->second);
}

const Event* Journal::last_save_with(const std::string& file) const {
  const auto found = read_.commits_by_member.find(file);
  return found == read_.commits_by_member.end() ? nullptr : &read_.saves.at(found->second);
}

const Journal::Finding* Journal::finding_on(const std::string& name) const {
  const auto found = read_.findings.find(name);
  return found == read_.findings.end() ? nullptr : &found->second;
}

void Journal::add_late_metrics(const Record& record, Metrics& metrics) const {
  const auto& reports = read_.reports;
  const auto found = reports.empty() ? reports.end() : reports.find({record.commit, record.run_id});
  if (found != reports.end()) {
    for (const auto& [metric, value] : found->second) {
      metrics[metric] = value;
    }
  }
}

std::uint64_t Journal::last_commit() const {
  return std::max(read_.saves.empty() ? 0 : read_.saves.rbegin()->first,
                  read_.reports.empty() ? 0 : read_.reports.rbegin()->first.first);
}

}  // namespace waypost
