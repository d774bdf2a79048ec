#include "ops/verification.hpp"

#include <algorithm>
#include <array>

#include "catalog/inventory.hpp"
#include "format/detect.hpp"
#include "format/reader.hpp"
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
  });
}

// A file that is too damaged to tell by its contents may still have a checkpoint's extension.
bool is_worth_verifying(FileSystem& fs, const Path& path) {
  constexpr std::array kExtensions = {".pt", ".pth", ".ckpt", ".checkpoint", ".safetensors"};
  const auto info = fs.stat(path, Follow::Yes);
  return info && info->type == FileType::Regular &&
         (std::find(kExtensions.begin(), kExtensions.end(), path.extension()) !=
              kExtensions.end() ||
          is_checkpoint_file(fs, path));
}

// Returns how many it found.
std::size_t verify_folder(FileSystem& fs, const Path& path,
                          const std::function<void(const Verification&)>& on_result) {
  Inventory inventory(existing_folder(fs, path));
  inventory.rescan();
  std::size_t count = 0;
  const auto report = [&](const Verification& result) {
    if (!result.error || fs.stat(result.path, Follow::No)) {  // Else a live writer retired it.
      on_result(result);
      ++count;
    }
  };
  for (const Entry& entry : inventory.entries()) {
    const Path where = path / entry.name;
    report(entry.shape == Shape::File ? verify_one(fs, where)
                                      : attempt(where, [&](Verification& result) {
                                          result.report = verify_entry(inventory.folder(), entry);
                                        }));
  }
  std::vector<std::string> others = inventory.foreign();
  for (const std::string& link :
       {inventory.settings().best_link, inventory.settings().latest_link}) {
    const auto info = link.empty() ? std::nullopt : fs.stat(path / link, Follow::No);
    if (info && info->type == FileType::Regular) {
      others.push_back(link);
    }
  }
  for (const std::string& name : others) {
    if (is_worth_verifying(fs, path / name)) {
      report(verify_one(fs, path / name));
    }
  }
  return count;
}

}  // namespace

void verify_all(FileSystem& fs, const Path& path,
                const std::function<void(const Verification&)>& on_result) {
  const Verification outer = attempt(path, [&](Verification& /*result*/) {
    const auto info = fs.stat(path, Follow::Yes);
    if (!info || info->type != FileType::Directory) {
      on_result(verify_one(fs, path));
    } else if (verify_folder(fs, path, on_result) == 0) {
      fail<UsageError>("there is no checkpoint directly in {}", quote_path(path));
    }
  });
  if (outer.error) {
    on_result(outer);
  }
}

}  // namespace waypost
