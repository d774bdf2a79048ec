#include "ops/drill/drill.hpp"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <utility>

#include "ops/drill/coverage.hpp"
#include "ops/drill/diagnosis.hpp"
#include "ops/drill/endings.hpp"
#include "ops/drill/entries.hpp"
#include "ops/drill/noise.hpp"
#include "ops/drill/reference.hpp"
#include "ops/drill/start.hpp"
#include "value/messages.hpp"

namespace waypost::drill {
namespace {

constexpr Seconds kFirstTimeout{600};
constexpr Seconds kLeastTimeout{60};
constexpr double kTimeoutFactor = 10;

enum class Trial : std::uint8_t { Repeat, RestartAtEach, RestartOnce };

// A member that returns bool returns whether the drill goes on. If not, it has set the findings.
class Drill {
 public:
  explicit Drill(const Options& options)
      : options_(options),
        timeout_(options.timeout.value_or(kFirstTimeout)),
        noise_(options.ignored) {}

  Findings run() && {
    if (record() && replay(Trial::Repeat) && check_noise() && replay(Trial::RestartAtEach) &&
        (reference_.stops() < 3 || replay(Trial::RestartOnce))) {
      conclude_exact();
    }
    findings_.steps = reference_.steps();
    if (findings_.result != Result::CannotTell) {
      findings_.left_out.assign(noise_.names().begin(), noise_.names().end());
    }
    return std::move(findings_);
  }

 private:
  // Runs the first trial.
  bool record() {
    while (true) {
      const std::size_t known_runs = real_folders_.size();
      reference_ = {};
      workspace_.clear_runs();
      Start start(workspace_, options_.command, timeout_);
      const bool has_enough = record_saves(start);
      const Output output = stop(start);
      if (!has_enough && start.end() == Start::End::SawRealRun &&
          real_folders_.size() > known_runs) {
        continue;  // The job's next look at that run goes to the scratch run.
      }
      is_whole_job_ = !has_enough && start.end() == Start::End::Finished;
      if (!has_enough && (!is_whole_job_ || reference_.stops() < 2)) {
        explain_unbroken_end(start, output, reference_.stops(), findings_);
        return false;
      }
      timeout_ =
          options_.timeout.value_or(std::max(kLeastTimeout, kTimeoutFactor * start.longest_wait()));
      return true;
    }
  }

  // Returns false if the job ends before it has made enough saves.
  bool record_saves(Start& start) {
    show_progress("unbroken", 0, options_.saves);
    while (const auto saved = start.next_save()) {
      if (reference_.stops() == options_.saves && reference_.begins_stop(*saved)) {
        return true;
      }
      Save& save = reference_.add(*saved);
      save.copy = workspace_.keep_copy(saved->path, save.number);
      // A later trial writes each checkpoint before the copy that it replaces is removed.
      workspace_.require_room(saved->path, options_.saves - save.stop);
      show_progress("unbroken", reference_.stops(), options_.saves);
      if (reference_.stops() == options_.saves &&
          reference_.saves_at(save.stop) >= reference_.saves_at(save.stop - 1)) {
        return true;
      }
    }
    return false;
  }

  bool replay(Trial trial) {
    trial_ = trial;
    restarted_after_.reset();
    restarts_ = 0;
    reference_.begin_trial();
    workspace_.clear_runs();
    // A job that has come to its end is restarted there too, and must then make no further step.
    const bool restarts_at_end = trial == Trial::RestartAtEach && is_whole_job_;
    while (true) {
      const bool is_past_end = reference_.next() == nullptr;
      steps_at_start_ = reference_.last_matched_steps();
      Start start(workspace_, options_.command, timeout_);
      const bool goes_on = follow(start);
      stop(start);
      if (!goes_on || is_past_end || (reference_.next() == nullptr && !restarts_at_end)) {
        return goes_on;
      }
      ++restarts_;
      ++findings_.restarts;
    }
  }

  // Follows one start to the stop at which it is to be killed, or to the end of the trial.
  bool follow(Start& start) {
    std::size_t unmatched = 0;
    while (const auto saved = start.next_save()) {
      skip_unreported(start, saved->run);
      Save* expected = reference_.next_of(saved->run);
      if (expected == nullptr || expected->step != saved->step) {
        if (!is_harmless(start, *saved, expected)) {
          return conclude_unexpected(start, *saved, expected);
        }
        if (++unmatched > 4 * reference_.saves().size()) {
          return conclude_other_saves("The job keeps making saves that it did not make at first.");
        }
        continue;
      }
      if (!compare(start, *saved, *expected)) {
        return false;
      }
      if (reference_.is_complete(expected->stop) &&
          (reference_.next() == nullptr || restarts_at(expected->stop))) {
        restarted_after_ = expected->step;
        return true;
      }
    }
    return accept_end(start);
  }

  bool restarts_at(std::size_t stop) const {
    // A save of step 0 comes before any training, so a restart there would show little.
    const std::size_t early =
        reference_.saves().front().step == 0 && reference_.stops() > 3 ? 1 : 0;
    return trial_ == Trial::RestartAtEach || (trial_ == Trial::RestartOnce && stop == early);
  }

