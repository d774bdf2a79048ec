#include "ops/drill/endings.hpp"

#include <string>
#include <string_view>

#include "value/messages.hpp"

namespace waypost::drill {
namespace {

// Adds the output, and the causes that do not depend on the trial.
void explain_any_end(const Start& start, const Output& output, Findings& findings) {
  if (start.end() == Start::End::Refused) {
    findings.summary = compose("The job was stopped: {}.", start.end_detail());
    findings.causes = {
        "A drill covers only jobs that save through waypost.Run. It stopped this one before that "
        "way of saving wrote a checkpoint."};
    return;
  }
  findings.output = output.last_lines;
  if (start.end() == Start::End::Hung) {
    findings.causes.emplace_back(
        "The job hangs, or needs longer to reach a save. If it is only slow, raise --timeout, or "
        "have it save when run.due(step) is true, which in a drill is at every step.");
  }
  if (start.end() != Start::End::Failed || output.first_error.empty()) {
    return;
  }
  findings.causes.push_back("Its first error was: " + output.first_error);
  const std::string_view error = output.first_error;
  if (error.starts_with("EOFError")) {
    findings.causes.emplace_back(
        "A drill starts the job many times, and gives it no standard input. Pass the input in a "
        "file, as in: sh -c 'python train.py < input'.");
  } else if (error.starts_with("FileNotFoundError") && !start.opened().empty()) {
    findings.causes.emplace_back(
        "In a drill, a Run neither creates nor fills its real folder. If the job opens files in "
        "that folder, have it find them through run.path.");
  }
}

}  // namespace

void explain_unbroken_end(const Start& start, const Output& output, std::size_t saves,
                          Findings& findings) {
  findings.summary = compose("The job {} {}.", start.end_detail(),
                             saves == 0   ? "before its first save"
                             : saves == 1 ? "after one save"
                                          : compose("after {} saves", saves));
  if (start.end() == Start::End::Finished) {
    findings.causes = {
        start.opened().empty()
            ? compose(
                  "The job opened no waypost.Run that the drill could see. If it has one, then its "
                  "launcher drops the variable {}, leaves the job in the background, or uses a "
                  "Waypost without drills; the job may then have written to its real run.",
                  kVariable)
        : saves == 0 ? "The job opened a run and never saved. Call run.save(step) whenever "
                       "run.due(step) is true."
                     : "A drill needs two saves or more: one to restart from, and one to compare. "
                       "Save whenever run.due(step) is true, or let the job run for longer."};
  }
  explain_any_end(start, output, findings);
}

void explain_unrepeated_end(const Start& start, const Output& output, std::int64_t missing_step,
                            Findings& findings) {
  findings.summary = compose(
      "The job does not repeat itself. Run again from the start, it {} before it saved step {}.",
      start.end_detail(), missing_step);
  explain_any_end(start, output, findings);
  if (start.end() != Start::End::Refused) {
    findings.causes.emplace_back(
        "Its last start may have left something behind outside run.path, such as a lock or a file "
        "that marks the work as done.");
  }
}

void explain_restarted_end(const Start& start, const Output& output, std::int64_t restarted_after,
                           std::int64_t missing_step, Findings& findings) {
  // A job that is silent may only be slow, but one that ends has failed to resume.
  findings.result = start.end() == Start::End::Hung ? Result::CannotTell : Result::NotExact;
  findings.summary = compose(
      "Restarted after step {}, the job {}. The unbroken job went on to save step {}.",
      restarted_after, start.end() == Start::End::Finished ? "ended early" : start.end_detail(),
      missing_step);
  explain_any_end(start, output, findings);
  if (start.end() == Start::End::Finished || output.first_error.starts_with("StopIteration")) {
    findings.causes.emplace_back(
        "The loop runs out of epochs or batches too soon. A loader that is restored at the end of "
        "an epoch yields an empty pass, which uses up an epoch; or the remaining epochs or steps "
        "are worked out wrongly from run.step. Loop over a tracked waypost.Batches(loader, "
        "epochs), or over range(run.step + 1, steps + 1).");
  } else if (start.end() == Start::End::Failed) {
    findings.causes.emplace_back(
        "The job fails only after a restart, so look at the code that runs only then, and at "
        "variables that only its earlier steps would have set.");
  }
}

}  // namespace waypost::drill
