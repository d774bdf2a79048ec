#include "catalog/state/history.hpp"

#include <algorithm>

namespace waypost {
namespace {

template <class Index, class Key>
std::span<const std::uint64_t> commits_in(const Index& index, const Key& key) {
  const auto found = index.find(key);
  return found == index.end() ? std::span<const std::uint64_t>() : found->second;
}

}  // namespace

void History::add(Event event) {
  // Release 0.1 wrote no order, and had only one file. Its events go by their place in that.
  const auto supersedes = [order = event.order](std::uint64_t other) {
    return order == 0 || order > other;
  };
  events_.last_order = std::max(events_.last_order, event.order);
  switch (event.type) {
    case Event::Type::Saved:
      add_save(std::move(event));
      break;
    case Event::Type::Reported:
      events_.changed_commits.push_back(event.record.commit);
      for (const auto& [metric, value] : event.record.metrics) {
        LateMetric& late = events_.reports[{event.record.commit, event.record.run_id}][metric];
        if (supersedes(late.order)) {
          late = {value, std::max(late.order, event.order)};
        }
      }
      break;
    case Event::Type::Damaged:
      if (Finding& last = events_.findings[event.record.name]; supersedes(last.event.order)) {
        last = {std::move(event), ++finding_count_};
      }
      break;
    case Event::Type::Rewound:
      if (!events_.last_rewind || supersedes(events_.last_rewind->order)) {
        events_.last_rewind = std::move(event);
      }
      break;
    case Event::Type::Shared:
      events_.marked_shared = true;
      break;
  }
}

void History::add_save(Event event) {
  const Record& record = event.record;
  const std::uint64_t commit = record.commit;
  events_.changed_commits.push_back(commit);
  events_.commits_by_name[record.name].push_back(commit);
  events_.commits_by_step[record.step].push_back(commit);
  for (const Member& member : record.members) {
    if (!member.scratch.empty() || (member.imported && member.name != record.name)) {
      events_.commits_by_member[member.name] = commit;
    }
  }
  events_.saves[commit] = std::move(event);
}

std::span<const std::uint64_t> History::commits_named(const std::string& name) const {
  return commits_in(events_.commits_by_name, name);
}

std::span<const std::uint64_t> History::commits_at(std::int64_t step) const {
  return commits_in(events_.commits_by_step, step);
}

const Event* History::last_save_as(const std::string& name) const {
  const auto commits = commits_named(name);
  return commits.empty() ? nullptr : &events_.saves.at(commits.back());
}

const Event* History::last_save_with(const std::string& file) const {
  const auto found = events_.commits_by_member.find(file);
  return found == events_.commits_by_member.end() ? nullptr : &events_.saves.at(found->second);
}

const History::Finding* History::finding_on(const std::string& name) const {
  const auto found = events_.findings.find(name);
  return found == events_.findings.end() ? nullptr : &found->second;
}

void History::add_late_metrics(const Record& record, Metrics& metrics) const {
  const auto& reports = events_.reports;
  const auto found = reports.empty() ? reports.end() : reports.find({record.commit, record.run_id});
  if (found != reports.end()) {
    for (const auto& [metric, late] : found->second) {
      metrics[metric] = late.value;
    }
  }
}

std::uint64_t History::last_commit() const {
  return std::max({events_.saves.empty() ? 0 : events_.saves.rbegin()->first,
                   events_.reports.empty() ? 0 : events_.reports.rbegin()->first.first,
                   events_.last_rewind ? events_.last_rewind->record.commit : 0});
}

}  // namespace waypost
