// The views of all the runs below a folder.
#include "foreign/run_search.hpp"
#include "value/messages.hpp"
#include "waypost/run.hpp"

namespace waypost {

std::vector<RunView> runs(const Path& path) {
  const FoundRuns found = find_runs(existing_folder(real_file_system(), path));
  for (const std::string& problem : found.passed_over) {
    warn(problem);
  }
  std::vector<RunView> views;
  views.reserve(found.runs.size());
  for (const FoundRun& run : found.runs) {
    views.push_back(open(run.path));
  }
  return views;
}

}  // namespace waypost
