// Single files, outside any run.
#pragma once

#include "format/reader.hpp"
#include "format/torch/writer.hpp"
#include "io/file_system.hpp"
#include "waypost/pending.hpp"

namespace waypost {

// Saving picks the format by the name.
inline bool is_safetensors_name(const Path& path) { return path.extension() == ".safetensors"; }

void save_file(FileSystem& fs, const Value& value, const Path& path, Feeder* feeder,
               Overwrite overwrite = Overwrite::Yes);
Pending<Path> save_file_async(FileSystem& fs, const Value& value, const Path& path, Feeder* feeder);

// Removes a file or folder in the background, once the background saves so far are durable. If one
// of them fails, or the removal does, it stays, with a warning. A missing name is no error.
void remove_after_saves(FileSystem& fs, const Path& path);

// Waits for the background saves and removals so far. Throws a failure that nobody was told of.
void finish_file_saves();
// Waits for them too, and then frees the staging that is kept for the next save.
void release_file_staging();

// Waits for the background saves and removals that affect `path`, however either was spelled.
void await_saves_to(const Path& path);

// Does all that `load` does before it reads the tensors.
Reader open_to_load(const Path& path, const LoadOptions& options);

}  // namespace waypost
