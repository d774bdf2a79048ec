// The run's history: a file of checksummed lines that only grows. Unsound lines are passed over.
#pragma once

#include <map>
#include <string>
#include <unordered_map>

#include "catalog/folder.hpp"
#include "catalog/record.hpp"

namespace waypost {

class Journal {
 public:
  // A Damaged event, numbered from 1 in the order in which this object read them.
  struct Finding {
    Event event;
    std::uint64_t number = 0;
  };

  explicit Journal(Folder folder) : folder_(std::move(folder)) {}

  // Takes in the lines added since the last call.
  void refresh();
  // The caller holds the short lock.
  void append(const Event& event);
  // Makes what was appended durable. The caller holds the short lock.
  void sync();

  // By commit number.
  const std::map<std::uint64_t, Event>& saves() const { return saves_; }
  // Null if there is none.
  const Event* last_save_as(const std::string& name) const;
  const Finding* finding_on(const std::string& name) const;
  std::uint64_t finding_count() const { return finding_count_; }
  // Lays what was reported for this record's checkpoint over `metrics`.
  void add_late_metrics(const Record& record, Metrics& metrics) const;
  // The highest commit number in any line.
  std::uint64_t last_commit() const;

 private:
  void take_in(Event event);

  Folder folder_;
  std::uint64_t inode_ = 0;
  std::uint64_t read_bytes_ = 0;
  bool name_synced_ = false;
  std::string unsynced_line_;  // The last that was appended here.
  std::uint64_t unsynced_offset_ = 0;
  std::map<std::uint64_t, Event> saves_;
  std::unordered_map<std::string, std::uint64_t> commits_by_name_;
  std::unordered_map<std::string, Finding> findings_;  // The last for each name.
  std::uint64_t finding_count_ = 0;
  std::map<std::pair<std::uint64_t, std::string>, Metrics> reports_;  // By commit and run id.
};

}  // namespace waypost
