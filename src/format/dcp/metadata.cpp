#include "format/dcp/metadata.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <unordered_map>

#include "format/pickle/python_values.hpp"
#include "format/pickle/reader.hpp"
#include "format/pickle/writer.hpp"
#include "io/crc32.hpp"
#include "io/source.hpp"
#include "value/geometry.hpp"
#include "value/messages.hpp"
#include "value/parse.hpp"

namespace waypost {
namespace {

constexpr const char* kDcpClasses = "torch.distributed.checkpoint.metadata";
constexpr std::string_view kDcpTrailerMark = "\nwaypost ";
constexpr std::size_t kDcpTrailerBytes = kDcpTrailerMark.size() + kAttemptBytes + kCrcTextBytes;

class PlainDialect final : public PickleDialect {
 public:
  Value persistent(const Value& /*id*/) override {
    throw MismatchError("it holds a persistent id");
  }
  std::optional<Value> fold(const Object& /*call*/) override { return std::nullopt; }
};

Value dcp_instance(const char* name, Value state, const char* module = kDcpClasses) {
  return Object{Global{module, name}, Tuple{}, true, {}, std::move(state)};
}

Value torch_size(const Tensor::Shape& shape) {
  return Object{Global{"torch", "Size"}, Tuple{{shape_value(shape)}}};
}

Value describe_dcp_entry(const DcpEntry& entry) {
  if (!entry.dtype) {
    return dcp_instance("BytesStorageMetadata", {});
  }
  List chunks;
  for (const DcpChunk& chunk : entry.chunks) {
    chunks.items.push_back(dcp_instance(
        "ChunkStorageMetadata",
        Dict{{"offsets", torch_size(chunk.box.offsets)}, {"sizes", torch_size(chunk.box.sizes)}}));
  }
  const Value layout =
      Object{Global{"torch.serialization", "_get_layout"}, Tuple{{"torch.strided"}}};
  const Value contiguous = Object{Global{kDcpClasses, "_MEM_FORMAT_ENCODING"}, Tuple{{0}}};
  const Value dtype = Global{"torch", std::string(dtype_name(*entry.dtype))};
  const Value properties =
      dcp_instance("TensorProperties", Tuple{{dtype, layout, false, contiguous, false}});
  return dcp_instance("TensorStorageMetadata", Dict{{"properties", properties},
                                                    {"size", torch_size(entry.shape)},
                                                    {"chunks", std::move(chunks)}});
}

// None if the instance lacks it.
Value dcp_field(const Value& instance, const char* name) {
  const Value* found = instance.as<Object>().state.as<Dict>().find(name);
  return found == nullptr ? Value() : *found;
}

using DcpPlaces = std::map<std::pair<std::string, Tensor::Shape>, DcpChunk>;

DcpPlaces read_dcp_places(const Value& storage_data) {
  DcpPlaces places;
  for (const auto& [index, info] : storage_data.as<Dict>().entries) {
    const Value transforms = dcp_field(info, "transform_descriptors");
    if (!transforms.is_none()) {
      throw Error(
          "this folder was saved with an extension of torch.distributed.checkpoint, such as "
          "compression, which Waypost does not read; load it with torch and save it without");
    }
    DcpChunk place{{},
                   dcp_field(info, "relative_path").as_string(),
                   static_cast<std::uint64_t>(dcp_field(info, "offset").as_int()),
                   static_cast<std::uint64_t>(dcp_field(info, "length").as_int())};
    if (place.file.find_first_of(std::string_view("/\0", 2)) != std::string::npos ||
        place.file.find_first_not_of('.') == std::string::npos) {
      fail<MismatchError>("it names {}, which is no file in its folder", quote(place.file));
    }
    const Value offsets = dcp_field(index, "offset");
    places.emplace(std::pair(dcp_field(index, "fqn").as_string(),
                             offsets.is_none() ? Tensor::Shape() : shape_in(offsets)),
                   std::move(place));
  }
  return places;
}

// Each place serves once, so that a small pickle cannot stand for many chunks.
DcpChunk take_dcp_place(DcpPlaces& places, const std::string& key, Box box) {
  auto place = places.extract({key, box.offsets});
  if (place.empty()) {
    fail<MismatchError>("it does not say where {} is stored", quote(key));
  }
  place.mapped().box = std::move(box);
  return std::move(place.mapped());
}

void read_dcp_tensor(DcpEntry& entry, const Value& description, DcpPlaces& places) {
  const Value properties = dcp_field(description, "properties");
  const auto* listed = properties.as<Object>().state.get_if<Tuple>();
  const Value dtype = listed != nullptr && !listed->items.empty() ? listed->items.front()
                                                                  : dcp_field(properties, "dtype");
  entry.dtype = named_dtype(dtype.as<Global>());
  entry.shape = shape_in(dcp_field(description, "size"));
  Tensor whole;
  whole.dtype = *entry.dtype;
  whole.shape = entry.shape;
  whole.strides.assign(entry.shape.size(), 0);
  whole.storage = std::make_shared<Storage>(Storage{nullptr, item_size(whole.dtype), "cpu", {}});
  if (const auto problem = geometry_problem(whole)) {
    fail<MismatchError>("tensor {} {}", quote(entry.key), *problem);
  }
  const Value chunks = dcp_field(description, "chunks");
  for (const Value& chunk : chunks.as<List>().items) {
    Box box{shape_in(dcp_field(chunk, "offsets")), shape_in(dcp_field(chunk, "sizes"))};
    bool inside =
        box.offsets.size() == whole.shape.size() && box.sizes.size() == whole.shape.size();
    if (inside && std::find(box.sizes.begin(), box.sizes.end(), 0) != box.sizes.end()) {
      continue;
    }
    for (std::size_t d = 0; inside && d < whole.shape.size(); ++d) {
      inside = box.offsets[d] >= 0 && box.sizes[d] > 0 &&
               box.sizes[d] <= whole.shape[d] - box.offsets[d];
    }
    if (!inside) {
      fail<MismatchError>("a chunk lies outside tensor {}", quote(entry.key));
    }
    entry.chunks.push_back(take_dcp_place(places, entry.key, std::move(box)));
  }
}

std::vector<DcpEntry> read_dcp_entries(const Value& root) {
  DcpPlaces places = read_dcp_places(dcp_field(root, "storage_data"));
  // The paths are in the state's order, and the descriptions in that of the ranks.
  std::unordered_map<std::string, std::pair<std::size_t, Value>> paths;
  if (const Value planned = dcp_field(root, "planner_data"); planned.kind() == Kind::Dict) {
    for (const auto& [key, path] : planned.as<Dict>().entries) {
      if (key.kind() == Kind::String && path.kind() == Kind::Tuple) {
        paths.try_emplace(key.as_string(), paths.size(), path);
      }
    }
  }
  std::multimap<std::size_t, DcpEntry> ordered;
  const Value descriptions = dcp_field(root, "state_dict_metadata");
  for (const auto& [key, description] : descriptions.as<Dict>().entries) {
    DcpEntry entry{key.as_string()};
    if (description.as<Object>().type.as<Global>().name == "BytesStorageMetadata") {
      entry.chunks.push_back(take_dcp_place(places, entry.key, {}));
    } else {
      read_dcp_tensor(entry, description, places);
    }
    const auto path = paths.find(entry.key);
    entry.path = path == paths.end() ? Value() : path->second.second;
    ordered.emplace(path == paths.end() ? paths.size() : path->second.first, std::move(entry));
  }
  std::vector<DcpEntry> entries;
  entries.reserve(ordered.size());
  for (auto& [position, entry] : ordered) {
    entries.push_back(std::move(entry));
  }
  return entries;
}

}  // namespace

std::string dcp_member_name(std::int64_t rank, std::int64_t generation) {
  return compose("__{}_{}.distcp", rank, generation);
}

std::optional<std::int64_t> dcp_generation_of(std::string_view member_name) {
  if (!member_name.starts_with("__") || !member_name.ends_with(".distcp")) {
    return std::nullopt;
  }
  const std::string_view stem = member_name.substr(0, member_name.rfind('.'));
  return parse_whole<std::int64_t>(stem.substr(stem.rfind('_') + 1));
}

bool is_dcp_folder(FileSystem& fs, const Path& path) {
  return has_type(fs, path, FileType::Directory) &&
         (has_type(fs, path / kDcpMetadataName, FileType::Regular) ||
          has_type(fs, path / dcp_member_name(0), FileType::Regular));
}

std::string write_dcp_metadata(const DcpMetadata& metadata) {
  Dict descriptions;
  Dict paths;
  Dict places;
  for (const DcpEntry& entry : metadata.entries) {
    const Value key = entry.key;
    descriptions.entries.emplace_back(key, describe_dcp_entry(entry));
    paths.entries.emplace_back(key, entry.path);
    for (const DcpChunk& chunk : entry.chunks) {
      const Value offsets = entry.dtype ? torch_size(chunk.box.offsets) : Value();
      const Dict place{
          {"relative_path", chunk.file}, {"offset", chunk.offset}, {"length", chunk.length}};
      places.entries.emplace_back(
          dcp_instance("MetadataIndex", Dict{{"fqn", key}, {"offset", offsets}, {"index", {}}}),
          dcp_instance("_StorageInfo", place, "torch.distributed.checkpoint.filesystem"));
    }
  }
  std::string bytes =
      plain_pickle(dcp_instance("Metadata", Dict{{"state_dict_metadata", std::move(descriptions)},
                                                 {"planner_data", std::move(paths)},
                                                 {"storage_data", std::move(places)},
                                                 {"storage_meta", {}},
                                                 {"version", "1.0.0"}}));
  bytes.append(kDcpTrailerMark).append(metadata.attempt);
  return bytes + crc_text(crc32(bytes_of(bytes)));
}

DcpMetadata parse_dcp_metadata(std::string_view bytes) {
  DcpMetadata metadata;
  const std::string_view trailer =
      bytes.substr(bytes.size() - std::min(bytes.size(), kDcpTrailerBytes));
  if (trailer.size() == kDcpTrailerBytes && trailer.starts_with(kDcpTrailerMark)) {
    const std::string_view covered = bytes.substr(0, bytes.size() - kCrcTextBytes);
    if (!bytes.ends_with(crc_text(crc32(bytes_of(covered))))) {
      fail<DamagedError>("{} does not match its checksum", quote(kDcpMetadataName));
    }
    metadata.attempt = trailer.substr(kDcpTrailerMark.size(), kAttemptBytes);
  }
  CycleGuard cycles;
  PlainDialect dialect;
  try {
    metadata.entries = read_dcp_entries(parse_pickle(bytes, dialect, cycles).root);
  } catch (const MismatchError& error) {
    fail<DamagedError>("{} is malformed: {}", quote(kDcpMetadataName), error.what());
  } catch (const DamagedError& error) {
    fail<DamagedError>("in {}, {}", quote(kDcpMetadataName), error.what());
  }
  return metadata;
}

}  // namespace waypost