  // A process that runs beside the one at the stop may have committed a save just as it was killed.
  void skip_unreported(const Start& start, const Path& run) {
    const Event* resume = start.resume_of(run);
    const Save* last = reference_.last_matched_of(run);
    Save* next = reference_.next_of(run);
    if (resume != nullptr && resume->path.parent_path() == run && next != nullptr &&
        next->step == resume->step && (last == nullptr || last->step < resume->step)) {
      next->is_matched = true;
      steps_at_start_[run] = next->step;
    }
  }

  // Two kinds of extra save do no harm: one that stores again what was just resumed, and one in a
  // run that the first trial did not follow that far.
  bool is_harmless(const Start& start, const Event& saved, const Save* expected) {
    const Save* last = reference_.last_matched_of(saved.run);
    if (restarted_after_ && last != nullptr && last->step == saved.step &&
        !missed_resume(start, saved.run)) {
      return std::ranges::all_of(noise_.filter(compare_checkpoints(last->copy, saved.path)),
                                 [](const Change& each) { return role_of(each) == Role::Metric; });
    }
    if (last == nullptr) {
      return expected == nullptr && has_opened_a_known_run(start);
    }
    return expected == nullptr && !is_whole_job_ && saved.step > last->step;
  }

  bool has_opened_a_known_run(const Start& start) const {
    return std::ranges::any_of(reference_.saves(),
                               [&](const Save& save) { return start.opened().contains(save.run); });
  }

  bool compare(const Start& start, const Event& saved, Save& expected) {
    std::vector<Change> changes =
        noise_.without_ignored(compare_checkpoints(expected.copy, saved.path));
    if (trial_ == Trial::Repeat) {
      if (has_weights(changes)) {
        return conclude_unrepeated(expected, std::move(changes));
      }
      noise_.learn(changes);
      if (!first_noise_ && std::ranges::any_of(changes, may_be_trained)) {
        first_noise_.emplace(&expected, std::move(changes));
      }
    } else if (changes = noise_.filter(std::move(changes)); !changes.empty()) {
      return restarted_after_ ? conclude_diverged(start, saved, expected, std::move(changes))
                              : conclude_unrepeated(expected, std::move(changes));
    }
    // The earlier trial's checkpoint is let go, so that only one of each save takes room.
    expected.copy = workspace_.keep_copy(saved.path, expected.number);
    expected.is_matched = true;
    show_progress(trial_ == Trial::Repeat          ? "unbroken again"
                  : trial_ == Trial::RestartAtEach ? "restarted after each save"
                                                   : "restarted once",
                  expected.stop + 1, reference_.stops());
    return true;
  }

  bool check_noise() {
    return !first_noise_ || !noise_.hides_training(moving_entries(reference_)) ||
           conclude_unrepeated(*first_noise_->first, std::move(first_noise_->second));
  }

  bool accept_end(Start& start) {
    const Output output = start.stop();
    const Save* missing = reference_.next();
    if (missing == nullptr) {
      if (start.end() != Start::End::Finished) {
        findings_.notes.push_back(
            compose("Restarted after its last save, with nothing left to train, the job {}.{}{}",
                    start.end_detail(), output.first_error.empty() ? "" : " ", output.first_error));
      }
      return true;
    }
    locate(*missing);
    if (!restarted_after_ || start.end() == Start::End::Refused) {
      explain_unrepeated_end(start, output, missing->step, findings_);
      return false;
    }
    explain_restarted_end(start, output, *restarted_after_, missing->step, findings_);
    if (!start.opened().contains(missing->run)) {
      return false;
    }
    if (start.end() == Start::End::Failed && start.resume_of(missing->run) == nullptr) {
      findings_.causes.emplace_back(
          "The job failed before it called resume(). If it has no such call, add run.resume() "
          "after run.track().");
    } else {
      blame_resume(start, missing->run);
    }
    return false;
  }

  std::optional<std::string> missed_resume(const Start& start, const Path& run) const {
    const auto saved = steps_at_start_.find(run);
    return saved == steps_at_start_.end()
               ? std::nullopt
               : explain_missed_resume(start.resume_of(run), saved->second);
  }

  // Puts a missed resume first among the causes, and returns whether there was one.
  bool blame_resume(const Start& start, const Path& run) {
    const auto cause = missed_resume(start, run);
    if (cause) {
      findings_.causes.insert(findings_.causes.begin(), *cause);
    }
    return cause.has_value();
  }

