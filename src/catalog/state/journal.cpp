#include "catalog/state/journal.hpp"

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <numeric>

#include "catalog/state/codec.hpp"
#include "io/durable.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

constexpr std::size_t kLongLine = 1024;
// With this many additions, any process makes the journal's file its own, to be rid of them.
constexpr std::size_t kMostAdditions = 256;
// Each line that is appended costs a sync, so more than this go in by a copy of the file.
constexpr std::size_t kMostLinesToMove = 64;

// Whether a crash can have left this of the last line: its end, after zeros or stale bytes.
bool has_lost_its_start(std::string_view line) {
  const auto is_stale = [](char byte) { return byte < ' ' || byte > '~'; };
  return line.starts_with('\0') || (line.size() > 1 && is_stale(line[0]) && is_stale(line[1]));
}

// Each has its line end, but for a last one that lacks it.
std::vector<std::string_view> lines_in(std::string_view text) {
  std::vector<std::string_view> lines;
  do {
    lines.push_back(text.substr(0, std::min(text.find('\n'), text.size()) + 1));
    text.remove_prefix(lines.back().size());
  } while (!text.empty());
  return lines;
}

std::string line_marked_lost(std::string_view text) { return "lost: " + printable(text) + "\n"; }

std::string concatenated(std::span<const std::string> lines) {
  return std::accumulate(lines.begin(), lines.end(), std::string());
}

}  // namespace

// The additions come first. One that is moved into the file meanwhile is then seen in either.
void Journal::refresh() {
  for (int tries_left = 3;; --tries_left) {
    try {
      additions_.refresh();
      refresh_file();
      read_additions();
      return;
    } catch (const IoError& error) {
      // On NFS, a file that another machine replaces or removes cannot be read to its end.
      if (error.code() != ESTALE || tries_left == 1) {
        throw;
      }
    }
  }
}

void Journal::refresh_file() {
  const FileInfo info = folder_.stat(folder_.journal()).value_or(FileInfo());
  if (continues_what_was_read(info)) {
    const std::size_t damaged = read_.damaged.size();
    read_lines(info.size);
    read_.info = info;
    // A new damaged line may only mean that the file was edited, and its lines have moved.
    if (read_.damaged.size() <= damaged) {
      return;
    }
  }
  forget();
  read_.info = info;
  read_lines(info.size);
}

bool Journal::continues_what_was_read(const FileInfo& info) const {
  if (info.inode != read_.info.inode || info.size < read_.settled_bytes) {
    return false;
  }
  // FUSE may give a file that another machine has replaced the number of the old one.
  const std::string& line = read_.last_line;
  return !folder_.mount().is_shared || info == read_.info || line.empty() ||
         open_source(folder_.fs, folder_.journal())
                 ->read_string(read_.settled_bytes - line.size(), line.size()) == line;
}

