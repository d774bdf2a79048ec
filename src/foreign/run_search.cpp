#include "foreign/run_search.hpp"

#include <algorithm>
#include <cerrno>
#include <set>

#include "foreign/describing.hpp"
#include "foreign/layouts/accelerate.hpp"
#include "foreign/layouts/layout.hpp"
#include "foreign/layouts/names.hpp"
#include "foreign/layouts/trainer_state.hpp"
#include "format/dcp/metadata.hpp"
#include "io/progress.hpp"
#include "io/threads.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// Each would have to be opened, and so many are more likely the samples of a dataset.
constexpr std::size_t kMostLooseFiles = 2000;

// "epoch_3.pt", "best.pt" and "a.ckpt" do. "train.pt" and "model.safetensors" do not.
bool tells_of_training(const std::string& file) {
  using namespace layouts;
  return has_checkpoint_name(file) &&
         (step_in_name(file) || names_the_best(file) || names_the_latest(file) ||
          file.find("ckpt") != file.npos || file.find("checkpoint") != file.npos ||
          between(file, "model_", ".pth"));
}

// A metric such as "val/loss" in Lightning's template makes a folder of "epoch=1-val".
bool is_start_of_file_name(const std::string& name) {
  const Metrics numbers = layouts::named_numbers(name);
  return (numbers.contains("epoch") || numbers.contains("step")) &&
         (name.back() < '0' || name.back() > '9');
}

// `names` are those in the folder `path`, sorted.
bool is_checkpoint_folder(const Path& path, const std::vector<std::string>& names) {
  const auto has = [&](const std::string& name) { return std::ranges::binary_search(names, name); };
  const auto is_lightnings = [](const std::string& name) { return name.ends_with(".ckpt"); };
  const std::string name = path.filename();
  return has(kManifestName) || has(dcp_member_name(0)) ||
         (layouts::trainer_step(name) && std::ranges::any_of(layouts::kTrainerSigns, has)) ||
         layouts::is_accelerate_checkpoint(path, names) ||
         (is_start_of_file_name(name) && std::ranges::any_of(names, is_lightnings));
}

class RunSearch {
 public:
  explicit RunSearch(FileSystem& fs) : fs_(fs) {}

  FoundRuns run(const Path& root) && {
    search(root, 0);
    add_linked_runs();
    std::ranges::sort(found_.runs, {}, &FoundRun::path);
    return std::move(found_);
  }

 private:
  enum class FolderKind : std::uint8_t { Other, Checkpoint, ForeignRun };

  struct Contents {
    std::vector<Path> folders;
    std::size_t loose_files = 0;  // Those whose names tell of training.
  };

  FolderKind search(const Path& path, int depth) {
    if (fs_.stat(Folder{fs_, path}.settings(), Links::Keep)) {
      found_.runs.push_back({path, true});
      return FolderKind::Other;
    }
    std::vector<std::string> names = fs_.list(path);
    std::ranges::sort(names);
    if (is_checkpoint_folder(path, names)) {
      return FolderKind::Checkpoint;
    }
    if (depth > kDeepestRun || describe_orbax_checkpoint(fs_, path)) {
      return FolderKind::Other;
    }
    const std::size_t first_run = found_.runs.size();
    const std::size_t first_link = links_.size();
    const Contents contents = sort_out(path, names);
    bool has_checkpoints = contents.loose_files > 0 && contents.loose_files <= kMostLooseFiles;
    if (contents.loose_files > kMostLooseFiles) {
      found_.passed_over.push_back(
          compose("the {} files in {} are taken for a dataset; to list them, run: waypost ls {}",
                  contents.loose_files, quote_path(path), quote_argument(path)));
    }
    expect_work(contents.folders.size());
    for (const Path& folder : contents.folders) {
      has_checkpoints = adds_checkpoints(folder, depth + 1) || has_checkpoints;
      finish_work(1);
    }
    const auto below = std::span(found_.runs).subspan(first_run);
    if (!has_checkpoints || std::ranges::any_of(below, &FoundRun::has_settings)) {
      return FolderKind::Other;
    }
    if (depth > 0) {
      found_.runs.resize(first_run);
      links_.resize(first_link);
    }
    found_.runs.push_back({path});
    return FolderKind::ForeignRun;
  }

  Contents sort_out(const Path& path, const std::vector<std::string>& names) {
    Contents contents;
    for (const std::string& name : names) {
      poll_interrupt();
      Path inner = path / name;
      const auto info = name.starts_with('.') ? std::nullopt : fs_.stat(inner, Links::Keep);
      if (info && info->type == FileType::Directory) {
        contents.folders.push_back(std::move(inner));
      } else if (info && tells_of_training(name)) {
        ++contents.loose_files;
      } else if (info && info->type == FileType::Symlink) {
        links_.push_back(std::move(inner));
      }
    }
    return contents;
  }

  // Searches a subfolder, and returns whether it makes a run of the folder above.
  bool adds_checkpoints(const Path& path, int depth) {
    try {
      const FolderKind kind = search(path, depth);
      if (kind == FolderKind::ForeignRun && layouts::is_read_from_above({fs_, path})) {
        found_.runs.pop_back();
        return true;
      }
      return kind == FolderKind::Checkpoint;
    } catch (const IoError& error) {
      if (error.code() != ENOENT) {  // Otherwise it was removed meanwhile.
        found_.passed_over.push_back(
            compose("{} was not searched for runs: {}", quote_path(path), error.reason()));
      }
      return false;
    }
  }

  // False if the path leads to no folder, or to one that was met before.
  bool is_new_folder(const Path& path) {
    try {
      const auto info = fs_.stat(path, Links::Resolve);
      return info && info->type == FileType::Directory &&
             met_.emplace(info->device, info->inode).second;
    } catch (const IoError&) {
      return false;
    }
  }

  void add_linked_runs() {
    if (links_.empty()) {
      return;
    }
    for (const FoundRun& run : found_.runs) {
      is_new_folder(run.path);
    }
    for (const Path& link : links_) {
      RunSearch beyond(fs_);
      try {
        if (is_new_folder(link)) {
          beyond.search(link, kDeepestRun - 1);  // That is deep enough to tell a run.
        }
      } catch (const IoError& error) {
        found_.passed_over.push_back(
            compose("{} was not searched for runs: {}", quote_path(link), error.reason()));
      }
      if (const auto& runs = beyond.found_.runs; !runs.empty() && runs.back().path == link) {
        found_.runs.push_back({link, runs.back().has_settings, true});
      }
    }
  }

  FileSystem& fs_;
  FoundRuns found_;
  std::vector<Path> links_;
  std::set<std::pair<std::uint64_t, std::uint64_t>> met_;
};

}  // namespace

FoundRuns find_runs(const Folder& folder) { return RunSearch(folder.fs).run(folder.path); }

}  // namespace waypost
