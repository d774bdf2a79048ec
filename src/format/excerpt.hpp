// An excerpt is a copy of a Waypost file that has only some of its top-level entries. The tensors'
// bytes pass through a few small buffers, and are checked as they are read.
#pragma once

#include <deque>
#include <set>
#include <string>

#include "format/blob_parts.hpp"
#include "format/index.hpp"
#include "io/plan.hpp"
#include "io/sink.hpp"

namespace waypost {

// Members throw DamagedError or IoError.
class Excerpt final : Feeder {
 public:
  using Names = std::set<std::string>;

  // Of a torch file. The copy has this catalog record.
  Excerpt(FileSystem& fs, const Path& file, const Names& wanted, std::string record);
  // Of one rank's member of a distributed checkpoint.
  Excerpt(FileSystem& fs, const Path& member, const Names& wanted);

  // The top-level entries of the original. Of the members, only that of rank 0 knows them all.
  const Names& present() const { return present_; }
  std::uint64_t size_bytes() const { return plan_.size; }
  // Call it once.
  void write(Sink& sink);

 private:
  Index& open(const std::shared_ptr<const Source>& source);
  void keep_wanted(Dict& dict, const Names& wanted);
  Plan plan_own_item(const Blob& item, const Names& wanted);
  void feed(const std::shared_ptr<Buffer>& buffer, std::span<const FeedRequest> requests) override;

  std::deque<Index> indexes_;
  std::unordered_map<const Storage*, const Blob*> blobs_;
  Names present_;
  Plan plan_;
  BlobPartReader reader_;
};

}  // namespace waypost
