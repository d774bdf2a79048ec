#include "format/zip/reader.hpp"

#include <algorithm>

#include "format/little_endian.hpp"
#include "io/crc32.hpp"
#include "value/limits.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

constexpr const char* kDirectory = "the zip directory record";

struct End {
  std::uint64_t directory_offset = 0;
  std::uint64_t directory_size = 0;
  bool bare = false;  // It has no comment, and nothing follows it.
};

// Some writers leave a comment or padding after the end record.
End read_end(const Source& source, bool has_trailer) {
  constexpr std::size_t kLocatorBytes = 20;
  const std::uint64_t reach =
      kLocatorBytes + kEndBytes + (has_trailer ? kTrailerBytes : 0x10000 + 4096);
  const std::uint64_t tail_offset = source.size() - std::min(source.size(), reach);
  const std::string tail = source.read_string(tail_offset, reach);
  const std::size_t at =
      tail.size() < kEndBytes + (has_trailer ? kTrailerBytes : 0)
          ? std::string::npos
          : tail.rfind("PK\5\6", tail.size() - kEndBytes - (has_trailer ? kTrailerBytes : 0));
  if (at == std::string::npos) {
    fail<DamagedError>("{} is missing from the end of the file, which may be cut short",
                       kDirectory);
  }
  Cursor in(std::string_view(tail).substr(at + 12), kDirectory);
  End end;
  end.directory_size = in.get<std::uint32_t>();
  end.directory_offset = in.get<std::uint32_t>();
  end.bare = in.get<std::uint16_t>() == 0 && in.remaining() == 0;

  if (at >= kLocatorBytes) {
    Cursor locator(std::string_view(tail).substr(at - kLocatorBytes), kDirectory);
    if (locator.get<std::uint32_t>() == kLocator64Signature) {
      locator.take(4);
      const std::string record = source.read_string(locator.get<std::uint64_t>(), 56);
      Cursor end64(record, kDirectory);
      if (end64.get<std::uint32_t>() != kEnd64Signature) {
        fail<DamagedError>("{} is not where the end of the file says", kDirectory);
      }
      end64.take(36);
      end.directory_size = end64.get<std::uint64_t>();
      end.directory_offset = end64.get<std::uint64_t>();
    }
  }
  if (end.directory_offset > source.size() ||
      end.directory_size > source.size() - end.directory_offset) {
    fail<DamagedError>("{} lies outside the file", kDirectory);
  }
  return end;
}

// Returns the directory, which the trailer's checksum covers.
std::string check_trailer(const Source& source, const End& end) {
  constexpr std::uint64_t kEndRecordsBytes = 56 + 20 + kEndBytes + kTrailerBytes;
  const bool fits = source.size() - end.directory_offset - end.directory_size == kEndRecordsBytes;
  std::string bytes = fits ? source.read_string(end.directory_offset, source.size()) : "";
  const std::string_view covered = std::string_view(bytes).substr(0, bytes.size() - kCrcTextBytes);
  if (!fits || !bytes.ends_with(crc_text(crc32(bytes_of(covered))))) {
    fail<DamagedError>("{} does not match its checksum", kDirectory);
  }
  const std::string_view version = covered.substr(covered.size() - 4, 3);
  if (version > compose("{:03}", kFormatVersion)) {
    fail<Error>("the file has format version {}; upgrade Waypost to read it", printable(version));
  }
  bytes.resize(end.directory_size);
  return bytes;
}

// Replaces each of the numbers that overflowed with its value from the zip64 field.
void widen(std::string_view extra, std::initializer_list<std::uint64_t*> numbers) {
  for (Cursor fields(extra, kDirectory); fields.remaining() >= 4;) {
    const auto id = fields.get<std::uint16_t>();
    const std::size_t size = fields.get<std::uint16_t>();
    Cursor field(fields.take(std::min(size, fields.remaining())), kDirectory);
    for (std::uint64_t* number : numbers) {
      if (id == kZip64Field && *number == kOverflow32) {
        *number = field.get<std::uint64_t>();
      }
    }
  }
}

