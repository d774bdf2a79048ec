// What a report takes from the job's standard output and standard error.
#pragma once

#include <string>
#include <vector>

#include "waypost/errors.hpp"

namespace waypost::drill {

struct Output {
  std::vector<std::string> last_lines{};
  std::vector<std::string> warnings{};  // Waypost's, and Python's UserWarnings. Each comes once.
  // The first line that names a Python exception. A launcher's own report may have pushed it out of
  // the last lines.
  std::string first_error{};
};

Output read_output(const Path& file);

}  // namespace waypost::drill
