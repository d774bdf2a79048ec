#include "format/excerpt.hpp"

#include "format/dcp/member.hpp"
#include "format/torch/reader.hpp"
#include "format/torch/writer.hpp"
#include "format/zip/nested.hpp"
#include "io/parallel_write.hpp"
#include "value/messages.hpp"
#include "value/walk.hpp"

namespace waypost {

Excerpt::Excerpt(FileSystem& fs, const Path& file, const Names& wanted, std::string record) {
  const Index& index = open(open_source(fs, file));
  keep_wanted(index.root.as<Dict>(), wanted);
  plan_ = plan_torch_copy({index.root, index.notes, index.info}, std::move(record));
}

// An item is copied byte for byte, but for the one that holds what the rank saved for itself.
Excerpt::Excerpt(FileSystem& fs, const Path& member, const Names& wanted) {
  const Index& index = open(open_source(fs, member));
  Names tops = wanted;
  tops.insert(kRanksEntry);
  if (auto* outline = index.root.at("outline").get_if<Dict>()) {
    keep_wanted(*outline, tops);
  }
  const auto top_of = [](const Value& row) {
    return key_text(row.at("path").as<Tuple>().items.at(0));
  };
  auto& rows = index.root.at("items").as<List>().items;
  std::erase_if(rows, [&](const Value& row) { return !tops.contains(top_of(row)); });
  std::unordered_map<std::string, std::string> top_by_record;
  for (const Value& row : rows) {
    top_by_record.emplace(row.at("record").as_string(), top_of(row));
  }

  std::vector<ZipInput> copied = member_head(index.root, index.notes, index.info);
  std::vector<NestedFile> own;
  for (const Blob& blob : index.blobs) {
    const auto top = top_by_record.find(blob.name);
    if (top == top_by_record.end()) {
      continue;
    }
    if (top->second == kRanksEntry) {
      own.push_back({blob.name, plan_own_item(blob, wanted)});
    } else {
      copied.push_back(
          {blob.name, Tensor::view(nullptr, DType::UInt8, {static_cast<std::int64_t>(blob.size)})});
      blobs_.emplace(copied.back().contents.storage.get(), &blob);
    }
  }
  plan_ = plan_nested_zip(std::move(copied), std::move(own));
}

Plan Excerpt::plan_own_item(const Blob& item, const Names& wanted) {
  const Index& index = open(slice_source(item.source, item.offset, item.size));
  Dict& own = index.root.as<Dict>();
  if (const Value* differing = own.find(kDifferingEntry)) {
    std::erase_if(differing->as<Dict>().entries, [&](const Dict::Entry& entry) {
      const std::string key = key_text(entry.first);
      return !wanted.contains(key.substr(0, key.find('.')));
    });
  }
  Names tops = wanted;
  tops.insert(kDifferingEntry);
  keep_wanted(own, tops);
  return plan_torch_copy({index.root, index.notes}, "");
}

Index& Excerpt::open(const std::shared_ptr<const Source>& source) {
  Index& index = indexes_.emplace_back(index_torch_zip(source, true));
  for (const Blob& blob : index.blobs) {
    if (blob.storage) {
      blobs_.emplace(blob.storage.get(), &blob);
    }
  }
  return index;
}

void Excerpt::keep_wanted(Dict& dict, const Names& wanted) {
  std::erase_if(dict.entries, [&](const Dict::Entry& entry) {
    return !wanted.contains(*present_.insert(key_text(entry.first)).first);
  });
}

void Excerpt::write(Sink& sink) { stream(plan_, sink, this); }

void Excerpt::feed(const std::shared_ptr<Buffer>& /*buffer*/,
                   std::span<const FeedRequest> requests) {
  std::vector<BlobPart> parts;
  for (const auto& [part, from, into] : requests) {
    parts.push_back({blobs_.at(part->source.storage.get()), from, into});
  }
  if (const auto damaged = reader_.read(parts, true); !damaged.empty()) {
    throw DamagedError(StorageNames(indexes_.front().root).mismatch(*damaged.front()));
  }
}

}  // namespace waypost
