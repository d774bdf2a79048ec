// Finds out by experiment whether a job resumes exactly. The job's side is in run/drill/job.hpp.
//
// A trial runs the job from empty scratch runs. A start is one execution of the command, so a trial
// with restarts has several. The trials are:
//
//   1. Unbroken, for the saves that the other trials are compared with.
//   2. Unbroken again, to learn which entries differ even without a restart.
//   3. Killed and restarted after each save.
//   4. Killed and restarted after one early save, for a flaw that shows only several steps later.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ops/drill/findings.hpp"
#include "waypost/pending.hpp"

namespace waypost::drill {

struct Options {
  std::vector<std::string> command;  // The program and its arguments.
  std::size_t saves = 8;             // At least 2. Consecutive saves of one step count as one.
  // How long the job may take to reach a save. By default the first trial gets ten minutes, and the
  // others ten times as long as the first needed, but at least a minute.
  std::optional<Seconds> timeout{};
  std::vector<std::string> ignored{};  // Dotted names of entries that are not compared.
  std::function<void(const std::string&)> on_progress{};
};

// Works in a new folder under TMPDIR. That folder and all of the job's processes are gone when this
// returns or throws. The calling process must have no other thread. Throws IoError if the command
// cannot be run, or the scratch folder has too little room.
Findings run_drill(const Options& options);

}  // namespace waypost::drill
