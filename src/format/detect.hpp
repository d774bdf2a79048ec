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

// As in "torch zip".
std::string_view format_name(Format format);

// Says what the bytes are instead, and what to do about it.
class NoCheckpoint : public DamagedError {
 public:
  using DamagedError::DamagedError;
};

// Throws NoCheckpoint.
Format detect_format(const Source& source);

// False too if it cannot be read.
bool is_checkpoint_file(FileSystem& fs, const Path& path);

}  // namespace waypost
