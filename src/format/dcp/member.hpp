// One rank's file in a DCP folder that Waypost wrote. It is a zip with a trailer, whose pickle
// lists its items, and whose records "items/N" are those items.
#pragma once

#include "format/dcp/metadata.hpp"
#include "format/index.hpp"
#include "format/zip/writer.hpp"

namespace waypost {

inline constexpr std::string_view kItemFolder = "items/";
// The top-level Dict of what each rank saved for itself.
inline constexpr const char* kRanksEntry = "ranks";
// In there, a Dict of the rank's own values for shared entries, by their dotted keys.
inline constexpr const char* kDifferingEntry = "differing.entries";

// An attempt is the id that all ranks give to the files of one save. Files of different attempts
// never make one checkpoint.
struct Authorship {
  std::string attempt;
  std::int64_t rank = 0;
  std::int64_t world_size = 1;
};

// What a rank writes.
struct RankShare {
  // A List of Tuples (key, path, value, shape, offsets). The last two place a value in a larger
  // tensor, and are None for what is no torch tensor.
  Value items;
  // The state's containers, with "\0" and its key in place of each entry. Only rank 0 has one.
  Value outline;
  std::string notes;  // These three are as in Document.
  std::string info{};
  std::vector<std::string> trained{};

  // The values under their dotted keys, with the rank's own as if they lay at the top level.
  Value by_key() const;
};

// A tensor that comes under several keys is stored once. Throws UsageError or LimitError.
Plan plan_dcp_member(const Authorship& author, const RankShare& share);

// These take the index of a member, and throw DamagedError.
Authorship author_of(const Index& member);
Value outline_of(const Index& member);

// The records that a member begins with. `table` is the root of its pickle.
std::vector<ZipInput> member_head(const Value& table, const std::string& notes,
                                  const std::string& info);

// Describes these members of a folder, in the order of their ranks. Throws DamagedError or IoError.
DcpMetadata describe_dcp_members(FileSystem& fs, const Path& folder,
                                 std::span<const std::string> names);

// An item stores this stamp as its notes, so that another item cannot pass in its place.
std::string item_stamp(const Authorship& author, std::string_view record);

}  // namespace waypost
