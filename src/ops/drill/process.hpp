// One start of the user's command, with all the processes that it starts in turn.
//
// A supervisor process stands between the drill and the command. It adopts every orphan below it,
// so the job's processes are exactly its descendants, whichever session they move to. It kills them
// all when the drill asks, or when the drill itself dies. No other process is ever signalled.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "waypost/errors.hpp"

namespace waypost::drill {

// The constructor forks, so the calling process must have no other thread at that time.
class JobProcess {
 public:
  // The command reads from /dev/null and prints to the file `output`. It is told of `scratch`,
  // which the supervisor removes if the drill dies. Throws IoError if the command cannot be run.
  JobProcess(const std::vector<std::string>& command, const Path& scratch, const Path& output);
  JobProcess(const JobProcess&) = delete;
  JobProcess& operator=(const JobProcess&) = delete;
  ~JobProcess() { kill(); }

  // Returns the status that `waitpid` gave, once the command itself has ended. Otherwise it returns
  // nothing, after a wait of a few milliseconds.
  std::optional<int> poll_end();
  // Returns once all of the job's processes are gone.
  void kill();

 private:
  int supervisor_ = -1;
  int socket_ = -1;
};

// Words a status of `waitpid`, as in "ended with status 3" or "was killed by signal 9".
std::string end_text(int status);

}  // namespace waypost::drill
