// What changes in a job that `waypost drill` has started. Each real folder that the job opens as a
// run is replaced by a scratch run, and the job stops after each save until the drill lets it go
// on.
//
// Outside a drill, these functions return their argument or do nothing. All are safe from any
// thread, and throw IoError if the drill's folder cannot be reached.
#pragma once

#include <optional>
#include <string_view>

#include "catalog/state/record.hpp"
#include "waypost/run.hpp"

namespace waypost::drill {

bool is_active();

// Returns the folder that a Run opens when it is given `folder`.
Path folder_to_write(const Path& folder);
// Returns the folder that a view opens. A run that the job only reads, such as a teacher's, stays.
Path folder_to_view(const Path& folder);
// Whether `folder` is a real one in a drill. Whatever would change a run there must be left undone.
bool is_read_only(const Path& folder);

// These two send a path inside one of the job's runs to the scratch run. A run into which the job
// writes a file becomes one of those. A file that only the real folder has is still read from
// there, since it may be an input, unless it is `latest` or `best`.
Path file_to_write(const Path& path);
Path file_to_read(const Path& path);

// Returns what the scratch run `run` resumes from. A job that finds a checkpoint of its real run by
// itself, and names it, gets the scratch run's newest.
Selector source_to_resume(const Path& run, const Selector& source);
void report_resume(const Path& run, const std::optional<Checkpoint>& checkpoint);

// Every rank calls this once the save is durable. It returns when the drill lets the job go on.
void stop_after_save(const Path& run, const Record& record, bool is_writer);

// For a way of saving that is no Run, and so would write to its real folder. Tells the drill, and
// throws UsageError. `what` names that way.
void refuse(std::string_view what);

}  // namespace waypost::drill
