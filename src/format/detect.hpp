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

// Throws NoCheckpoint.
Format detect_format(const Source& source);

// A file that cannot be read does not count as a checkpoint.
bool is_checkpoint_file(FileSystem& fs, const Path& path);

}  // namespace waypost
