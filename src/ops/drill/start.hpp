// One start of the job, followed from save to save.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ops/drill/output.hpp"
#include "ops/drill/process.hpp"
#include "ops/drill/workspace.hpp"
#include "waypost/pending.hpp"

namespace waypost::drill {

// A workspace has one Start at a time. Destroying the Start kills the job.
class Start {
 public:
  enum class End : std::uint8_t {
    Finished,  // The command ended with status 0.
    Failed,
    Hung,
    Refused,     // The job saves in a way that cannot be redirected.
    SawRealRun,  // The job read a real run before opening it. The next start will not.
  };

  Start(Workspace& workspace, const std::vector<std::string>& command, Seconds timeout);

  // Lets the job go on from the save that was returned last, and returns the
  // next. The job then waits. If there is no further save, the job is killed and `end` says why.
  std::optional<Event> next_save();
  // Kills the job, and reads what it has printed.
  Output stop();

  End end() const { return end_; }
  // Completes a sentence that begins "The job", or for a refusal is the reason.
  const std::string& end_detail() const { return end_detail_; }
  Seconds longest_wait() const { return longest_wait_; }
  // The real folder of each scratch run that the job has opened.
  const std::map<Path, Path>& opened() const { return opened_; }
  // Returns the job's first resume of a scratch run, or null.
  const Event* resume_of(const Path& run) const;
  // A checkpoint of the real run that the job asked to resume from.
  const std::optional<Path>& substituted() const { return substituted_; }

 private:
  // Returns false if the start cannot go on.
  bool note(const Event& event);
  std::nullopt_t finish(End end, std::string detail);

  Workspace& workspace_;
  const Seconds timeout_;
  JobProcess process_;
  std::optional<std::string> awaited_reply_;
  Seconds longest_wait_{0};
  End end_ = End::Finished;
  std::string end_detail_;
  std::map<Path, Path> opened_;
  std::map<Path, Event> resumes_;
  std::set<Path> looked_at_;
  std::optional<Path> substituted_;
};

}  // namespace waypost::drill
