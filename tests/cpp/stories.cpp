// Every way in which the product changes a folder.
#include <algorithm>

#include "story.hpp"

namespace waypost {
namespace {

using act::damage_last_report, act::damage_latest, act::damage_settings, act::tear_journal;
using act::give_up, act::make_folder, act::open, act::pin, act::prune, act::report, act::save;
using act::leave_old_file, act::remove_latest, act::reopen, act::import_files;
using act::repair, act::resume;

Script followed_by(Script script, Action last) {
  script.push_back(std::move(last));
  return script;
}

// Leaves three checkpoints under the rule to keep one. A Trainer changes its rules only as it
// seals, so there the older ones stay by pins.
Script surplus(const Setting& use, bool first_stays_pinned) {
  if (use.kind == Setting::Kind::Trainer) {
    return {open(1),      save(1), pin(1), save(2), pin(2), save(3), pin(1, first_stays_pinned),
            pin(2, false)};
  }
  const Script saves = {open(0), save(1), save(2), save(3)};
  return followed_by(first_stays_pinned ? followed_by(saves, pin(1)) : saves, open(1));
}

std::vector<Story> common_stories(const Setting& use) {
  return {
      {"Starting", use, {}, {open(1), save(1)}, {{open(), save(2)}, {report(1, 4)}}},
      {"KeepingOne",
       use,
       {open(1), save(1)},
       {open(), save(2)},
       {{open(), resume()}, {give_up(), prune()}, {pin(Which::Latest)}}},
      {"Pinning", use, {open(1), save(1)}, {pin(1), pin(1, false)}, {{pin(1)}}},
      {"Reporting", use, {open(2, true), save(1, 5), save(2, 6)}, {report(2, 4), report(1, 3)}, {}},
      {"Pruning", use, surplus(use, true), {prune()}, {{prune()}}},
  };
}

// First by the writer, and then by `prune`, once a pin is lifted.
std::vector<Story> slimming_stories(const Setting& use) {
  const Script start = {act::keep_best_slim(), open(1, true), save(1, 5)};
  Script pinned = start;
  pinned.insert(pinned.end(), {pin(1), save(2, 6), pin(1, false)});
  return {{"SlimmingAfterASave", use, start, {open(), save(2, 6)}, {}, true},
          {"SlimmingByPruning", use, pinned, {prune()}, {{open()}, {prune()}}}};
}

// The harm is the first fault, and each kill, power cut or failed call is a second.
std::vector<Story> damage_stories(const Setting& use) {
  return {
      {"PruningPastDamage",
       use,
       followed_by(surplus(use, false), damage_latest()),
       {prune()},
       {{prune()}}},
      // The damaged checkpoint would be the best, and so displace the first.
      {"ResumingPastDamage",
       use,
       {open(1, true), save(1, 5), pin(1), save(2, 4), pin(1, false), damage_latest()},
       {resume(), resume(), save(3), resume(), save(4)},
       {}},
      // In this and the last, one save is retired beforehand, so the journal is all that has it.
      {"RepairingAReport",
       use,
       {open(1, true), save(0, 7), save(1, 5), save(2, 6), report(2, 4), damage_last_report()},
       {open(), save(3), repair()},
       {}},
      // By the rules in the checkpoints' own records, the first would go.
      {"LosingTheSettings",
       use,
       {open(1), save(1), pin(1), save(2), pin(1, false), open(3), damage_settings()},
       {prune(), open()},
       {}},
      {"SavingAfterATornLine",
       use,
       {open(1), save(1), save(2), tear_journal()},
       {open(), save(3)},
       {{open()}}},
  };
}

// What only one shape, or one kind of commit, can show.
std::vector<Story> special_stories() {
  const Setting file{Setting::Kind::File, Shape::File, Collision::Replace};
  const Setting run;
  const Setting replacing{Setting::Kind::Catalog, Shape::File, Collision::Replace, false};
  const Setting copying{Setting::Kind::Catalog, Shape::File, Collision::Replace, true, true};
  const Setting linking{Setting::Kind::Catalog, Shape::File, Collision::Replace};
  const Setting group{Setting::Kind::Catalog, Shape::Group, Collision::Replace, false};
  const Setting directory{Setting::Kind::Catalog, Shape::Directory, Collision::Suffix, false};
  return {
      {"SavingAFile", file, {}, {save(1), save(1)}, {{save(1)}}},
      {"SavingInTheCallersFolder", file, {}, {make_folder(), save(1)}, {}},
      {"ChangingTheRules", run, {open(1), save(1)}, {open(20)}, {{open()}}},
      // The second save retires nothing, so its line in the journal is left unsynced.
      {"KeepingTwo", run, {open(2), save(1)}, {open(), save(2), save(3)}, {{give_up(), prune()}}},
      {"ReplacingAFile", replacing, {open(1)}, {open(), save(1), save(1), save(2)}, {}},
      {"CopyingTheBest",
       copying,
       {open(1, true), save(1, 5)},
       {open(), save(2, 4), save(2, 3)},
       {}},
      {"RemovingTheBest",
       linking,
       {open(2, true)},
       {open(), save(1, 5), save(2, 4), remove_latest()},
       {}},
      {"RemovingTheCopiedBest",
       copying,
       {open(2, true), save(1, 5), save(2, 4)},
       {open(), remove_latest()},
       {}},
      {"StartingGroups", group, {open(1)}, {open(), save(1, 9, 1), save(2, 9, 1)}, {}},
      {"ReplacingAGroup", group, {open(1), save(1)}, {open(), save(1, 9, 1)}, {{open()}}},
      {"RetiringAFolder",
       directory,
       {open(1)},
       {open(), save(1, 9, 1), save(2)},
       {{open()}, {prune()}}},
      {"ImportingFiles",
       replacing,
       {make_folder(), leave_old_file(true)},
       {leave_old_file(false), open(2), import_files(), reopen(), save(1)},
       {{open(), import_files()}}},
      {"ImportingGroups",
       group,
       {make_folder(), leave_old_file(true)},
       {leave_old_file(false), open(2), import_files(), save(1, 9, 1)},
       {{open()}}},
  };
}

// The writer's machine has cached the folder before each change that the visitor makes.
Story visiting_story(const Setting& use) {
  return {"Visiting",
          use,
          {open(1, true), save(1, 5)},
          {open(), save(2, 6), report(2, 4), save(3), pin(3), save(4), prune(), report(4, 3),
           pin(3, false), save(5), prune()},
          {}};
}

std::vector<Story> all_stories() {
  using Kind = Setting::Kind;
  const std::vector<std::pair<std::string, Setting>> shapes = {
      {"Files", {}},
      {"Distributed", {Kind::Distributed, Shape::Directory}},
      {"Trainer", {Kind::Trainer, Shape::Directory, Collision::Suffix, false}},
      {"Groups", {Kind::Compat, Shape::Group, Collision::Replace, false}},
  };
  std::vector<Story> all = special_stories();
  for (const auto tell : {common_stories, damage_stories}) {
    for (const auto& [shape, use] : shapes) {
      for (Story& story : tell(use)) {
        // Groups and Trainer folders each commit in a way of their own.
        const bool commits_differently = use.kind == Kind::Compat || use.kind == Kind::Trainer;
        const bool in_full =
            use.kind == Kind::Run || (commits_differently && story.name == "KeepingOne");
        story.sampled = tell == damage_stories || !in_full;
        story.name += "_" + shape;
        all.push_back(std::move(story));
      }
    }
  }
  for (const auto& [shape, use] : std::span(shapes).first(2)) {
    for (Story& story : slimming_stories(use)) {
      story.name += "_" + shape;
      all.push_back(std::move(story));
    }
  }
  all.push_back({"SlimmingByPruning_Trainer",
                 shapes[2].second,
                 {act::keep_best_slim(), open(1, true), save(1, 5), save(2, 6)},
                 {prune()},
                 {{prune()}}});
  for (auto [shape, use] : shapes) {
    use.machines = SimulatedMachine::Kind::OwnLocks;
    std::vector<Story> told = {visiting_story(use)};
    for (const auto tell : {common_stories, damage_stories}) {
      std::ranges::move(tell(use), std::back_inserter(told));
    }
    use.machines = SimulatedMachine::Kind::SharedLocks;
    told.push_back(visiting_story(use));
    told.back().name += "WithSharedLocks";
    for (Story& story : told) {
      story.sampled = true;
      story.name += "_" + shape + "_OnTwoMachines";
      all.push_back(std::move(story));
    }
  }
  return all;
}

}  // namespace

const std::vector<Story>& stories() {
  static const std::vector<Story> all = all_stories();
  return all;
}

}  // namespace waypost
