// What a checkpoint says of the job that saved it: its config, its git commit, and the versions of
// its libraries. Checkpoints get published, so it holds no command line, environment, host or user.
#pragma once

#include <future>
#include <optional>
#include <string>
#include <vector>

#include "format/index.hpp"

namespace waypost {

class RunInfo {
 public:
  // `config` is None, or plain data: numbers, strings, lists and dicts. Otherwise this throws
  // UsageError. The commit is that of the first of `code_folders` that lies in a git repository.
  RunInfo(const Value& config, const Dict& versions, const std::vector<Path>& code_folders);

  // The bytes that go into each checkpoint. The first call may wait for git.
  const std::string& stored() const { return stored_.get(); }
  // A warning that lists how the config differs from that of a checkpoint, if both have one.
  std::optional<std::string> config_changes(const Index& checkpoint) const;

 private:
  Value config_;
  std::shared_future<std::string> stored_;
};

// Returns a Dict of plain data with "config", "git" and "versions". They are None, None and empty
// for a file that records none. Throws DamagedError.
Value read_info(const Index& checkpoint);

}  // namespace waypost
