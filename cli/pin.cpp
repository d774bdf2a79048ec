// `pin` and `unpin`.
#include <cerrno>

#include "catalog/folder.hpp"
#include "command.hpp"
#include "json_output.hpp"
#include "terminal.hpp"
#include "value/parse.hpp"
#include "waypost/run.hpp"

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

class Pin final : public Command {
 public:
  explicit Pin(bool pins) : pins_(pins) {}

  Usage usage() override {
    const std::string name = pins_ ? "pin" : "unpin";
    return {name,
            pins_ ? "Keep a checkpoint for good, whatever the run's rules say"
                  : "Hand a pinned checkpoint back to the run's rules",
            compose("  waypost {0} runs/demo/step-00000500.pt\n"
                    "  waypost {0} runs/demo 500\n"
                    "  waypost {0} runs/demo best\n",
                    name),
            {{"PATH", &path_, "A checkpoint, or the folder of a run", true},
             {"WHICH", &which_, "After a run: a step, 'best' or 'latest'"}}};
  }

  Status run(bool json) override {
    const Selector selector = which_ ? parse_which(*which_) : Path(path_);
    const RunView view = open(which_ ? Path(path_) : run_of(path_));
    const Checkpoint checkpoint = pins_ ? view.pin(selector) : view.unpin(selector);
    const std::string name = checkpoint.path.filename();
    if (json) {
      print_json({{"name", name},
                  {"path", checkpoint.path.native()},
                  {"step", checkpoint.step},
                  {"metrics", metrics_json(checkpoint.metrics)},
                  {"pinned", checkpoint.pinned}});
    } else {
      print_line(compose("{} {} (step {}){}", pins_ ? "Pinned" : "Unpinned",
                         paint(name, Colour::Bold), checkpoint.step,
                         pins_ ? "" : "; the rules apply at the next save or prune"));
    }
    return Status::Fine;
  }

 private:
  bool pins_;
  std::string path_;
  std::optional<std::string> which_;
};

}  // namespace

std::unique_ptr<Command> make_pin() { return std::make_unique<Pin>(true); }
std::unique_ptr<Command> make_unpin() { return std::make_unique<Pin>(false); }

}  // namespace waypost::cli
