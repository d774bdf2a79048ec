#include "ops/verification.hpp"

#include <algorithm>
#include <unordered_set>

#include "catalog/inventory.hpp"
#include "foreign/layouts/accelerate.hpp"
#include "foreign/layouts/scan.hpp"
#include "foreign/opening.hpp"
#include "foreign/ownership.hpp"
#include "foreign/unsealed.hpp"
#include "format/dcp/metadata.hpp"
#include "format/reader.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

using OnResult = std::function<void(const Verification&)>;
using PassedOver = std::vector<ForeignItem>;

template <class Work>
Verification attempt(const Path& path, const Work& work) {
  Verification result{path};
  try {
    work(result);
  } catch (const DamagedFile& damage) {
    result.report = damage.report();
  } catch (const Error& error) {
    result.error = error.what();
  }
  return result;
}

Verification verify_one(FileSystem& fs, const Path& path) {
  return attempt(path, [&](Verification& result) {
    const Reader reader = open_checkpoint(fs, path, Check::WholeFile);
    result.report = reader.verify();
    result.suspects = vet(reader.root(), {}).suspects;
    // Stock DCP's folders have neither notes nor a manifest.
    if (reader.index().format == Format::Distributed && result.report.ok() &&
        (!reader.index().notes.empty() || fs.stat(path / kManifestName, Links::Resolve))) {
      if (auto problem = manifest_problem(fs, path)) {
        result.report.problems.push_back(std::move(*problem));
      }
    }
  });
}

// Reports the faults that no single file has shown, such as a missing member. Returns how many.
std::size_t report_incomplete(const Path& path, const std::vector<layouts::Found>& checkpoints,
                              const std::unordered_set<std::string>& reported,
                              const OnResult& on_result) {
  std::size_t count = 0;
  for (const layouts::Found& found : checkpoints) {
    if (found.is_sound() ||
        std::any_of(found.files.begin(), found.files.end(),
                    [&](const auto& file) { return reported.contains(file); })) {
      continue;
    }
    Verification result{path / found.id};
    if (found.unreadable) {
      result.error = found.problem;
    } else {
      result.report = {false, {found.problem}, found.foreign};
    }
    on_result(result);
    ++count;
  }
  return count;
}

// The checkpoints that no record vouches for.
std::vector<layouts::Found> survey_others(const Inventory& inventory) {
  return holds_a_run(inventory) ? find_unsealed(inventory)
                                : layouts::survey_folder(inventory.folder()).checkpoints;
}

// Each file of a Trainer's checkpoint can be sound while its seal, or another file, is missing.
// This is what a check of the folder above would say of it.
std::vector<layouts::Found> as_seen_from_above(FileSystem& fs, const Path& path) {
  const Path whole = absolute_path(path);
  const std::string name = whole.filename();
  if ((!name.starts_with("checkpoint-") && !layouts::has_accelerate_name(name)) ||
      fs.stat(whole / kManifestName, Links::Resolve) || is_dcp_folder(fs, whole)) {
    return {};
  }
  Inventory above(Folder{fs, whole.parent_path()});
  above.rescan();
  auto found = survey_others(above);
  std::erase_if(found, [&](const layouts::Found& each) { return each.id != name; });
  return found;
}

// Returns how many it found.
std::size_t verify_folder(FileSystem& fs, const Path& path, const OnResult& on_result,
                          PassedOver& passed_over);

// Goes through a folder of several checkpoints, once.
class FolderCheck {
 public:
  // `path` is the inventory's folder, as the caller wrote it.
  FolderCheck(const Inventory& inventory, const Path& path, const OnResult& on_result,
              PassedOver& passed_over)
      : inventory_(inventory),
        fs_(inventory.folder().fs),
        path_(path),
        on_result_(on_result),
        passed_over_(passed_over) {}

  // Returns how many it found.
  std::size_t run() && {
    for (const BookkeepingDamage& damage : inventory_.bookkeeping_damage()) {
      report({path_ / damage.file.lexically_relative(inventory_.folder().path),
              {true, {damage.problem}}});
    }
    verify_entries();
    std::vector<std::string> others = loose_names();
    const std::vector<layouts::Found> surveyed = survey_others(inventory_);
    add_nested_files(surveyed, others);
    verify_files(others);
    note_foreign();
    verify_subfolders(others);
    return count_ + report_incomplete(path_, surveyed, faulty_, on_result_);
  }

 private:
  void report(const Verification& result) {
    if (!result.error || fs_.stat(result.path, Links::Keep)) {  // Else a live writer retired it.
      on_result_(result);
      ++count_;
    }
  }

  void verify_entries() {
    for (const Entry& entry : inventory_.entries()) {
      if (entry.integrity.is_damaged()) {
        faulty_.insert(entry.name);
      }
      const Path where = path_ / entry.name;
      if (entry.shape == Shape::File || is_dcp_folder(fs_, where)) {
        Verification result = verify_one(fs_, where);
        result.report = as_own_checkpoint(std::move(result.report));
        report(result);
      } else {
        report(attempt(where, [&](Verification& result) {
          result.report = verify_entry(inventory_.folder(), entry);
        }));
      }
    }
  }

