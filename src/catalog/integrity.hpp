// Whether a checkpoint's bytes are the ones that were saved. Functions throw IoError.
#pragma once

#include <optional>
#include <string>

#include "catalog/folder.hpp"
#include "catalog/state/record.hpp"
#include "waypost/files.hpp"

namespace waypost {

struct Entry;

inline constexpr const char* kUnreadableRecord = "its record is unreadable";

// What this process knows of a checkpoint's bytes. A rescan keeps it while the files are unchanged.
// Only a Sound checkpoint may be the reason to retire another.
class Integrity {
 public:
  static Integrity sound() { return {State::Sound, {}}; }
  static Integrity damaged(std::string reason) { return {State::Damaged, std::move(reason)}; }
  static Integrity from(const Report& report) {
    return report.ok() ? sound() : damaged(report.problems.front());
  }
  Integrity() = default;  // Unchecked.

  bool is_sound() const { return state_ == State::Sound; }
  bool is_damaged() const { return state_ == State::Damaged; }
  // Empty unless it is damaged.
  const std::string& reason() const { return reason_; }

 private:
  enum class State : std::uint8_t { Unchecked, Sound, Damaged };

  Integrity(State state, std::string reason) : state_(state), reason_(std::move(reason)) {}

  State state_ = State::Unchecked;
  std::string reason_;
};

// The size and checksum by which a manifest knows a file.
Member describe_member(FileSystem& fs, const Path& path, std::string name);

// The same for a file that is imported. Reads only its end, which in a zip lists every checksum.
Member describe_old_file(FileSystem& fs, const Path& path, std::string name);
// Whether that is the file which the member describes. Reads all of it only if it must.
bool is_member(FileSystem& fs, const Path& path, const Member& member);

// What is wrong with the manifest in a checkpoint's own folder, or which member is not the one that
// it describes. Reads only the end of a member that has a trailer.
std::optional<std::string> manifest_problem(FileSystem& fs, const Path& path);

// Turns the report on a file into that on the checkpoint which was saved under the file's name. If
// the file is foreign, the checkpoint is lost, and that counts as damage.
Report as_own_checkpoint(Report report);

// Reads every byte of every member.
Report verify_entry(const Folder& folder, const Entry& entry);

}  // namespace waypost
