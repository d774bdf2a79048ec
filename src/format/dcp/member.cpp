#include "format/dcp/member.hpp"

#include <algorithm>
#include <unordered_map>

#include "format/pickle/python_values.hpp"
#include "format/pickle/writer.hpp"
#include "format/reader.hpp"
#include "format/torch/writer.hpp"
#include "format/zip/layout.hpp"
#include "format/zip/nested.hpp"
#include "value/geometry.hpp"
#include "value/messages.hpp"
#include "value/walk.hpp"

namespace waypost {
namespace {

template <class Read>
auto reading_the_table(const Read& read) {
  try {
    return read();
  } catch (const MismatchError& error) {
    fail<DamagedError>("its table of items is malformed: {}", error.what());
  }
}

// Each entry has one chunk.
std::vector<DcpEntry> entries_of(const Index& member, const std::string& file) {
  std::unordered_map<std::string_view, const Blob*> records;
  for (const Blob& blob : member.blobs) {
    records.emplace(blob.name, &blob);
  }
  return reading_the_table([&] {
    std::vector<DcpEntry> entries;
    for (const Value& row : member.root.at("items").as<List>().items) {
      const auto record = records.find(row.at("record").as_string());
      if (record == records.end()) {
        throw MismatchError("a record is missing");
      }
      DcpEntry& entry = entries.emplace_back(DcpEntry{row.at("key").as_string(), row.at("path")});
      DcpChunk chunk{{}, file, record->second->offset, record->second->size};
      if (const Value* dtype = row.as<Dict>().find("dtype")) {
        entry.dtype = dtype_from_name(dtype->as_string());
        entry.shape = shape_in(row.at("shape"));
        chunk.box = {shape_in(row.at("offsets")), shape_in(row.at("sizes"))};
      }
      entry.chunks.push_back(std::move(chunk));
    }
    return entries;
  });
}

}  // namespace

Value RankShare::by_key() const {
  Dict values;
  const auto add_all = [&](const Value& dict) {
    std::ranges::copy(dict.as<Dict>().entries, std::back_inserter(values.entries));
  };
  for (const Value& item : items.as<List>().items) {
    const auto& fields = item.as<Tuple>().items;
    const Value& value = fields.at(2);
    if (key_text(fields[1].as<Tuple>().items.at(0)) != kRanksEntry || value.kind() != Kind::Dict) {
      values.entries.emplace_back(fields[0], value);
      continue;
    }
    if (const Value* differing = value.as<Dict>().find(kDifferingEntry)) {
      add_all(*differing);
    }
    add_all(value);
  }
  return values;
}

std::vector<ZipInput> member_head(const Value& table, const std::string& notes,
                                  const std::string& info) {
  return {{std::string(kRecordEntry), tensor_of_bytes("")},
          {"data.pkl", tensor_of_bytes(plain_pickle(table))},
          {"byteorder", tensor_of_bytes("little")},
          {"version", tensor_of_bytes("3\n")},
          {std::string(kNotesEntry), tensor_of_bytes(notes)},
          {std::string(kInfoEntry), tensor_of_bytes(info)}};
}

std::string item_stamp(const Authorship& author, std::string_view record) {
  return compose("{}/{}/{}", author.attempt, author.rank, record);
}

Plan plan_dcp_member(const Authorship& author, const RankShare& share) {
  std::vector<NestedFile> files;
  std::unordered_map<const Tensor*, std::string> records;
  List table;
  for (const Value& item : share.items.as<List>().items) {
    const auto& fields = item.as<Tuple>().items;
    const Value& value = fields.at(2);
    const Tensor* tensor = fields.at(3).is_none() ? nullptr : value.get_if<Tensor>();
    std::string record = compose("{}{}", kItemFolder, files.size());
    if (tensor == nullptr || records.try_emplace(tensor, record).second) {
      files.push_back({record, plan_torch_file({value, item_stamp(author, record)})});
    } else {
      record = records.at(tensor);
    }
    Dict row{{"key", fields[0]}, {"path", fields[1]}, {"record", std::move(record)}};
    if (tensor != nullptr) {
      row.set("dtype", std::string(dtype_name(tensor->dtype)));
      row.set("shape", fields[3]);
      row.set("offsets", fields.at(4));
      row.set("sizes", shape_value(tensor->shape));
    }
    table.items.emplace_back(std::move(row));
  }
  const Value root = Dict{{"attempt", author.attempt},
                          {"rank", author.rank},
                          {"world_size", author.world_size},
                          {"outline", share.outline},
                          {"items", std::move(table)}};
  return plan_nested_zip(member_head(root, share.notes, share.info), std::move(files));
}

Authorship author_of(const Index& member) {
  return reading_the_table([&] {
    const Value& root = member.root;
    return Authorship{root.at("attempt").as_string(), root.at("rank").as_int(),
                      root.at("world_size").as_int()};
  });
}

Value outline_of(const Index& member) {
  return reading_the_table([&] {
    const Value& outline = member.root.at("outline");
    outline.as<Dict>();
    return outline;
  });
}

DcpMetadata describe_dcp_members(FileSystem& fs, const Path& folder,
                                 std::span<const std::string> names) {
  DcpMetadata metadata;
  std::unordered_map<std::string, std::size_t> positions;
  for (const std::string& name : names) {
    const Reader member(fs, folder / name, Check::WhatIsRead);
    metadata.attempt = author_of(member.index()).attempt;
    for (DcpEntry& entry : entries_of(member.index(), name)) {
      const auto [position, fresh] = positions.try_emplace(entry.key, metadata.entries.size());
      if (fresh) {
        metadata.entries.push_back(std::move(entry));
      } else {
        metadata.entries[position->second].chunks.push_back(std::move(entry.chunks.front()));
      }
    }
  }
  return metadata;
}

}  // namespace waypost
