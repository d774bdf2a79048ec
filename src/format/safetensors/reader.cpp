#include "format/safetensors/reader.hpp"

#include <algorithm>
#include <charconv>
#include <map>

#include "format/json.hpp"
#include "format/little_endian.hpp"
#include "format/safetensors/layout.hpp"
#include "io/crc32.hpp"
#include "value/dtype_table.hpp"
#include "value/limits.hpp"
#include "value/messages.hpp"
#include "value/parse.hpp"

namespace waypost {
namespace {

constexpr const char* kHeader = "the header record";

using Metadata = std::map<std::string, std::string>;

DType read_dtype(const std::string& tensor, const std::string& name) {
  for (const DTypeInfo& info : dtype_table()) {
    if (!name.empty() && info.safetensors_name == name) {
      return info.dtype;
    }
  }
  fail<DamagedError>("tensor {} has the dtype {}, which this version of Waypost does not know",
                     quote(tensor), quote(name));
}

SafetensorsEntry read_entry(const std::string& name, const Value& fields) {
  SafetensorsEntry entry{name, read_dtype(name, fields.at("dtype").as_string()), {}};
  const auto& sizes = fields.at("shape").as<List>().items;
  if (sizes.size() > kMaxDimensions) {
    fail<LimitError>("tensor {} has more than {} dimensions", quote(name), kMaxDimensions);
  }
  for (const Value& size : sizes) {
    entry.shape.push_back(size.as_int());
  }
  if (entry.dtype == DType::Float4E2M1FNX2) {  // The file counts values, and torch counts pairs.
    if (entry.shape.empty() || entry.shape.back() % 2 != 0) {
      fail<DamagedError>("tensor {} has an odd number of 4-bit values in a row", quote(name));
    }
    entry.shape.back() /= 2;
  }
  const auto& range = fields.at("data_offsets").as<List>().items;
  if (range.size() != 2 || range[0].as_int() < 0 || range[1].as_int() < range[0].as_int()) {
    fail<DamagedError>("tensor {} has impossible offsets", quote(name));
  }
  entry.offset = static_cast<std::uint64_t>(range[0].as_int());
  entry.size = static_cast<std::uint64_t>(range[1].as_int()) - entry.offset;
  return entry;
}

void read_header(const std::string& text, std::vector<SafetensorsEntry>& entries,
                 Metadata& metadata) {
  const Value header = parse_json(text, kHeader);
  std::string where = kMetadataKey;
  try {
    for (const auto& [key, fields] : header.as<Dict>().entries) {
      where = key.as_string();
      if (where != kMetadataKey) {
        entries.push_back(read_entry(where, fields));
      } else if (!fields.is_none()) {
        for (const auto& [name, value] : fields.as<Dict>().entries) {
          metadata[name.as_string()] = value.as_string();
        }
      }
    }
  } catch (const MismatchError& error) {
    fail<DamagedError>("{} is malformed at {}: {}", kHeader, quote(where), error.what());
  }
}

Tensor make_tensor(const SafetensorsEntry& entry) {
  try {
    Tensor tensor = Tensor::view(nullptr, entry.dtype, entry.shape);
    if (tensor.size_bytes() == entry.size) {
      return tensor;
    }
  } catch (const UsageError&) {
    // Reported below.
  }
  fail<DamagedError>("the shape of tensor {} does not fit its {} bytes", quote(entry.name),
                     entry.size);
}

// The tensors must cover the data exactly, so that nothing can hide in it.
void check_coverage(const std::vector<Blob>& blobs, std::uint64_t position, std::uint64_t end) {
  for (const Blob& blob : blobs) {
    if (blob.offset != position) {
      fail<DamagedError>("tensor {} overlaps another, or follows a gap", quote(blob.name));
    }
    if (blob.size > end - position) {
      fail<DamagedError>("the file is cut short after {} bytes, inside tensor {}", end,
                         quote(blob.name));
    }
    position += blob.size;
  }
  if (position != end) {
    fail<DamagedError>("{} bytes follow the last tensor", end - position);
  }
}

bool is_digest_sound(const std::vector<SafetensorsEntry>& entries, Metadata& metadata) {
  return metadata[kCrcsKey].size() == kCrcTextBytes * entries.size() &&
         metadata[kDigestKey] ==
             safetensors_digest(entries, {metadata["format"], metadata[kVersionKey],
                                          metadata[kCrcsKey], metadata[kTraitsKey]});
}

// `blobs` and `tensors` are in the order of the header.
void apply_own_metadata(std::span<const std::size_t> by_name, Metadata& metadata,
                        std::vector<Blob>& blobs, std::vector<Dict::Entry>& tensors) {
  if (const int version = parse_whole<int>(metadata[kVersionKey]).value_or(0);
      version < 1 || version > kFormatVersion) {
    fail<Error>("the file has format version {}; upgrade Waypost to read it",
                printable(metadata[kVersionKey]));
  }
  const std::string_view crcs = metadata[kCrcsKey];
  std::string_view traits = metadata[kTraitsKey];
  for (std::size_t rank = 0; rank < by_name.size(); ++rank) {
    const std::string_view crc = crcs.substr(rank * kCrcTextBytes, kCrcTextBytes);
    std::from_chars(crc.begin(), crc.end(), blobs[by_name[rank]].crc.emplace(), 16);

    auto& tensor = tensors[by_name[rank]].second.as<Tensor>();
    std::string_view trait = traits.substr(0, traits.find(','));
    traits.remove_prefix(std::min(trait.size() + 1, traits.size()));
    if (trait.starts_with('n')) {
      tensor.role = Tensor::Role::NumPy;
      trait.remove_prefix(1);
    }
    std::size_t twin = rank;
    std::from_chars(trait.begin(), trait.end(), twin);
    if (twin < rank) {
      const auto& original = tensors[by_name[twin]].second.as<Tensor>();
      if (original.size_bytes() == tensor.size_bytes() && original.role == tensor.role &&
          blobs[by_name[twin]].crc == blobs[by_name[rank]].crc) {
        tensor.storage = original.storage;
        blobs[by_name[rank]].storage = nullptr;  // A second copy, for other readers.
      }
    }
  }
}

}  // namespace

Index index_safetensors(const std::shared_ptr<const Source>& source, bool check) {
  const std::string start = source->read_string(0, sizeof(std::uint64_t));
  const auto header_size = Cursor(start, kHeader).get<std::uint64_t>();
  if (header_size > source->size() - start.size()) {
    fail<DamagedError>("the file is cut short, inside {}", kHeader);
  }
  if (header_size > kMaxSafetensorsHeaderBytes) {
    fail<LimitError>("{} is larger than {} bytes", kHeader, kMaxSafetensorsHeaderBytes);
  }
  std::vector<SafetensorsEntry> entries;
  Metadata metadata;
  read_header(source->read_string(start.size(), header_size), entries, metadata);
  const std::vector<std::size_t> by_name = order_by_name(entries);
  if (const std::string* name = repeated_name(entries, by_name)) {
    fail<DamagedError>("there are two tensors named {}", quote(*name));
  }

  Index index;
  Dict tensors;
  const std::uint64_t data_offset = start.size() + header_size;
  for (const SafetensorsEntry& entry : entries) {
    Tensor tensor = make_tensor(entry);
    Blob& blob = index.blobs.emplace_back(
        Blob{entry.name, source, data_offset + entry.offset, entry.size, entry.size});
    blob.storage = tensor.storage;
    tensors.entries.emplace_back(entry.name, std::move(tensor));
  }
  const auto own = metadata.lower_bound(std::string(kOwnPrefix));
  if (own != metadata.end() && own->first.starts_with(kOwnPrefix)) {
    index.checksummed = is_digest_sound(entries, metadata);
    if (index.checksummed) {
      apply_own_metadata(by_name, metadata, index.blobs, tensors.entries);
    } else if (check) {
      fail<DamagedError>(
          "{} does not match its checksum (if another tool changed the tensors and kept the "
          "'waypost.*' metadata, mend the file in Python with "
          "waypost.save(waypost.load(path, verify=False), path))",
          kHeader);
    }
  }
  std::sort(index.blobs.begin(), index.blobs.end(), [](const Blob& a, const Blob& b) {
    return std::pair(a.offset, a.size) < std::pair(b.offset, b.size);
  });
  check_coverage(index.blobs, data_offset, source->size());
  index.root = std::move(tensors);
  return index;
}

}  // namespace waypost