struct CentralHeader {
  ZipEntry entry;
  bool decodable = false;  // The record is not encrypted, and is stored as it is or deflated.
};

CentralHeader read_central_header(Cursor& in) {
  if (in.get<std::uint32_t>() != kCentralSignature) {
    fail<DamagedError>("{} is malformed", kDirectory);
  }
  in.take(4);
  const auto flags = in.get<std::uint16_t>();
  const auto method = in.get<std::uint16_t>();
  in.take(4);
  ZipEntry entry;
  entry.crc = in.get<std::uint32_t>();
  entry.stored_size = in.get<std::uint32_t>();
  entry.size = in.get<std::uint32_t>();
  const auto name_size = in.get<std::uint16_t>();
  const auto extra_size = in.get<std::uint16_t>();
  const auto comment_size = in.get<std::uint16_t>();
  in.take(8);
  entry.header_offset = in.get<std::uint32_t>();
  entry.name = in.take(name_size);
  widen(in.take(extra_size), {&entry.size, &entry.stored_size, &entry.header_offset});
  in.take(comment_size);

  entry.deflated = method == 8;
  return {std::move(entry), (flags & 1U) == 0 && (method == 0 || method == 8)};
}

ZipEntry read_decodable_entry(Cursor& in) {
  CentralHeader header = read_central_header(in);
  ZipEntry& entry = header.entry;
  if (!header.decodable) {
    fail<DamagedError>("record {} is encrypted, or compressed by a method other than deflate",
                       quote(entry.name));
  }
  constexpr std::uint64_t kBestDeflateRatio = 1032;
  if (entry.deflated ? entry.size / kBestDeflateRatio > entry.stored_size
                     : entry.size != entry.stored_size) {
    fail<DamagedError>("record {} claims a size that its bytes cannot hold", quote(entry.name));
  }
  return std::move(entry);
}

// Keeps the entries of the folder that holds the pickle. Re-zipping can add others, and folders.
void strip_folder(std::vector<ZipEntry>& entries) {
  std::optional<std::string> folder;
  for (const ZipEntry& entry : entries) {
    const std::string prefix = entry.name.substr(0, entry.name.rfind('/') + 1);
    const std::string_view base = std::string_view(entry.name).substr(prefix.size());
    if ((base == "data.pkl" || base == "model.json") &&
        (!folder || prefix.size() < folder->size())) {
      folder = prefix;
    }
  }
  if (!folder) {
    throw DamagedError("the record 'data.pkl' is missing");
  }
  std::erase_if(entries, [&](const ZipEntry& entry) {
    return !entry.name.starts_with(*folder) || entry.name.ends_with('/');
  });
  for (ZipEntry& entry : entries) {
    entry.name.erase(0, folder->size());
  }
}

std::uint64_t foreign_data_offset(const Source& source, const ZipEntry& entry) {
  const std::string header = source.read_string(entry.header_offset, kLocalHeaderBytes);
  Cursor in(header, "a record's header");
  if (header.size() < kLocalHeaderBytes || in.get<std::uint32_t>() != kLocalSignature) {
    fail<DamagedError>("the header of record {} is missing", quote(entry.name));
  }
  in.take(22);
  const std::uint64_t name_size = in.get<std::uint16_t>();
  return entry.header_offset + kLocalHeaderBytes + name_size + in.get<std::uint16_t>();
}

}  // namespace

