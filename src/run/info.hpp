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

// The config of a run's file or distributed folder, read without the checkpoint's own pickle. None
// if there is none to be found that way. Throws DamagedError or IoError.
Value peek_config(FileSystem& fs, const Path& checkpoint);

// Copies plain data, with lists in place of tuples. Throws UsageError or LimitError for other data.
Value plain_copy(const Value& value);
// Whether a resume would take two such values for the same setting, as it does 1 and 1.0.
bool is_same_config(const Value& a, const Value& b);

}  // namespace waypost
