#include <algorithm>

#include "command.hpp"
#include "foreign_output.hpp"
#include "json_output.hpp"
#include "ops/verification.hpp"
#include "progress.hpp"
#include "terminal.hpp"

namespace waypost::cli {
namespace {

constexpr std::size_t kMostProblemsShown = 20;

void print_result(const Verification& result) {
  const std::string path = printable(result.path.native());
  if (result.error) {
    print_error(*result.error);
    return;
  }
  const Report& report = result.report;
  if (report.foreign) {
    print_line(compose("{}  {} (not checked)", paint("foreign", Colour::Yellow), path));
  } else if (!report.ok()) {
    print_line(compose("{}  {}", paint("DAMAGED", Colour::Red), path));
  } else if (!report.checksummed) {
    print_line(
        compose("{}  {} (no checksums: its structure is sound, but changed values would not show)",
                paint("ok?    ", Colour::Yellow), path));
  } else {
    print_line(compose("{}  {}", paint("ok     ", Colour::Green), path));
  }
  const std::size_t shown = std::min(report.problems.size(), kMostProblemsShown);
  for (const std::string& problem : std::span(report.problems).first(shown)) {
    print_line("         " + printable(problem));
  }
  if (shown < report.problems.size()) {
    print_line(compose("         and {} more; see --json", report.problems.size() - shown));
  }
  for (const Suspect& suspect : result.suspects) {
    print_line("         " +
               paint(compose("outside the safe set: {} at {}", suspect.name, quote(suspect.key)),
                     Colour::Yellow));
  }
  std::fflush(stdout);
}

Json result_json(const Verification& result) {
  Json unsafe = Json::array();
  for (const Suspect& suspect : result.suspects) {
    unsafe.push_back({{"name", suspect.name}, {"key", suspect.key}});
  }
  return {{"path", result.path.native()},
          {"ok", !result.error && result.report.ok()},
          {"checksummed", result.report.checksummed},
          {"foreign", result.report.foreign},
          {"problems", result.report.problems},
          {"unsafe", std::move(unsafe)},
          {"error", or_null(result.error)}};
}

class Verify final : public Command {
 public:
  Usage usage() override {
    return {"verify",
            "Read every byte of checkpoints, and report damage",
            "  waypost verify model.pt\n"
            "  waypost verify runs/demo runs/other --json\n",
            {{"PATH", &paths_, "Files, or folders of checkpoints", true}}};
  }

  Status run(bool json) override {
    Status status = Status::Fine;
    bool any_foreign = false;
    std::vector<ForeignItem> passed_over;
    Json files = Json::array();
    ProgressBar bar("verifying");
    for (const std::string& path : paths_) {
      const auto foreign = verify_all(real_file_system(), path, [&](const Verification& result) {
        bar.clear();
        any_foreign = any_foreign || result.report.foreign;
        if (result.error) {
          status = Status::Failed;
        } else if (!result.report.ok() && !result.report.foreign) {
          status = std::max(status, Status::Found);
        }
        if (json) {
          files.push_back(result_json(result));
        } else {
          print_result(result);
        }
      });
      passed_over.insert(passed_over.end(), foreign.begin(), foreign.end());
    }
    // A file that was not checked gets no all-clear, and does not hide the damage of another.
    if (any_foreign && status == Status::Fine) {
      status = Status::Failed;
    }
    if (json) {
      print_json({{"ok", status == Status::Fine},
                  {"files", std::move(files)},
                  {"foreign", foreign_json(passed_over, "path")}});
    } else {
      bar.clear();
      print_foreign(passed_over);
    }
    return status;
  }

 private:
  std::vector<std::string> paths_;
};

}  // namespace

std::unique_ptr<Command> make_verify() { return std::make_unique<Verify>(); }

}  // namespace waypost::cli
