#include "format/dcp/items.hpp"

#include <algorithm>

#include "format/torch/reader.hpp"
#include "format/zip/reader.hpp"
#include "io/threads.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

// An item has checksums for its own bytes. These blobs check the zip headers around the item.
void add_frames(const Blob& record, std::vector<Blob>& blobs) {
  blobs.push_back({record.name, record.source, record.offset, 0, 0, 0});
  blobs.back().before = record.before;
  blobs.push_back({record.name, record.source, record.offset + record.size, 0, 0, 0});
  blobs.back().after = record.after;
}

}  // namespace

DcpItems::Member DcpItems::open_member(const std::string& name) const {
  fs_.revalidate(folder_ / name);
  if (!fs_.stat(folder_ / name, Links::Resolve)) {
    throw DamagedError("the whole file is missing");
  }
  Member member{open_source(fs_, folder_ / name)};
  if (attempt_.empty()) {
    if (starts_like_ours(*member.source) || ends_like_ours(*member.source)) {
      fail<DamagedError>("Waypost's mark is there, but {} has lost its checksum, or is another's",
                         quote(kDcpMetadataName));
    }
    return member;
  }
  member.index = index_torch_zip(member.source, check_);
  member.author = author_of(member.index);
  if (member.author.attempt != attempt_) {
    throw DamagedError("the contents are those of another save");
  }
  if (dcp_member_name(member.author.rank, dcp_generation_of(name).value_or(0)) != name) {
    fail<DamagedError>("the contents are those of rank {}", member.author.rank);
  }
  for (const Blob& blob : member.index.blobs) {
    if (blob.name.starts_with(kItemFolder)) {
      member.records.emplace(blob.offset, &blob);
    }
  }
  return member;
}

const DcpItems::Member& DcpItems::member(const std::string& name) {
  auto found = members_.find(name);
  if (found == members_.end()) {
    try {
      found = members_.emplace(name, open_member(name)).first;
    } catch (const DamagedError& error) {
      fail<DamagedError>("in {}, {}", quote(name), error.what());
    }
    stored_bytes_ += found->second.source->size();
  }
  return found->second;
}

DcpItems::Item DcpItems::open_item(const Member& member, const DcpChunk& chunk) const {
  const std::uint64_t size = member.source->size();
  if (chunk.offset > size || chunk.length > size - chunk.offset) {
    throw DamagedError("the file is cut short");
  }
  const auto slice = slice_source(member.source, chunk.offset, chunk.length);
  Item item{chunk.length, index_torch_zip(slice, check_)};
  for (Blob& blob : item.index.blobs) {
    blob.source = member.source;
    blob.offset += chunk.offset;
  }
  if (!attempt_.empty()) {
    const auto record = member.records.find(chunk.offset);
    if (record == member.records.end() ||
        item.index.notes != item_stamp(member.author, record->second->name)) {
      throw DamagedError("another item lies in its place");
    }
    add_frames(*record->second, item.index.blobs);
  }
  return item;
}

const DcpItems::Item& DcpItems::item(const std::string& key, const DcpChunk& chunk) {
  poll_interrupt();
  const Member& holder = member(chunk.file);
  auto& opened = items_[chunk.file];
  const auto next = opened.lower_bound(chunk.offset);
  if (next != opened.end() && next->first == chunk.offset && next->second.length == chunk.length) {
    return next->second;
  }
  try {
    if ((next != opened.end() && next->first - chunk.offset < chunk.length) ||
        (next != opened.begin() &&
         chunk.offset - std::prev(next)->first < std::prev(next)->second.length)) {
      throw DamagedError("the item overlaps another");
    }
    Item& item = opened.emplace(chunk.offset, open_item(holder, chunk)).first->second;
    for (Blob& blob : item.index.blobs) {
      blob.name = compose("{}:{}", chunk.file, key);
    }
    return item;
  } catch (const DamagedError& error) {
    fail<DamagedError>("at {} in {}, {}", quote(key), quote(chunk.file), error.what());
  }
}

void DcpItems::hand_over(Index& whole) && {
  for (auto& [name, member] : members_) {
    std::vector<Blob> blobs;
    for (Blob& blob : member.index.blobs) {
      if (!blob.name.starts_with(kItemFolder)) {
        blob.name = compose("{}:{}", name, blob.name);
        blobs.push_back(std::move(blob));
      }
    }
    whole.cycles.absorb(member.index.cycles);
    for (auto& [offset, item] : items_[name]) {
      whole.cycles.absorb(item.index.cycles);
      whole.checksummed = whole.checksummed && item.index.checksummed;
      std::move(item.index.blobs.begin(), item.index.blobs.end(), std::back_inserter(blobs));
    }
    std::stable_sort(blobs.begin(), blobs.end(), [](const Blob& a, const Blob& b) {
      return a.offset - a.before.size < b.offset - b.before.size;
    });
    std::move(blobs.begin(), blobs.end(), std::back_inserter(whole.blobs));
  }
  members_.clear();
  items_.clear();
}

}  // namespace waypost
