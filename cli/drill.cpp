#include "ops/drill/drill.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <map>
#include <span>
#include <string_view>

#include "command.hpp"
#include "json_output.hpp"
#include "ops/drill/entries.hpp"
#include "progress.hpp"
#include "terminal.hpp"

namespace waypost::cli {
namespace {

using drill::Findings;
using drill::Result;

const char* result_text(Result result) {
  return result == Result::Exact      ? "exact"
         : result == Result::NotExact ? "not exact"
                                      : "cannot tell";
}

// Breaks lines only on a terminal, so that a log can be searched for a phrase.
void print_item(std::string_view text) {
  constexpr std::size_t kWidth = 76;
  for (const char* lead = "  - "; !text.empty(); lead = "    ") {
    const std::size_t end = text.size() > kWidth && is_terminal(STDOUT_FILENO)
                                ? std::min(text.rfind(' ', kWidth), text.size())
                                : text.size();
    print_line(lead + printable(text.substr(0, end)));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
}

void print_heading(std::string_view heading) { print_line("\n" + paint(heading, Colour::Bold)); }

void print_section(std::string_view heading, std::span<const std::string> items) {
  constexpr std::size_t kMostItems = 8;
  if (items.empty()) {
    return;
  }
  print_heading(heading);
  for (const std::string& item : items.first(std::min(items.size(), kMostItems))) {
    print_item(item);
  }
  if (items.size() > kMostItems) {
    print_item(compose("and {} more, which --json lists", items.size() - kMostItems));
  }
}

std::string change_text(const Change& change) {
  constexpr std::size_t kLongestValue = 32;
  const std::string before = change.before.value_or("absent");
  const std::string after = change.after.value_or("absent");
  if (before == after && change.distance) {
    return compose("{} of {} values, by up to {:.3g}", change.distance->changed, change.elements,
                   change.distance->largest);
  }
  return before == after || std::min(before.size(), after.size()) > kLongestValue
             ? "other contents"
             : compose("{} -> {}", before, after);
}

// Shows a few entries of each tracked object, so that a large model does not hide the others.
void print_drill_differences(const Findings& findings) {
  constexpr std::size_t kMostOfEach = 4;
  print_heading(compose("What differs at step {} in {} ({})", findings.step.value_or(0),
                        quote_path(findings.run.value_or(Path())),
                        findings.restarted_after ? "unbroken -> restarted" : "first -> second"));
  Table table("ll");
  std::map<std::string, std::size_t> counts;
  for (const Change& change : findings.differences) {
    if (const std::size_t count = ++counts[drill::top_name(change.key)]; count > kMostOfEach) {
      continue;
    }
    table.add({{"  " + change.key}, {change_text(change)}});
  }
  for (const auto& [name, count] : counts) {
    if (count > kMostOfEach) {
      table.add({{compose("  and {} more in {}", count - kMostOfEach, name), Colour::Dim}});
    }
  }
  table.print();
}

void print_findings(const Findings& findings) {
  const Colour colour = findings.result == Result::Exact      ? Colour::Green
                        : findings.result == Result::NotExact ? Colour::Red
                                                              : Colour::Yellow;
  print_line(paint(result_text(findings.result), colour) + ": " + printable(findings.summary));
  if (!findings.differences.empty()) {
    print_drill_differences(findings);
  }
  print_section("Likely cause", findings.causes);
  print_section("The job warned", findings.warnings);
  if (!findings.output.empty()) {
    print_heading("The end of the job's output");
    for (const std::string& line : findings.output) {
      print_line("  " + printable(line));
    }
  }
  print_section("Left out of the comparison", findings.left_out);
  print_section("Not covered", findings.notes);
}

Json findings_json(const Findings& findings) {
  Json differences = Json::array();
  for (const Change& change : findings.differences) {
    const auto& distance = change.distance;
    differences.push_back({{"key", change.key},
                           {"before", or_null(change.before)},
                           {"after", or_null(change.after)},
                           {"largest", distance ? number_json(distance->largest) : Json()},
                           {"elements", distance ? Json(distance->changed) : Json()}});
  }
  return {{"result", result_text(findings.result)},
          {"summary", findings.summary},
          {"steps", findings.steps},
          {"restarts", findings.restarts},
          {"run", findings.run ? Json(findings.run->native()) : Json()},
          {"step", or_null(findings.step)},
          {"restarted_after", or_null(findings.restarted_after)},
          {"differences", std::move(differences)},
          {"causes", findings.causes},
          {"left_out", findings.left_out},
          {"warnings", findings.warnings},
          {"output", findings.output},
          {"notes", findings.notes}};
}

// Shows how far the drill has come, on standard error, if that is a terminal.
class StatusLine {
 public:
  StatusLine() = default;
  StatusLine(const StatusLine&) = delete;
  StatusLine& operator=(const StatusLine&) = delete;
  ~StatusLine() { show(""); }

  static void show(const std::string& text) {
    if (is_terminal(STDERR_FILENO)) {
      std::fprintf(stderr, "\r\x1b[K%s", text.c_str());
    }
  }
};

class DrillCommand final : public Command {
 public:
  Usage usage() override {
    return {"drill",
            "Prove that a job resumes exactly, by killing and restarting it in a scratch folder",
            "  waypost drill -- python train.py runs/demo\n"
            "  waypost drill --saves 20 -- torchrun --nproc-per-node 2 train.py\n",
            {{"COMMAND", &before_dashes_, "The job's own command, after --"},
             {"--saves", &saves_, "How many saves to compare (default 8)"},
             {"--timeout", &timeout_s_, "Seconds that the job may take to reach a save"},
             {"--ignore", &ignored_, "Entries that may differ, such as a count of restarts"}},
            &command_,
            "Exit status: 0 exact, 1 not exact, 2 cannot tell."};
  }

  Status run(bool json) override {
    if (command_.empty() || !before_dashes_.empty()) {
      throw UsageError("put the job's command after --, as in: waypost drill -- python train.py");
    }
    if (saves_.value_or(2) < 2) {
      throw UsageError("--saves must be at least 2: one to restart from, and one to compare");
    }
    if (timeout_s_.value_or(1) < 1) {
      throw UsageError("--timeout must be at least 1 second");
    }
    drill::Options options{
        .command = command_, .ignored = ignored_, .on_progress = StatusLine::show};
    if (saves_) {
      options.saves = static_cast<std::size_t>(*saves_);
    }
    if (timeout_s_) {
      options.timeout = Seconds(static_cast<double>(*timeout_s_));
    }
    const Findings findings = run_to_end(options);
    if (json) {
      print_json(findings_json(findings));
    } else {
      print_findings(findings);
    }
    return findings.result == Result::Exact      ? Status::Fine
           : findings.result == Result::NotExact ? Status::Found
                                                 : Status::Failed;
  }

 private:
  static Findings run_to_end(const drill::Options& options) {
    const CleanStop stop;
    const StatusLine line;
    try {
      return drill::run_drill(options);
    } catch (const DamagedError& damage) {  // Its usual status would say "not exact".
      throw Error(damage.what());
    }
  }

  std::vector<std::string> command_;
  std::vector<std::string> before_dashes_;
  std::vector<std::string> ignored_;
  std::optional<std::int64_t> saves_;
  std::optional<std::int64_t> timeout_s_;
};

}  // namespace

std::unique_ptr<Command> make_drill() { return std::make_unique<DrillCommand>(); }

}  // namespace waypost::cli
