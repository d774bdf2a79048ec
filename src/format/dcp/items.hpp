// Opens the members and items of a DCP folder, each once and only when it is needed.
#pragma once

#include <map>

#include "format/dcp/member.hpp"

namespace waypost {

// `member` and `item` throw DamagedError or IoError. metadata.hpp defines the terms.
class DcpItems {
 public:
  struct Member {
    std::shared_ptr<const Source> source;
    // These are set only for a member that Waypost wrote.
    Index index{};
    Authorship author{};
    std::map<std::uint64_t, const Blob*> records{};  // The items, by offset.
  };

  struct Item {
    std::uint64_t length = 0;
    Index index;  // Its blobs lie in the member.
  };

  DcpItems(FileSystem& fs, Path folder, std::string attempt, bool check)
      : fs_(fs), folder_(std::move(folder)), attempt_(std::move(attempt)), check_(check) {}

  const Member& member(const std::string& name);
  // `key` names the item in messages.
  const Item& item(const std::string& key, const DcpChunk& chunk);

  // This is the total size of the members that were opened so far.
  std::uint64_t stored_bytes() const { return stored_bytes_; }
  // Gives `whole` the blobs and cycles of all that was opened.
  void hand_over(Index& whole) &&;

 private:
  Member open_member(const std::string& name) const;
  Item open_item(const Member& member, const DcpChunk& chunk) const;

  FileSystem& fs_;
  Path folder_;
  std::string attempt_;
  bool check_;
  std::map<std::string, Member> members_;
  std::map<std::string, std::map<std::uint64_t, Item>> items_;  // By member and offset.
  std::uint64_t stored_bytes_ = 0;
};

}  // namespace waypost