void Journal::forget() {
  read_ = {};
  forget_events();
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
    if (skimmer_ && !last &&
        skimmer_->is_retired_save(checked_json(rest.substr(0, body.size() + 1)))) {
      rest.remove_prefix(body.size() + 1);
      read_.settled_bytes += body.size() + 1;
      continue;
    }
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

// An addition is written whole, so none of its lines can be torn.
void Journal::read_additions() {
  const auto& files = additions_.files();
  std::erase_if(read_.additions, [&](const auto& each) { return !files.contains(each.first); });
  for (const auto& [name, text] : files) {
    if (read_.additions.contains(name)) {
      continue;
    }
    std::vector<std::string> damaged;
    for (const std::string_view line : lines_in(text)) {
      if (auto event = decode_event(checked_json(line))) {
        add(std::move(*event));
      } else {
        damaged.emplace_back(line.substr(0, line.find('\n')));
      }
    }
    read_.additions[name] = std::move(damaged);
  }
}

std::vector<std::string> Journal::damaged_lines() const {
  std::vector<std::string> lines;
  for (const auto& [offset, line] : read_.damaged) {
    lines.push_back(line);
  }
  for (const auto& [name, damaged] : read_.additions) {
    lines.insert(lines.end(), damaged.begin(), damaged.end());
  }
  return lines;
}

bool Journal::is_shared() const {
  return folder_.mount().is_shared || is_marked_shared() || !additions_.files().empty();
}

bool Journal::may_append() const {
  return !is_shared() ||
         (is_marked_shared() && own_end_ == std::pair(read_.settled_bytes, read_.last_line));
}

// In the file, a line that is cut short would pass for torn, so the damaged ones are marked.
std::vector<std::string> Journal::lines_of_additions() const {
  std::vector<std::string> lines;
  for (const auto& [name, text] : additions_.files()) {
    for (const std::string_view line : lines_in(text)) {
      lines.push_back(decode_event(checked_json(line)) ? std::string(line)
                                                       : line_marked_lost(line));
    }
  }
  return lines;
}

void Journal::append(const MetadataLock& lock, std::span<const Event> events) {
  if (events.empty()) {
    return;
  }
  refresh();
  // The time settles the order between two machines that have failed to see each other.
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  std::uint64_t order = static_cast<std::uint64_t>(now / std::chrono::microseconds(1));
  order = std::max(order, last_order() + 1);
  std::string lines;
  for (Event event : events) {
    event.order = order++;
    lines += checksummed_line(encode(event));
  }
  const std::vector<std::string> added = lines_of_additions();
  // In place, a crash could tear more than one of several lines.
  if (may_append() && !read_.has_tail && events.size() == 1 && added.size() <= kMostLinesToMove) {
    for (const std::string& line : added) {
      append_line(line);
    }
    append_line(lines);
    if (!added.empty()) {
      sync(lock);
      additions_.clear(lock);
    }
    read_additions();
  } else if (may_append() || role_ == Role::Writer || !is_marked_shared() ||
             additions_.files().size() >= kMostAdditions) {
    replace(lock, untorn_text(), concatenated(added) + lines);
  } else {
    additions_.add(lock, lines);
    refresh();
  }
}

void Journal::append_line(const std::string& line) {
  auto file = folder_.fs.open(folder_.journal(), OpenMode::Update);
  if (read_.synced_bytes < read_.settled_bytes) {
    sync_contents(*file);
  }
  own_end_.emplace(read_.settled_bytes + line.size(), line);
  write_all(*file, file->size(), bytes_of(line), Cache::Use);
  file.reset();  // Other machines see the line once the file is closed.
  refresh_file();
}

void Journal::sync(const MetadataLock& lock) {
  refresh();
  // A file that another process has made may not be this user's to write.
  const bool only_reads = !may_append() && read_.settled_bytes > 0;
  sync_contents(
      *folder_.fs.open(folder_.journal(), only_reads ? OpenMode::Read : OpenMode::Update));
  if (!read_.name_synced) {
    folder_.fs.sync_directory(folder_.state());
    read_.name_synced = true;
  }
  lock.confirm();
}

// After a failed sync the last line can still be read, so checkpoints may be retired on its word.
// But no later sync would write it, unless it is written again. A line that an earlier sync has
// made durable is left alone, or the next could be appended while it is unsynced.
void Journal::sync_contents(File& file) {
  const auto write_again = [&] {
    if (may_append() && read_.synced_bytes < read_.settled_bytes) {
      write_all(file, read_.settled_bytes - read_.last_line.size(), bytes_of(read_.last_line),
                Cache::Use);
    }
  };
  if (is_shared()) {
    write_again();  // The sync that failed may have been that of a process that may not write.
  }
  try {
    file.sync();
  } catch (const IoError&) {
    write_again();
    throw;
  }
  read_.synced_bytes = read_.settled_bytes;
}

void Journal::add_damaged_line(const MetadataLock& lock, std::string_view text) {
  refresh();
  replace(lock, untorn_text(), concatenated(lines_of_additions()) + line_marked_lost(text));
}

void Journal::raise_version(const MetadataLock& lock) {
  refresh();
  if (!is_marked_shared()) {
    replace(lock, untorn_text() + shared_line(), concatenated(lines_of_additions()));
  }
}

void Journal::repair(const MetadataLock& lock) {
  refresh();
  std::string text = untorn_text();
  for (auto each = read_.damaged.rbegin(); each != read_.damaged.rend(); ++each) {
    const auto& [offset, line] = *each;
    const std::size_t start = line.rfind('\0') + 1;
    const bool ends_soundly = decode_event(checked_json(line.substr(start) + '\n')).has_value();
    text.erase(offset, ends_soundly ? start : line.size() + 1);
  }
  std::vector<std::string> added = lines_of_additions();
  std::erase_if(added, [](const std::string& line) { return checked_json(line).empty(); });
  replace(lock, std::move(text), concatenated(added));
  if (folder_.stat(folder_.additions())) {  // A damaged one must not come back.
    folder_.fs.sync_directory(folder_.additions());
  }
}

std::string Journal::untorn_text() const {
  return read_file(folder_.fs, folder_.journal()).value_or("").substr(0, read_.settled_bytes) +
         (read_.has_tail ? read_.tail_to_keep : "");
}

// `new_lines` must take in the additions, which are removed.
void Journal::replace(const MetadataLock& lock, std::string text, const std::string& new_lines) {
  if (is_shared() && text.find(shared_line()) == std::string::npos) {
    text += shared_line();
  }
  text += new_lines;
  const auto produce = [&](Sink& sink) {
    text_producer(text)(sink);
    lock.confirm();  // Whoever takes the lock away from now on finds this draft, and removes it.
  };
  replace_file(folder_.fs, folder_.journal(), produce, Scratch::Catalog);
  additions_.clear(lock);
  forget();
  refresh();
  own_end_.emplace(text.size(), read_.last_line);
  if (read_.settled_bytes == text.size()) {
    read_.synced_bytes = text.size();
  }
}

}  // namespace waypost
