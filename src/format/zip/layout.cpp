#include "format/zip/layout.hpp"

#include <algorithm>

#include "format/little_endian.hpp"
#include "io/crc32.hpp"
#include "io/memory.hpp"
#include "io/source.hpp"
#include "value/messages.hpp"

namespace waypost {
namespace {

constexpr std::uint64_t kDataAlignment = 64;
constexpr std::uint16_t kZip64Version = 45;

bool overflows(std::uint64_t number) { return number >= kOverflow32; }

std::uint32_t clamped(std::uint64_t number) {
  return static_cast<std::uint32_t>(std::min<std::uint64_t>(number, kOverflow32));
}

// The fields that local and central headers share.
void put_common(std::string& out, const ZipEntry& entry, std::uint32_t crc, std::size_t extra) {
  constexpr std::uint16_t kDescriptorAndUtf8 = 0x0808;
  constexpr std::uint16_t kFirstOfJanuary1980 = 0x21;
  put<std::uint16_t>(out,
                     overflows(std::max(entry.size, entry.header_offset)) ? kZip64Version : 20);
  put<std::uint16_t>(out, kDescriptorAndUtf8);
  put<std::uint16_t>(out, 0);  // Stored.
  put<std::uint16_t>(out, 0);  // Time.
  put<std::uint16_t>(out, kFirstOfJanuary1980);
  put<std::uint32_t>(out, crc);
  put<std::uint32_t>(out, clamped(entry.size));
  put<std::uint32_t>(out, clamped(entry.size));
  put<std::uint16_t>(out, static_cast<std::uint16_t>(kZipFolder.size() + entry.name.size()));
  put<std::uint16_t>(out, static_cast<std::uint16_t>(extra));
}

// Holds those of the numbers that overflow.
std::string zip64_field(std::initializer_list<std::uint64_t> numbers) {
  std::string body;
  for (const std::uint64_t number : numbers) {
    if (overflows(number)) {
      put<std::uint64_t>(body, number);
    }
  }
  std::string field;
  if (!body.empty()) {
    put<std::uint16_t>(field, kZip64Field);
    put<std::uint16_t>(field, static_cast<std::uint16_t>(body.size()));
  }
  return field + body;
}

void put_central_header(std::string& out, const ZipEntry& entry) {
  const std::string extra = zip64_field({entry.size, entry.size, entry.header_offset});
  put<std::uint32_t>(out, kCentralSignature);
  put<std::uint16_t>(out, kZip64Version);
  put_common(out, entry, entry.crc, extra.size());
  out.append(10, '\0');  // Comment length, disk and attributes.
  put<std::uint32_t>(out, clamped(entry.header_offset));
  out.append(kZipFolder).append(entry.name).append(extra);
}

void put_end_records(std::string& out, std::uint64_t count, std::uint64_t offset) {
  const std::uint64_t size = out.size();
  put<std::uint32_t>(out, kEnd64Signature);
  put<std::uint64_t>(out, 44);  // The length of the rest of this record.
  put<std::uint16_t>(out, kZip64Version);
  put<std::uint16_t>(out, kZip64Version);
  out.append(8, '\0');  // Disks.
  for (const std::uint64_t number : {count, count, size, offset}) {
    put<std::uint64_t>(out, number);
  }

  put<std::uint32_t>(out, kLocator64Signature);
  put<std::uint32_t>(out, 0);
  put<std::uint64_t>(out, offset + size);
  put<std::uint32_t>(out, 1);

  const auto short_count = static_cast<std::uint16_t>(std::min<std::uint64_t>(count, 0xFFFF));
  put<std::uint32_t>(out, kEndSignature);
  out.append(4, '\0');  // Disks.
  put<std::uint16_t>(out, short_count);
  put<std::uint16_t>(out, short_count);
  put<std::uint32_t>(out, clamped(size));
  put<std::uint32_t>(out, clamped(offset));
  put<std::uint16_t>(out, kTrailerBytes);
}

// Where the padding starts that aligns the entry's data.
std::uint64_t end_of_local_fields(const ZipEntry& entry) {
  return entry.header_offset + kLocalHeaderBytes + kZipFolder.size() + entry.name.size() +
         zip64_field({entry.size, entry.size}).size() + 4;
}

}  // namespace

std::uint64_t data_offset_of(const ZipEntry& entry) {
  return round_up(end_of_local_fields(entry), kDataAlignment);
}

std::uint64_t directory_bytes(std::span<const ZipEntry> entries) {
  static const std::uint64_t when_empty = directory({}, 0).size();
  std::uint64_t size = when_empty;
  for (const ZipEntry& entry : entries) {
    size += kCentralHeaderBytes + kZipFolder.size() + entry.name.size() +
            zip64_field({entry.size, entry.size, entry.header_offset}).size();
  }
  return size;
}

std::string local_header(const ZipEntry& entry) {
  const std::string zip64 = zip64_field({entry.size, entry.size});
  const std::size_t padding = data_offset_of(entry) - end_of_local_fields(entry);
  std::string out;
  out.reserve(data_offset_of(entry) - entry.header_offset);
  put<std::uint32_t>(out, kLocalSignature);
  put_common(out, entry, 0, zip64.size() + 4 + padding);
  out.append(kZipFolder).append(entry.name).append(zip64).append("FB");  // torch's padding field.
  put<std::uint16_t>(out, static_cast<std::uint16_t>(padding));
  out.append(padding, 'Z');
  return out;
}

std::string data_descriptor(const ZipEntry& entry) {
  std::string out;
  put<std::uint32_t>(out, 0x08074B50);
  put<std::uint32_t>(out, entry.crc);
  for (int copy = 0; copy < 2; ++copy) {
    if (overflows(entry.size)) {
      put<std::uint64_t>(out, entry.size);
    } else {
      put<std::uint32_t>(out, clamped(entry.size));
    }
  }
  return out;
}

std::string directory(std::span<const ZipEntry> entries, std::uint64_t offset) {
  std::string out;
  for (const ZipEntry& entry : entries) {
    put_central_header(out, entry);
  }
  put_end_records(out, entries.size(), offset);
  out += compose("{}{:03} ", kTrailerPrefix, kFormatVersion);
  out += crc_text(crc32(bytes_of(out)));
  return out;
}

std::string digest(std::span<const ZipEntry> entries) {
  std::uint32_t sum = 0;
  std::string facts;
  for (const ZipEntry& entry : entries) {
    if (entry.name != kDigestEntry) {
      facts = entry.name;
      put<std::uint64_t>(facts, entry.size);
      put<std::uint32_t>(facts, entry.crc);
      sum += crc32(bytes_of(facts));
    }
  }
  return crc_text(sum);
}

}  // namespace waypost
