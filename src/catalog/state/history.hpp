// What the journal's events add up to. Touches no file.
//
// An event may be added twice, and events from different files in any order: of two rewinds, or two
// reports or findings on the same thing, the one with the higher `order` holds.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>

#include "catalog/state/record.hpp"

namespace waypost {

class History {
 public:
  // A Damaged event, numbered from 1 in the order in which this object was given them.
  struct Finding {
    Event event;
    std::uint64_t number = 0;
  };

  // By commit number.
  const std::map<std::uint64_t, Event>& saves() const { return events_.saves; }
  // The commit numbers of the saves with this name, or of this step, in the order they were added.
  std::span<const std::uint64_t> commits_named(const std::string& name) const;
  std::span<const std::uint64_t> commits_at(std::int64_t step) const;
  // Null if there is none.
  const Event* last_save_as(const std::string& name) const;
  // The last save that had this file as a member beside the folder's other files.
  const Event* last_save_with(const std::string& file) const;
  const Finding* finding_on(const std::string& name) const;
  std::uint64_t finding_count() const { return finding_count_; }
  const std::optional<Event>& last_rewind() const { return events_.last_rewind; }
  // Lays what was reported for this record's checkpoint over `metrics`.
  void add_late_metrics(const Record& record, Metrics& metrics) const;
  // The highest commit number in any event.
  std::uint64_t last_commit() const;

  // The commit number of each save and report, in the order in which they were added.
  std::span<const std::uint64_t> changed_commits() const { return events_.changed_commits; }
  // How often all events were forgotten, to be read again.
  std::uint64_t restarts() const { return restarts_; }

 protected:
  void add(Event event);
  // Findings go on being numbered from where they were.
  void forget_events() {
    events_ = {};
    ++restarts_;
  }
  // The highest `order` of any event.
  std::uint64_t last_order() const { return events_.last_order; }
  // Whether a Shared event was added.
  bool is_marked_shared() const { return events_.marked_shared; }

 private:
  struct LateMetric {
    double value = 0;
    std::uint64_t order = 0;
  };
  struct Events {
    std::map<std::uint64_t, Event> saves{};
    std::unordered_map<std::string, std::vector<std::uint64_t>> commits_by_name{};
    std::unordered_map<std::int64_t, std::vector<std::uint64_t>> commits_by_step{};
    std::unordered_map<std::string, std::uint64_t> commits_by_member{};
    std::unordered_map<std::string, Finding> findings{};  // The last for each name.
    // By commit and run id, and then by the metric's name.
    std::map<std::pair<std::uint64_t, std::string>, std::map<std::string, LateMetric>> reports{};
    std::vector<std::uint64_t> changed_commits{};
    std::optional<Event> last_rewind{};
    std::uint64_t last_order = 0;
    bool marked_shared = false;
  };

  void add_save(Event event);

  Events events_;
  std::uint64_t finding_count_ = 0;
  std::uint64_t restarts_ = 0;
};

}  // namespace waypost
