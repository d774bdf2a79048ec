// The bytes that Waypost puts around the records of a zip file. They follow from each record's
// name, size, position and checksum, so a reader can tell if any of them has changed.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "format/version.hpp"
#include "io/crc32.hpp"

namespace waypost {

inline constexpr std::string_view kZipFolder = "archive/";
inline constexpr std::string_view kRecordEntry = ".waypost/record";  // Always the first.
inline constexpr std::string_view kNotesEntry = ".waypost/notes";
inline constexpr std::string_view kInfoEntry = ".waypost/info";
inline constexpr std::string_view kDigestEntry = ".waypost/digest";  // Always the last.

inline constexpr std::uint32_t kLocalSignature = 0x04034B50;
inline constexpr std::uint32_t kCentralSignature = 0x02014B50;
inline constexpr std::uint32_t kEndSignature = 0x06054B50;
inline constexpr std::uint32_t kEnd64Signature = 0x06064B50;
inline constexpr std::uint32_t kLocator64Signature = 0x07064B50;
inline constexpr std::uint32_t kOverflow32 = 0xFFFFFFFF;
inline constexpr std::uint16_t kZip64Field = 1;
inline constexpr std::size_t kLocalHeaderBytes = 30;
inline constexpr std::size_t kCentralHeaderBytes = 46;
inline constexpr std::size_t kEndBytes = 22;

// The trailer is the zip comment that ends a Waypost file:
// "waypost <version, 3 digits> <CRC of all from the directory to here, 8 hex digits>".
inline constexpr std::string_view kTrailerPrefix = "waypost ";
inline constexpr std::size_t kTrailerBytes = 20;

struct ZipEntry {
  std::string name;  // Within the folder.
  std::uint64_t size = 0;
  std::uint64_t header_offset = 0;
  std::uint64_t data_offset = 0;
  std::uint64_t stored_size = 0;
  std::uint32_t crc = 0;
  bool deflated = false;
};

// The header is padded so that the data starts on a multiple of 64.
std::string local_header(const ZipEntry& entry);
std::uint64_t data_offset_of(const ZipEntry& entry);
// The descriptor comes after the data and holds its checksum, so a file is written in one pass.
std::string data_descriptor(const ZipEntry& entry);
// Returns the central directory, the end records and the trailer.
std::string directory(std::span<const ZipEntry> entries, std::uint64_t offset);
std::uint64_t directory_bytes(std::span<const ZipEntry> entries);

// The digest covers the names, sizes and checksums of all other entries in any order, so it
// survives re-zipping.
std::string digest(std::span<const ZipEntry> entries);

}  // namespace waypost
