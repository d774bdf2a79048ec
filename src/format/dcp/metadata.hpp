// The `.metadata` of a torch.distributed.checkpoint (DCP) folder says where each value is stored.
// An entry is one value of the flattened state, and a chunk is the block of an entry that one rank
// saved. A member is one rank's file. Each chunk is an item: a whole torch file inside a member.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "io/file_system.hpp"
#include "waypost/value.hpp"

namespace waypost {

inline constexpr const char* kDcpMetadataName = ".metadata";
inline constexpr std::size_t kAttemptBytes = 16;

// A member has a name that stock DCP would give it. Each rewrite of a folder raises the generation
// of its members, so that the new ones can lie beside the old.
std::string dcp_member_name(std::int64_t rank, std::int64_t generation = 0);
// Nothing for any other name.
std::optional<std::int64_t> dcp_generation_of(std::string_view member_name);

// A folder whose save was cut off counts too.
bool is_dcp_folder(FileSystem& fs, const Path& path);

// A block of a tensor.
struct Box {
  Tensor::Shape offsets;
  Tensor::Shape sizes;

  bool operator==(const Box&) const = default;
};

struct DcpChunk {
  Box box;  // Empty in an entry that is no tensor.
  std::string file{};
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
};

struct DcpEntry {
  std::string key;               // As in "model.0.weight".
  Value path{};                  // A Tuple of strings, and of integers for lists; or None.
  std::optional<DType> dtype{};  // Only for a tensor.
  Tensor::Shape shape{};
  std::vector<DcpChunk> chunks{};  // One, if it is no tensor.
};

struct DcpMetadata {
  std::vector<DcpEntry> entries;
  std::string attempt;  // What Waypost marked all the files of this save with. Empty for stock DCP.
};

// Writes stock DCP's pickle, and then the attempt and a checksum, which stock DCP never reads.
std::string write_dcp_metadata(const DcpMetadata& metadata);

// Builds none of the pickle's classes. Each box lies inside its tensor, and each file in the
// folder. Throws DamagedError, LimitError, or Error for an extension of the format.
DcpMetadata parse_dcp_metadata(std::string_view bytes);

}  // namespace waypost
