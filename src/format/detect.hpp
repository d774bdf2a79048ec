// Tells formats apart by their contents.
#pragma once

#include "io/source.hpp"

namespace waypost {

enum class Format : std::uint8_t {
  TorchZip,
  TorchLegacy,
  Safetensors,
  ShardIndex,
  Distributed,
  SeveralFiles
};

// Names a format for people, as in "torch zip".
std::string_view format_name(Format format);

// This error says what the bytes are instead of a checkpoint, and what to do about it.
class NoCheckpoint : public DamagedError {
 public:
  using DamagedError::DamagedError;
};

// The bytes are in another program's format, which is no sign of damage.
class ForeignFormat : public NoCheckpoint {
 public:
  // The message is `where`, as in "in 'model.pt', ", and then "this is <description>".
  explicit ForeignFormat(std::string_view description, std::string_view where = "");

  const std::string& description() const { return description_; }

 private:
  std::string description_;
};

// Throws NoCheckpoint, which may be a ForeignFormat.
Format detect_format(const Source& source);

// A file that cannot be read does not count as a checkpoint.
bool is_checkpoint_file(FileSystem& fs, const Path& path);

}  // namespace waypost
