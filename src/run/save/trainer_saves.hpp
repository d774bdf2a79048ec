// Writes a Hugging Face Trainer's checkpoints, in the background or while the Trainer waits.
//
// A save takes these steps:
//   1. `begin` waits for the save before.
//   2. The Trainer writes its small files to a new folder below `scratch()`, and hands each large
//      file of that folder to `write`.
//   3. `publish` seals the folder, and gives it its name by one rename.
//   4. Older checkpoints are retired: in the background, or by `seal` if the Trainer waited. That
//      lets the Trainer's callbacks change the files first.
#pragma once

#include "foreign/trainer_folder.hpp"
#include "run/save/writer.hpp"

namespace waypost {

// Is the folder's writer until it is destroyed. For one thread at a time.
class TrainerSaves {
 public:
  // Throws as TrainerFolder's constructor does.
  TrainerSaves(FileSystem& fs, const Path& path);

  // A hidden folder that may not exist yet. It is removed with this object, or by the next writer.
  const Path& scratch() const { return scratch_.path(); }

  // Throws the failure of the save before, if nobody was told of it.
  void begin(std::int64_t step, bool blocking);
  // Picks the format by the name. Returns once `value` is no longer needed. `trained` has its keys
  // under which NaN means a divergence.
  void write(const Value& value, const Path& file, Feeder* feeder,
             std::vector<std::string> trained = {});
  // `written` is the only entry of a folder in `scratch()`. That folder is removed afterwards.
  void publish(const Path& written, const TrainerSave& save);
  // Also serves a checkpoint that the Trainer has written in place.
  void seal(const TrainerSave& save);

  // Returns once every save is durable, or throws its failure.
  void wait();

 private:
  TrainerFolder folder_;  // The background thread uses it until `writer_` has drained.
  ScratchGuard scratch_;
  std::string label_;
  bool blocking_ = false;
  // The background thread uses these three.
  std::vector<std::string> with_nan_;
  bool is_nan_widespread_ = false;
  OnceWarner warn_once_;
  Writer writer_{std::nullopt};  // It comes last, so that it drains before the rest goes.
};

}  // namespace waypost
