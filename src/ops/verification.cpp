#include "ops/verification.hpp"

#include <algorithm>
#include <unordered_set>

#include "catalog/inventory.hpp"
#include "catalog/layouts/scan.hpp"
#include "catalog/unsealed.hpp"
#include "format/dcp_metadata.hpp"
#include "format/reader.hpp"
#include "ops/listing.hpp"
#include "run/files.hpp"
#include "run/viewer.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

template <class Work>
Verification attempt(const Path& path, const Work& work) {
  Verification result{path};
  try {
    work(result);
  } catch (const DamagedFile& damage) {
    result.report.problems.push_back(damage.problem());
  } catch (const Error& error) {
    result.error = error.what();
  }
  return result;
}

Verification verify_one(FileSystem& fs, const Path& path) {
  return attempt(path, [&](Verification& result) {
    const Reader reader(fs, path, Check::WholeFile);
    result.report = reader.verify();
    result.suspects = vet(reader.root(), {}).suspects;
    // Stock DCP's folders have neither notes nor a manifest.
    if (reader.index().format == Format::Distributed && result.report.ok() &&
        (!reader.index().notes.empty() || fs.stat(path / kManifestName, Follow::Yes))) {
      if (auto problem = manifest_problem(fs, path)) {
        result.report.problems.push_back(std::move(*problem));
      }
    }
  });
}

// Reports the faults that no single file has shown, such as a missing member. Returns how many.
std::size_t report_incomplete(const Path& path, const std::vector<layouts::Found>& checkpoints,
                              const std::unordered_set<std::string>& reported,
                              const std::function<void(const Verification&)>& on_result) {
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
      result.report.problems.push_back(found.problem);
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
  if (!name.starts_with("checkpoint-") || fs.stat(whole / kManifestName, Follow::Yes) ||
      is_dcp_folder(fs, whole)) {
    return {};
  }
  Inventory above(Folder{fs, whole.parent_path()});
  above.rescan();
  auto found = survey_others(above);
  std::erase_if(found, [&](const layouts::Found& each) { return each.id != name; });
  return found;
}

// Returns how many it found.
std::size_t verify_folder(FileSystem& fs, const Path& path,
                          const std::function<void(const Verification&)>& on_result) {
  if (is_dcp_folder(fs, path)) {
    on_result(verify_one(fs, path));
    return 1;
  }
  Inventory inventory(existing_folder(fs, path));
  if (const auto seal = fs.stat(path / kManifestName, Follow::Yes)) {  // It is one checkpoint.
    on_result(attempt(path, [&](Verification& result) {
      const Folder& own = inventory.folder();
      result.report = verify_entry(own, read_entry(own, ".", Shape::Directory, *seal).value());
    }));
    return 1;
  }
  inventory.rescan();
  std::size_t count = 0;
  const auto report = [&](const Verification& result) {
    if (!result.error || fs.stat(result.path, Follow::No)) {  // Else a live writer retired it.
      on_result(result);
      ++count;
    }
  };
  std::unordered_set<std::string> faulty;
  for (const Entry& entry : inventory.entries()) {
    if (!entry.problem.empty()) {
      faulty.insert(entry.name);
    }
    const Path where = path / entry.name;
    if (entry.shape == Shape::File || is_dcp_folder(fs, where)) {
      report(verify_one(fs, where));
    } else {
      report(attempt(where, [&](Verification& result) {
        result.report = verify_entry(inventory.folder(), entry);
      }));
    }
  }
  std::vector<std::string> others = inventory.foreign();
  for (const std::string& link :
       {inventory.settings().best_link, inventory.settings().latest_link}) {
    const auto info = link.empty() ? std::nullopt : fs.stat(path / link, Follow::No);
    if (info && info->type == FileType::Regular) {
      others.push_back(link);
    }
  }
  const std::vector<layouts::Found> surveyed = survey_others(inventory);
  for (const layouts::Found& found : surveyed) {
    if (is_dcp_folder(fs, path / found.id)) {
      faulty.insert(found.files.begin(), found.files.end());  // It is reported whole, below.
      continue;
    }
    std::copy_if(found.files.begin(), found.files.end(), std::back_inserter(others),
                 [](const std::string& file) { return Path(file).has_parent_path(); });
  }
  for (const auto& file : layouts::checkpoint_files(inventory.folder(), others)) {
    const Verification result = verify_one(fs, path / file.name);
    if (result.error || !result.report.ok()) {
      faulty.insert(file.name);
    }
    report(result);
  }
  // An all-clear for a folder must hold for all that is below it.
  std::unordered_set<std::string> covered;
  for (const std::string& name : others) {
    if (const std::size_t slash = name.find('/'); slash != std::string::npos) {
      covered.insert(name.substr(0, slash));
    }
  }
  for (const std::string& name : inventory.foreign()) {
    const auto info = fs.stat(path / name, Follow::No);
    if (info && info->type == FileType::Directory && !covered.contains(name)) {
      const Verification below = attempt(path / name, [&](Verification& /*result*/) {
        count += verify_folder(fs, path / name, on_result);
      });
      if (below.error) {
        report(below);
      }
    }
  }
  return count + report_incomplete(path, surveyed, faulty, on_result);
}

}  // namespace

void verify_all(FileSystem& fs, const Path& path,
                const std::function<void(const Verification&)>& on_result) {
  const Verification outer = attempt(path, [&](Verification& /*result*/) {
    const auto info = fs.stat(path, Follow::Yes);
    if (!info || info->type != FileType::Directory) {
      on_result(verify_one(fs, path));
      return;
    }
    bool sound = true;
    std::size_t count = verify_folder(fs, path, [&](const Verification& result) {
      sound = sound && result.report.ok();
      on_result(result);
    });
    if (sound) {
      count += report_incomplete(absolute_path(path).parent_path(), as_seen_from_above(fs, path),
                                 {}, on_result);
    }
    if (count == 0) {
      fail<UsageError>("there is no checkpoint in {}", quote_path(path));
    }
  });
  if (outer.error) {
    on_result(outer);
  }
}

Report verify_checkpoint(FileSystem& fs, const Path& folder, const Path& name) {
  Inventory inventory(existing_folder(fs, folder));
  inventory.rescan();
  const Entry* entry = inventory.find(name.native());
  if (entry == nullptr) {
    fail<UsageError>("{} is no checkpoint of {}", quote_path(name), quote_path(folder));
  }
  return verify_entry(inventory.folder(), *entry);
}

}  // namespace waypost