ZipIndex read_zip_index(const Source& source) {
  ZipIndex index;
  index.has_trailer = ends_like_ours(source);
  const End end = read_end(source, index.has_trailer);
  if (!index.has_trailer && !end.bare && starts_like_ours(source)) {
    fail<DamagedError>("{} has lost its checksum", kDirectory);
  }
  const std::string bytes = index.has_trailer
                                ? check_trailer(source, end)
                                : source.read_string(end.directory_offset, end.directory_size);
  for (Cursor in(bytes, kDirectory); in.remaining() > 0;) {
    index.entries.push_back(read_decodable_entry(in));
  }
  strip_folder(index.entries);
  std::stable_sort(index.entries.begin(), index.entries.end(),
                   [](const auto& a, const auto& b) { return a.header_offset < b.header_offset; });

  std::uint64_t position = 0;
  for (ZipEntry& entry : index.entries) {
    const bool inside = entry.header_offset >= position && entry.header_offset < source.size();
    if (inside) {
      entry.data_offset = index.has_trailer ? entry.header_offset + local_header(entry).size()
                                            : foreign_data_offset(source, entry);
    }
    if (!inside || entry.data_offset > end.directory_offset ||
        entry.stored_size > end.directory_offset - entry.data_offset) {
      fail<DamagedError>("record {} overlaps another, or lies outside the file", quote(entry.name));
    }
    position = entry.data_offset + entry.stored_size +
               (index.has_trailer ? data_descriptor(entry).size() : 0);
  }
  return index;
}

std::vector<std::string> list_zip_names(const Source& source) {
  const End end = read_end(source, false);
  const std::string bytes = source.read_string(end.directory_offset, end.directory_size);
  std::vector<std::string> names;
  for (Cursor in(bytes, kDirectory); in.remaining() > 0;) {
    names.push_back(read_central_header(in).entry.name);
  }
  if (names.empty()) {  // The file starts with a record, so its directory must list one.
    fail<DamagedError>("{} is empty", kDirectory);
  }
  return names;
}

bool starts_like_ours(const Source& source) {
  const std::string name = std::string(kZipFolder).append(kRecordEntry);
  return source.read_string(kLocalHeaderBytes, name.size()) == name;
}

bool ends_like_ours(const Source& source) {
  if (source.size() < kEndBytes + kTrailerBytes) {
    return false;
  }
  // The length of the comment is part of the mark, since data can end in any text.
  std::string mark;
  put<std::uint16_t>(mark, kTrailerBytes);
  mark += kTrailerPrefix;
  return source.read_string(source.size() - kTrailerBytes - 2, mark.size()) == mark;
}

std::vector<ZipEntry> walk_own_entries(const Source& source, std::size_t most) {
  constexpr std::size_t kLongestHeader = 256;
  std::vector<ZipEntry> entries;
  try {
    for (std::uint64_t offset = 0; entries.size() < most;) {
      const std::string bytes = source.read_string(offset, kLongestHeader);
      Cursor in(bytes, "a record's header");
      in.take(22);
      ZipEntry entry;
      entry.header_offset = offset;
      entry.size = in.get<std::uint32_t>();
      const auto name_size = in.get<std::uint16_t>();
      const auto extra_size = in.get<std::uint16_t>();
      entry.name = in.take(name_size).substr(std::min<std::size_t>(name_size, kZipFolder.size()));
      widen(in.take(extra_size), {&entry.size});
      if (!bytes.starts_with(local_header(entry))) {
        break;
      }
      entry.data_offset = offset + in.position();
      entries.push_back(entry);
      offset =
          entry.data_offset + std::min(entry.size, source.size()) + data_descriptor(entry).size();
    }
  } catch (const EndsEarly&) {
    // What was found so far stands.
  }
  return entries;
}

std::optional<std::string> read_own_entry(const Source& source, ZipEntry entry) {
  if (entry.size > std::min(source.size(), kMaxPickleBytes)) {
    return std::nullopt;
  }
  std::string bytes =
      source.read_string(entry.data_offset, entry.size + data_descriptor(entry).size());
  const std::string_view contents = std::string_view(bytes).substr(0, entry.size);
  entry.crc = crc32(bytes_of(contents));
  if (std::string_view(bytes).substr(contents.size()) != data_descriptor(entry)) {
    return std::nullopt;
  }
  bytes.resize(entry.size);
  return bytes;
}

}  // namespace waypost
