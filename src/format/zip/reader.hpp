// Finds the records of a zip file. All throw DamagedError or IoError.
#pragma once

#include <optional>
#include <vector>

#include "format/zip/layout.hpp"
#include "io/source.hpp"

namespace waypost {

struct ZipIndex {
  std::vector<ZipEntry> entries;  // In file order. They lie within the file, and do not overlap.
  bool has_trailer = false;       // Laid out by Waypost, with the directory's checksum intact.
};

ZipIndex read_zip_index(const Source& source);

// Returns the full name of every record of any zip file, however the records are stored.
std::vector<std::string> list_zip_names(const Source& source);

// A Waypost file has a mark at each end, and damage may have taken either one.
bool starts_like_ours(const Source& source);
bool ends_like_ours(const Source& source);

// Finds up to `most` entries of a Waypost file from its start, without using the directory.
// The last may reach past the end of the file.
std::vector<ZipEntry> walk_own_entries(const Source& source, std::size_t most);

// Returns the contents of an entry from that walk, if they are whole and match their checksum.
std::optional<std::string> read_own_entry(const Source& source, ZipEntry entry);

}  // namespace waypost
