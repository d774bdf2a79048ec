#include "run/files.hpp"

#include <cerrno>
#include <cstdlib>
#include <set>

#include "foreign/opening.hpp"
#include "format/safetensors/writer.hpp"
#include "io/durable.hpp"
#include "io/interruptible_mutex.hpp"
#include "io/late_upload.hpp"
#include "io/process.hpp"
#include "run/drill/job.hpp"
#include "run/save/writer.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

struct Shared {
  InterruptibleMutex turn;
  Writer writer{std::nullopt};
  std::mutex mutex;
  std::set<Path> swept;
};

Shared& shared() {
  [[maybe_unused]] static const int at_exit =
      std::atexit([] { per_process<Shared>().writer.join(); });
  return per_process<Shared>();
}

// Removes what killed saves left in a folder. Once is enough, and a listing can be slow.
void sweep_once(FileSystem& fs, const Path& folder) {
  if (const std::lock_guard lock(shared().mutex); !shared().swept.insert(folder).second) {
    return;
  }
  try {
    for (const std::string& name : fs.list(folder)) {
      if (is_scratch_name(name, Scratch::File) && is_orphaned(fs, folder / name)) {
        fs.remove(folder / name);
      }
    }
  } catch (const IoError&) {
    // The leftovers may be another user's, and the save does not depend on their removal.
  }
}

// A single file is not worth a probe: its own save finds out what the file system lacks.
void write_plain_file(FileSystem& fs, const Path& path, const Producer& produce,
                      Overwrite overwrite) {
  sweep_once(fs, path.parent_path());
  try {
    replace_file(fs, path, produce, Scratch::File, overwrite);
  } catch (const IoError& error) {
    if (!means_weak_file_system(error.code())) {
      throw;
    }
    throw IoError(error.code(), error.path(),
                  error.action() + " in this folder; save to a local disk, and copy the file");
  }
  warn_of_late_uploads(fs, path.parent_path());
}

SaveJob make_job(FileSystem& fs, const Value& value, const Path& given, Overwrite overwrite) {
  const Path path = absolute_path(drill::file_to_write(given));
  const auto existing = fs.stat(path, Links::Resolve);
  if (!given.has_filename() || (existing && existing->type == FileType::Directory)) {
    throw IoError(EISDIR, given, "expected the name of a file to save to");
  }
  if (existing && existing->type != FileType::Regular) {
    throw IoError(ESPIPE, given,
                  "a pipe or device cannot be replaced; name a regular file, or pass an open file "
                  "to waypost.save");
  }
  Plan plan = is_safetensors_name(path) ? plan_safetensors(value) : plan_torch_file({value});
  make_directories(fs, path.parent_path());
  return {quote_path(path.filename()), path, std::move(plan),
          [&fs, path, overwrite](const Producer& produce) {
            write_plain_file(fs, path, produce, overwrite);
          }};
}

}  // namespace

void save_file(FileSystem& fs, const Value& value, const Path& path, Feeder* feeder,
               Overwrite overwrite) {
  await_saves_to(path);  // A removal may be about to take the folder.
  SaveJob job = make_job(fs, value, path, overwrite);
  await_saves_to(path);  // A ".." leads somewhere only now that the folders are made.
  run_streaming(job, feeder);
}

Pending<Path> save_file_async(FileSystem& fs, const Value& value, const Path& path,
                              Feeder* feeder) {
  SaveJob job = make_job(fs, value, path, Overwrite::Yes);
  auto result = std::make_shared<const Path>(job.path);
  const std::lock_guard turn(shared().turn);
  return {shared().writer.submit(std::move(job), feeder, false), std::move(result)};
}

void remove_after_saves(FileSystem& fs, const Path& path) {
  const Path target = absolute_path(path);
  const auto remove = [&fs, target](bool all_saved) {
    if (!all_saved) {
      warn(compose("{} is kept, because a save before its removal failed", quote_path(target)));
      return;
    }
    try {
      remove_tree(fs, target);
    } catch (const IoError& error) {
      warn(compose("{} could not be removed: {}", quote_path(target), error.what()));
    }
  };
  const std::lock_guard turn(shared().turn);
  shared().writer.after_saves("the removal of " + quote_path(target.filename()), target, remove);
}

void finish_file_saves() {
  shared().writer.drain();
  shared().writer.throw_failure();
}

void release_file_staging() {
  const std::lock_guard turn(shared().turn);
  shared().writer.drain();
  shared().writer.release_memory();
}

void await_saves_to(const Path& path) {
  const Path whole = absolute_path(path);
  for (const Path& changing : shared().writer.unfinished_paths()) {
    if (depends_on(real_file_system(), whole, changing)) {
      return shared().writer.drain();
    }
  }
}

void save(const Value& value, const Path& path) {
  save_file(real_file_system(), value, path, nullptr);
}

Pending<Path> save_async(const Value& value, const Path& path) {
  return save_file_async(real_file_system(), value, path, nullptr);
}

Reader open_to_load(const Path& given, const LoadOptions& options) {
  const Path path = drill::file_to_read(given);
  await_saves_to(path);
  Reader reader = open_checkpoint(real_file_system(), path, check_if(options.verify),
                                  options.keys.value_or(std::vector<std::string>()));
  if (options.keys) {
    reader.select(*options.keys);
  }
  return reader;
}

Value load(const Path& path, const LoadOptions& options) {
  return open_to_load(path, options).load();
}

Report verify(const Path& given) {
  const Path path = drill::file_to_read(given);
  await_saves_to(path);
  return verify_checkpoint(real_file_system(), path);
}

}  // namespace waypost
