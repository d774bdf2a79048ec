// For the commands that act on one checkpoint of a run.
#pragma once

#include "command.hpp"
#include "json_output.hpp"
#include "waypost/run.hpp"

namespace waypost::cli {

// A checkpoint's path, or a run and then a step, "best" or "latest".
class Choice {
 public:
  // They point into this object.
  std::vector<Parameter> parameters();
  Selector selector() const;
  RunView run() const;

 private:
  std::string path_;
  std::optional<std::string> which_;
};

Json checkpoint_json(const Checkpoint& checkpoint);

}  // namespace waypost::cli