  // The foreign names, and the links that are copies.
  std::vector<std::string> loose_names() const {
    std::vector<std::string> names = inventory_.foreign();
    const Settings& settings = inventory_.settings();
    for (const std::string& link : {settings.best_link, settings.latest_link}) {
      const auto info = link.empty() ? std::nullopt : fs_.stat(path_ / link, Links::Keep);
      if (info && info->type == FileType::Regular) {
        names.push_back(link);
      }
    }
    return names;
  }

  void add_nested_files(const std::vector<layouts::Found>& surveyed,
                        std::vector<std::string>& names) {
    for (const layouts::Found& found : surveyed) {
      if (is_dcp_folder(fs_, path_ / found.id)) {
        faulty_.insert(found.files.begin(), found.files.end());  // It is reported as a subfolder.
        continue;
      }
      std::copy_if(found.files.begin(), found.files.end(), std::back_inserter(names),
                   [](const std::string& file) { return Path(file).has_parent_path(); });
    }
  }

  void verify_files(const std::vector<std::string>& names) {
    for (const auto& file : layouts::checkpoint_files(inventory_.folder(), names)) {
      const Verification result = verify_one(fs_, path_ / file.name);
      if (result.error || !result.report.ok()) {
        faulty_.insert(file.name);
      }
      report(result);
    }
  }

  void note_foreign() {
    std::vector<std::string> names = inventory_.foreign();
    std::erase_if(names, [&](const std::string& name) { return faulty_.contains(name); });
    for (ForeignItem& item : find_foreign(fs_, path_, names)) {
      passed_over_.push_back({path_ / item.name, std::move(item.description)});
    }
  }

  // An all-clear for a folder must hold for all that is below it.
  void verify_subfolders(const std::vector<std::string>& verified) {
    std::unordered_set<std::string> covered;
    for (const std::string& name : verified) {
      if (const std::size_t slash = name.find('/'); slash != std::string::npos) {
        covered.insert(name.substr(0, slash));
      }
    }
    for (const std::string& name : inventory_.foreign()) {
      const auto info = fs_.stat(path_ / name, Links::Keep);
      if (info && info->type == FileType::Directory && !covered.contains(name)) {
        const Verification below = attempt(path_ / name, [&](Verification& /*result*/) {
          count_ += verify_folder(fs_, path_ / name, on_result_, passed_over_);
        });
        if (below.error) {
          report(below);
        }
      }
    }
  }

  const Inventory& inventory_;
  FileSystem& fs_;
  const Path& path_;
  const OnResult& on_result_;
  PassedOver& passed_over_;
  std::unordered_set<std::string> faulty_;  // Files whose fault has been reported.
  std::size_t count_ = 0;
};

std::size_t verify_folder(FileSystem& fs, const Path& path, const OnResult& on_result,
                          PassedOver& passed_over) {
  if (is_dcp_folder(fs, path)) {
    on_result(verify_one(fs, path));
    return 1;
  }
  const Folder folder = existing_folder(fs, path);
  if (const auto seal = fs.stat(path / kManifestName, Links::Resolve)) {  // It is one checkpoint.
    on_result(attempt(path, [&](Verification& result) {
      result.report =
          verify_entry(folder, read_entry(folder, ".", Shape::Directory, *seal).value());
    }));
    return 1;
  }
  Inventory inventory(folder);
  inventory.rescan();
  // An Orbax checkpoint is named as a whole, but a custom handler may have put torch files in it.
  PassedOver parts;
  return FolderCheck(inventory, path, on_result,
                     describe_orbax_checkpoint(fs, path) ? parts : passed_over)
      .run();
}

}  // namespace

std::vector<ForeignItem> verify_all(FileSystem& fs, const Path& path, const OnResult& on_result) {
  PassedOver passed_over;
  const Verification outer = attempt(path, [&](Verification& /*result*/) {
    const auto info = fs.stat(path, Links::Resolve);
    if (!info || info->type != FileType::Directory) {
      on_result(verify_one(fs, path));
      return;
    }
    bool sound = true;
    std::size_t count = verify_folder(
        fs, path,
        [&](const Verification& result) {
          sound = sound && result.report.ok();
          on_result(result);
        },
        passed_over);
    if (sound) {
      count += report_incomplete(absolute_path(path).parent_path(), as_seen_from_above(fs, path),
                                 {}, on_result);
    }
    if (describe_orbax_checkpoint(fs, path)) {
      on_result({path, verify_checkpoint(fs, path)});
    } else if (count == 0) {
      fail<UsageError>("there is no checkpoint in {}{}", quote_path(path),
                       passed_over.empty() ? "" : " that Waypost can check");
    }
  });
  if (outer.error) {
    on_result(outer);
  }
  return passed_over;
}

}  // namespace waypost
