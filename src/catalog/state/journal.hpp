// The run's history: a file of checksummed lines, one for each Event.
//
// A line is synced before the next is written, so a crash can tear only the last. A torn line was
// never acknowledged, and is dropped. Any other line that cannot be read is damaged: what it said
// is lost, and it stays in the file, as the sign of that, until `repair`.
#pragma once

#include <map>
#include <span>
#include <string>
#include <unordered_map>

#include "catalog/state/locks.hpp"
#include "catalog/state/record.hpp"

namespace waypost {

class Journal {
 public:
  // A Damaged event, numbered from 1 in the order in which this object read them.
  struct Finding {
    Event event;
    std::uint64_t number = 0;
  };

  explicit Journal(Folder folder) : folder_(std::move(folder)) {}

  // Reads the lines added since the last call.
  void refresh();

  void append(const MetadataLock& lock, std::span<const Event> events);
  void append(const MetadataLock& lock, const Event& event) { append(lock, {&event, 1}); }
  // Makes what was appended durable.
  void sync(const MetadataLock& lock);
  // Durably adds a line that counts as damaged, as the sign of a loss that would not show
  // otherwise.
  void add_damaged_line(const MetadataLock& lock, std::string_view text);
  // Durably drops the damaged lines.
  void repair(const MetadataLock& lock);

  // By commit number.
  const std::map<std::uint64_t, Event>& saves() const { return read_.saves; }
  // Null if there is none.
  const Event* last_save_as(const std::string& name) const;
  // The last save that had this file as a member beside the folder's other files.
  const Event* last_save_with(const std::string& file) const;
  const Finding* finding_on(const std::string& name) const;
  std::uint64_t finding_count() const { return finding_count_; }
  // Lays what was reported for this record's checkpoint over `metrics`.
  void add_late_metrics(const Record& record, Metrics& metrics) const;
  // The highest commit number in any line.
  std::uint64_t last_commit() const;
  // By their offsets in the file.
  const std::map<std::uint64_t, std::string>& damaged_lines() const { return read_.damaged; }

 private:
  // All that is known of one file, which is forgotten when another takes its name.
  struct Read {
    std::uint64_t inode = 0;
    std::uint64_t settled_bytes = 0;  // What follows is torn, or lacks its line end.
    std::uint64_t synced_bytes = 0;
    bool name_synced = false;
    bool has_tail = false;
    std::string tail_to_keep{};  // With a line end. Empty if the tail is torn.
    std::string last_line{};
    std::size_t longest_line = 0;
    std::map<std::uint64_t, std::string> damaged{};
    std::map<std::uint64_t, Event> saves{};
    std::unordered_map<std::string, std::uint64_t> commits_by_name{};
    std::unordered_map<std::string, std::uint64_t> commits_by_member{};
    std::unordered_map<std::string, Finding> findings{};                 // The last for each name.
    std::map<std::pair<std::uint64_t, std::string>, Metrics> reports{};  // By commit and run id.
  };

  void read_lines(std::uint64_t size_bytes);
  void add(Event event);
  std::string untorn_text() const;
  void replace(const std::string& text);
  void sync_contents(File& file);

  Folder folder_;
  Read read_;
  std::uint64_t finding_count_ = 0;
};

}  // namespace waypost
