// The output folder of a Hugging Face Trainer, which has a "checkpoint-<step>" folder for each
// save. To seal such a checkpoint is to commit it, by syncing its files and adding a manifest: its
// seal.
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

// For one thread at a time.
class TrainerFolder {
 public:
  // How long this object is the folder's writer.
  enum class Tenure : std::uint8_t { EachCall, Lifetime };

  // Creates the folder, and clears up after a kill. Throws as Catalog's constructor does.
  // `renames` says that folders will be renamed, as retiring and `publish` do.
  TrainerFolder(FileSystem& fs, const Path& path, bool renames = false,
                Tenure tenure = Tenure::EachCall);

  const Folder& folder() const { return catalog_.folder(); }

  // Makes the folder of that step durable and checksummed where it lies, and only then retires
  // sealed ones beyond the limit. The newest and the best stay, as do all that have no seal.
  void seal(const TrainerSave& save);

  // These three are for Tenure::Lifetime. None retires anything, so `seal` follows them.

  // Spares the next `publish` and `seal` reading a synced file, as long as the file is unchanged.
  void vouch_for(const Path& file, std::uint32_t crc);
  // Takes the paths of the trained tensors that hold NaN in the next checkpoint.
  void note_nan(std::vector<std::string> paths, bool is_widespread);
  // Seals a hidden folder, and renames it to the step's name, in place of any that has that name.
  // If that one is pinned and has other weights, it gets another name, and stays.
  Checkpoint publish(const Path& written, const TrainerSave& save);

 private:
  void seal_as_writer(const TrainerSave& save);
  void rescue_pinned(const TrainerSave& save, const std::vector<Member>& members);
  Draft draft_of(const TrainerSave& save);
  void add_members(const Path& root, const Path& below, std::vector<Member>& members);
  std::vector<Member> members_of(const Path& checkpoint);
  void retire(const TrainerSave& save);

  Catalog catalog_;
  const Tenure tenure_;
  std::vector<std::pair<FileInfo, std::uint32_t>> vouched_;
  std::optional<std::vector<std::string>> with_nan_;  // Until `seal`.
  bool may_excuse_nan_ = true;
  std::optional<std::uint64_t> published_;  // The last commit of `publish`, until `seal`.
};

// The newest folder that passes a check of every byte; nothing in a new run. Warns of those that it
// passes over, and changes nothing. Throws DamagedError if there are some and none is sound.
std::optional<Path> newest_sound_trainer_checkpoint(FileSystem& fs, const Path& path);

// Warns if the sealed checkpoint that a user has named to resume from is damaged or slim.
void check_named_checkpoint(FileSystem& fs, const Path& path);

// Throws DamagedError unless the weights in that checkpoint match its seal, if it has one.
void check_loaded_best(FileSystem& fs, const Path& path);

}  // namespace waypost
