// Every way in which the product changes a folder.
#include "story.hpp"

namespace waypost {

const std::vector<Story>& stories() {
  using act::give_up, act::make_folder, act::open, act::pin, act::prune, act::report, act::save;
  using act::leave_old_file, act::remove_latest, act::reopen, act::import_files;
  const Setting file{Setting::Kind::File, Shape::File, Collision::Replace};
  const Setting run;
  const Setting replacing{Setting::Kind::Catalog, Shape::File, Collision::Replace, false};
  const Setting copying{Setting::Kind::Catalog, Shape::File, Collision::Replace, true, true};
  const Setting linking{Setting::Kind::Catalog, Shape::File, Collision::Replace};
  const Setting group{Setting::Kind::Catalog, Shape::Group, Collision::Replace, false};
  const Setting directory{Setting::Kind::Catalog, Shape::Directory, Collision::Suffix, false};
  static const std::vector<Story> all = {
      {"SavingAFile", file, {}, {save(1), save(1)}, {{save(1)}}},
      {"SavingInTheCallersFolder", file, {}, {make_folder(), save(1)}, {}},
      {"ChangingTheRules", run, {open(1), save(1)}, {open(20)}, {{open()}}},
      {"StartingARun", run, {}, {open(1), save(1)}, {{open(), save(2)}, {report(1, 4)}}},
      {"KeepingOne",
       run,
       {open(1), save(1)},
       {open(), save(2)},
       {{open()}, {give_up(), prune()}, {pin(Which::Latest)}}},
      {"Pinning", run, {open(1), save(1)}, {pin(1), pin(1, false)}, {{pin(1)}}},
      {"Reporting", run, {open(2, true), save(1, 5), save(2, 6)}, {report(2, 4), report(1, 3)}, {}},
      {"Pruning",
       run,
       {open(0), save(1), save(2), save(3), pin(1), open(1)},
       {prune()},
       {{prune()}}},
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
      {"RetiringAGroup",
       group,
       {open(1), save(1)},
       {open(), save(2)},
       {{open()}, {give_up(), prune()}, {pin(Which::Latest)}}},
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
  return all;
}

}  // namespace waypost
