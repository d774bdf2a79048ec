#include "choosing.hpp"

#include <cerrno>

#include "catalog/folder.hpp"
#include "value/messages.hpp"
#include "value/parse.hpp"

namespace waypost::cli {
namespace {

Selector parse_which(const std::string& text) {
  if (text == "best" || text == "latest") {
    return text == "best" ? Which::Best : Which::Latest;
  }
  const auto step = parse_whole<std::int64_t>(text);
  if (!step) {
    fail<UsageError>(
        "{} is not a step, 'best' or 'latest'; give one of those after the run, or a "
        "checkpoint's path alone",
        quote(text));
  }
  return *step;
}

// The run in which a checkpoint lies.
Path run_of(const Path& checkpoint) {
  FileSystem& fs = real_file_system();
  const auto info = fs.stat(checkpoint, Links::Resolve);
  Path folder = absolute_path(checkpoint).parent_path();
  if (!info) {
    if (fs.stat(Folder{fs, folder}.groups() / checkpoint.filename(), Links::Resolve)) {
      return folder;  // No file has the name of a group.
    }
    throw IoError(ENOENT, checkpoint, "expected a checkpoint, or a run and a step");
  }
  if (info->type == FileType::Directory && !fs.stat(checkpoint / kManifestName, Links::Resolve)) {
    fail<UsageError>("{} is a folder; say which of its checkpoints: a step, 'best' or 'latest'",
                     quote_path(checkpoint));
  }
  // A link from elsewhere leads to the run; a run's own link may lead to another disk.
  const bool in_a_run = fs.stat(Folder{fs, folder}.state(), Links::Resolve).has_value();
  return in_a_run ? folder : std::filesystem::canonical(checkpoint).parent_path();
}

}  // namespace

std::vector<Parameter> Choice::parameters() {
  return {{"PATH", &path_, "A checkpoint, or the folder of a run", true},
          {"WHICH", &which_, "After a run: a step, 'best' or 'latest'"}};
}

Selector Choice::selector() const { return which_ ? parse_which(*which_) : Path(path_); }

RunView Choice::run() const { return open(which_ ? Path(path_) : run_of(path_)); }

Json checkpoint_json(const Checkpoint& checkpoint) {
  return {{"name", checkpoint.path.filename().native()},
          {"path", checkpoint.path.native()},
          {"step", checkpoint.step},
          {"metrics", metrics_json(checkpoint.metrics)},
          {"pinned", checkpoint.pinned}};
}

}  // namespace waypost::cli