  bool conclude_unexpected(const Start& start, const Event& saved, const Save* expected) {
    const Save* last = reference_.last_matched_of(saved.run);
    if (expected == nullptr && last == nullptr) {
      findings_.result = Result::NotExact;
      findings_.summary =
          compose("The job saves in another folder at each start: {}, and then {}.",
                  quote_path(real_folders_[reference_.saves().front().run]),
                  quote_path(start.opened().contains(saved.run) ? start.opened().at(saved.run)
                                                                : saved.run));
      findings_.causes = {
          "A restart cannot find the checkpoints of a folder that is named after the time, the "
          "process or a random id. Give the run a fixed folder, or pass one in the command."};
      return false;
    }
    const std::string what =
        expected == nullptr
            ? compose("saved step {}, where the unbroken job made no further save", saved.step)
            : compose("saved step {}, where the unbroken job saved step {}", saved.step,
                      expected->step);
    locate(expected == nullptr ? *last : *expected);
    if (!restarted_after_) {
      return conclude_other_saves(compose("Run again from the start, the job {}.", what));
    }
    findings_.result = Result::NotExact;
    findings_.summary = compose("Restarted after step {}, the job {}.", *restarted_after_, what);
    if (!blame_resume(start, saved.run)) {
      const std::int64_t last_step = last == nullptr ? *restarted_after_ : last->step;
      findings_.causes = {
          expected == nullptr && saved.step > last_step
              ? "The job trains past its end, because it counts its steps or epochs from the "
                "restart. End the loop at a fixed step, as in range(run.step + 1, steps + 1)."
              : explain_wrong_step(last_step, saved.step)};
    }
    return false;
  }

  bool conclude_other_saves(std::string summary) {
    findings_.summary = "The job does not repeat itself. " + std::move(summary);
    findings_.causes = {
        "The job decides when to save by the clock, by a value that is not seeded, or by a file "
        "that its last start wrote outside run.path. Save when run.due(step) is true."};
    return false;
  }

  bool conclude_unrepeated(const Save& save, std::vector<Change> changes) {
    locate(save);
    findings_.summary = compose(
        "The job does not repeat itself: two unbroken runs differ at step {}, so there is nothing "
        "to compare a resume with.",
        save.step);
    findings_.causes = explain_unrepeated(changes);
    findings_.differences = std::move(changes);
    return false;
  }

  bool conclude_diverged(const Start& start, const Event& saved, const Save& expected,
                         std::vector<Change> changes) {
    locate(expected);
    findings_.result = Result::NotExact;
    findings_.summary =
        compose("Restarted after step {}, the job differs from the unbroken one at step {}.",
                restarted_after_.value_or(0), expected.step);
    const auto saves = reference_.saves_of(expected.run);
    const auto at = std::ranges::find(saves, &expected);
    findings_.causes =
        explain_divergence({changes, noise_, saved.path, expected.copy, saves.front()->copy,
                            at == saves.begin() ? std::nullopt : std::optional(at[-1]->copy),
                            at + 1 == saves.end() ? std::nullopt : std::optional(at[1]->copy),
                            restarts_ - 1, trial_ == Trial::RestartOnce});
    blame_resume(start, saved.run);
    findings_.differences = std::move(changes);
    return false;
  }

  void conclude_exact() {
    findings_.result = Result::Exact;
    findings_.summary = compose(
        "Killed and restarted after each of {} saves, from step {} to step {}, the job made the "
        "same checkpoints as when unbroken, bit for bit.",
        reference_.stops(), reference_.saves().front().step, reference_.saves().back().step);
    if (is_whole_job_) {
      findings_.notes.push_back(compose("The job ended after {} saves, of the {} asked for.",
                                        reference_.stops(), options_.saves));
    }
    std::ranges::move(describe_gaps(reference_, noise_, is_whole_job_),
                      std::back_inserter(findings_.notes));
  }

  void locate(const Save& save) {
    findings_.run = real_folders_[save.run];
    findings_.step = save.step;
    findings_.restarted_after = restarted_after_;
  }

  // Kills the job, and notes what the start has told.
  Output stop(Start& start) {
    Output output = start.stop();
    real_folders_.insert(start.opened().begin(), start.opened().end());
    const auto add_once = [](std::vector<std::string>& texts, const std::string& text) {
      if (std::ranges::find(texts, text) == texts.end()) {
        texts.push_back(text);
      }
    };
    for (const std::string& warning : output.warnings) {
      add_once(findings_.warnings, warning);
    }
    if (const auto& named = start.substituted()) {
      add_once(findings_.notes,
               compose("The job asked to resume from {} in its real run, and was given the scratch "
                       "run's newest checkpoint. How the job chooses that file was not tried.",
                       quote_path(*named)));
    }
    return output;
  }

  void show_progress(const char* trial, std::size_t done, std::size_t total) const {
    if (options_.on_progress) {
      options_.on_progress(compose("{}: {} of {} saves", trial, done, total));
    }
  }

  const Options& options_;
  Workspace workspace_;
  Seconds timeout_;
  Reference reference_;
  bool is_whole_job_ = false;          // Whether the unbroken job ended by itself.
  std::map<Path, Path> real_folders_;  // By scratch run.
  Noise noise_;
  // The first save at which the two unbroken trials differ in something that may be trained.
  std::optional<std::pair<const Save*, std::vector<Change>>> first_noise_;
  Findings findings_;

  // These describe the present trial.
  Trial trial_ = Trial::Repeat;
  std::size_t restarts_ = 0;
  std::optional<std::int64_t> restarted_after_;
  std::map<Path, std::int64_t> steps_at_start_;  // Where each run stood when the job was started.
};

}  // namespace

Findings run_drill(const Options& options) { return Drill(options).run(); }

}  // namespace waypost::drill
