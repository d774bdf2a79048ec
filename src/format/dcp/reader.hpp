// Indexes a DCP folder, Waypost's or stock, as one nested state with its tensors joined.
#pragma once

#include <map>

#include "format/dcp/member.hpp"
#include "format/index.hpp"

namespace waypost {

// What one rank needs of a folder.
struct RankView {
  struct Block {
    Tensor::Shape shape;  // Of the whole tensor. One that was saved in another shape comes whole.
    Box box;
  };

  // If as many ranks saved it, this one's own entries join the top level. The others' are left out.
  std::int64_t rank = 0;
  std::int64_t world_size = 1;
  std::map<std::string, Block> blocks{};  // By key.
};

// These throw DamagedError, LimitError or IoError.
DcpMetadata read_dcp_metadata(FileSystem& fs, const Path& folder);
// Opens only the members that hold something in `view`. Without a view, opens every member.
Index index_dcp(FileSystem& fs, const Path& folder, const DcpMetadata& metadata, bool check,
                const RankView* view = nullptr);

}  // namespace waypost
