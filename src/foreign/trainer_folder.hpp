// The output folder of a Hugging Face Trainer, which writes each "checkpoint-<step>" in place.
// To seal such a checkpoint is to commit it, by syncing its files and adding a manifest: its seal.
#pragma once

#include <optional>
#include <string>

#include "catalog/catalog.hpp"

namespace waypost {

// What the Trainer knows at a save.
struct TrainerSave {
  std::int64_t step = 0;
  Metrics metrics{};
  std::int64_t total_limit = 0;   // Counts the best. Below 1, all are kept.
  std::string best{};             // The name of the folder that the Trainer holds best, if any.
  std::optional<Best> ranking{};  // By which it does.
};

// For one thread at a time. Is the folder's writer only during a call.
class TrainerFolder {
 public:
  // Creates the folder, and clears up after a kill. Throws as Catalog's constructor does.
  // `retires` says that seals will come with a limit, for which folders must be renamed.
  TrainerFolder(FileSystem& fs, const Path& path, bool retires = false);

  // Makes the folder of that step durable and checksummed, and only then retires sealed ones beyond
  // the limit. The newest and the best stay, as do all that have no seal.
  void seal(const TrainerSave& save);

 private:
  void seal_as_writer(const TrainerSave& save);

  Catalog catalog_;
};

// The newest folder that passes a check of every byte; nothing in a new run. Warns of those that it
// passes over, and changes nothing. Throws DamagedError if there are some and none is sound.
std::optional<Path> newest_sound_trainer_checkpoint(FileSystem& fs, const Path& path);

// Throws DamagedError unless the weights in that checkpoint match its seal, if it has one.
void check_loaded_best(FileSystem& fs, const Path& path);

}  // namespace waypost
