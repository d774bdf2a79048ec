#include "run/drill/job.hpp"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <span>
#include <string>
#include <system_error>

#include "catalog/folder.hpp"
#include "catalog/selection.hpp"
#include "io/crc32.hpp"
#include "io/durable.hpp"
#include "io/file_system.hpp"
#include "run/drill/channel.hpp"
#include "value/messages.hpp"

namespace waypost::drill {
namespace {

// Returns null outside a drill.
const Channel* job_channel() {
  // It is never destroyed, since a save may end while the process exits.
  static const Channel* const channel = [] {
    const char* scratch = std::getenv(kVariable);
    return scratch == nullptr || *scratch == '\0' ? nullptr : new Channel(scratch);
  }();
  return channel;
}

bool is_present(const Path& path) { return real_file_system().stat(path, Links::Keep).has_value(); }

bool is_a_run(const Path& folder) {
  return has_type(real_file_system(), folder, FileType::Directory) &&
         is_present(Folder{real_file_system(), folder}.state());
}

bool lies_in(const Path& path, const Path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first ==
         folder.end();
}

// Gives one spelling to all the names of a folder, whether or not it exists.
Path resolved(const Path& folder) {
  std::error_code failure;
  const Path canonical = std::filesystem::weakly_canonical(absolute_path(folder), failure);
  return absolute_path(failure ? folder : canonical);
}

std::string id_of(const Path& real) {
  return crc_text(crc32(std::as_bytes(std::span(real.native()))));
}

// A scratch run has the name of the real one, since a job may take its own name from that.
Path scratch_run_for(const Path& real) {
  return absolute_path(job_channel()->runs() / id_of(real) / real.filename());
}

bool is_known(const Path& real) { return is_present(job_channel()->known_runs() / id_of(real)); }

void make_known(const Path& real) {
  if (is_present(job_channel()->known_runs())) {  // Otherwise `post` has the better message.
    real_file_system().open(job_channel()->known_runs() / id_of(real), OpenMode::Update);
  }
}

struct Counterpart {
  Path real_run;
  Path scratch_run;
  Path path;  // In the scratch run.
};

// Returns nothing unless `path` lies in a real folder that the job opens as a run.
std::optional<Counterpart> counterpart_of(const Path& path) {
  if (!is_active() || path.empty()) {
    return std::nullopt;
  }
  // The last name is not resolved, since `latest` is a link.
  const Path whole = absolute_path(path);
  const Path real = resolved(whole.parent_path()) / whole.filename();
  if (lies_in(real, job_channel()->runs())) {
    return std::nullopt;
  }
  for (Path run = real.parent_path(); run.has_relative_path(); run = run.parent_path()) {
    if (is_known(run)) {
      const Path scratch = scratch_run_for(run);
      return Counterpart{run, scratch, scratch / real.lexically_relative(run)};
    }
  }
  return std::nullopt;
}

// The job may open this folder as a Run later. The drill then starts over, knowing the folder.
void report_look(const Path& real) {
  if (!lies_in(real, job_channel()->runs()) && is_a_run(real)) {
    job_channel()->post({.type = Event::Type::Looked, .path = real});
  }
}

}  // namespace

bool is_active() { return job_channel() != nullptr; }

Path folder_to_write(const Path& folder) {
  if (!is_active()) {
    return folder;
  }
  const Path real = resolved(folder);
  Path run = lies_in(real, job_channel()->runs()) ? real : scratch_run_for(real);
  make_known(real);
  job_channel()->post({Event::Type::Opened, run, real});
  return run;
}

Path folder_to_view(const Path& folder) {
  if (!is_active()) {
    return folder;
  }
  const Path real = resolved(folder);
  if (lies_in(real, job_channel()->runs()) || !is_known(real)) {
    report_look(real);
    return folder;
  }
  if (is_present(real)) {  // The job may have checked that, and expects to find a folder.
    make_directories(real_file_system(), scratch_run_for(real));
  }
  return scratch_run_for(real);
}

bool is_read_only(const Path& folder) {
  return is_active() && !lies_in(resolved(folder), job_channel()->runs());
}

Path file_to_write(const Path& path) {
  if (is_active() && !path.empty()) {
    // The job may not have opened the run yet.
    Path folder = resolved(absolute_path(path).parent_path());
    while (folder.has_relative_path() && !is_a_run(folder)) {
      folder = folder.parent_path();
    }
    if (folder.has_relative_path() && is_read_only(folder)) {
      make_known(folder);
    }
  }
  const auto counterpart = counterpart_of(path);
  return counterpart && path.has_filename() ? counterpart->path : path;
}

Path file_to_read(const Path& path) {
  const auto counterpart = counterpart_of(path);
  if (!counterpart) {
    if (is_active() && !path.empty()) {
      report_look(resolved(absolute_path(path).parent_path()));
    }
    return path;
  }
  const Path name = counterpart->path.stem();
  const bool is_input =
      name != "latest" && name != "best" && !is_present(counterpart->path) && is_present(path);
  return is_input ? path : counterpart->path;
}

Selector source_to_resume(const Path& run, const Selector& source) {
  const auto path = is_active() ? named_path(source) : std::nullopt;
  const auto counterpart = path ? counterpart_of(*path) : std::nullopt;
  if (!path || !counterpart) {
    return source;
  }
  if (is_present(counterpart->path)) {
    return counterpart->path;
  }
  if (counterpart->scratch_run != run || !is_a_run(counterpart->real_run)) {
    return file_to_read(*path);
  }
  job_channel()->post({Event::Type::Substituted, run, *path});
  return Which::Latest;
}

void report_resume(const Path& run, const std::optional<Checkpoint>& checkpoint) {
  if (is_active()) {
    job_channel()->post({Event::Type::Resumed, run, checkpoint ? checkpoint->path : Path(),
                         checkpoint ? checkpoint->step : 0});
  }
}

void stop_after_save(const Path& run, const Record& record, bool is_writer) {
  if (!is_active()) {
    return;
  }
  const std::string reply = compose("{}-{}", record.run_id, record.commit);
  if (is_writer) {
    job_channel()->post({Event::Type::Saved, run, run / record.name, record.step, reply});
  }
  job_channel()->await_reply(reply);
}

void refuse(std::string_view what) {
  if (is_active()) {
    const std::string message = compose(
        "{} is not a waypost.Run, so a drill cannot send its saves to a scratch folder", what);
    job_channel()->post({.type = Event::Type::Refused, .text = message});
    throw UsageError(message);
  }
}

}  // namespace waypost::drill
