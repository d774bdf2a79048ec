// Where stored bytes are read from.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "io/file_system.hpp"

namespace waypost {

// A Source gives random access to a fixed number of bytes. Several threads may read at once, unless
// the subclass says otherwise.
class Source {
 public:
  virtual ~Source() = default;

  virtual std::uint64_t size() const = 0;
  // Fills `into` up to the end of the source. Throws IoError, or DamagedError if the file shrank.
  virtual void read(std::uint64_t offset, std::span<std::byte> into, Cache cache) const = 0;
  virtual bool is_cached(std::uint64_t /*offset*/, std::uint64_t /*size_bytes*/) const {
    return true;
  }
  // Returns a private, writable view of all the bytes, or null if there can be none.
  virtual std::shared_ptr<std::byte> map() const { return nullptr; }

  // The result is shorter than `size_bytes` only at the end of the source.
  std::string read_string(std::uint64_t offset, std::uint64_t size_bytes) const;
};

// The source goes on reading the same file if its name is removed or replaced.
std::shared_ptr<Source> open_source(FileSystem& fs, const Path& path);
// `file` is known to be a regular file.
std::shared_ptr<Source> file_source(std::unique_ptr<File> file);

// The range must lie within `whole`. It is always read through the cache, and cannot be mapped.
std::shared_ptr<Source> slice_source(std::shared_ptr<const Source> whole, std::uint64_t offset,
                                     std::uint64_t size_bytes);

// The caller keeps `bytes` alive.
std::shared_ptr<Source> memory_source(std::span<const std::byte> bytes);

inline std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}

}  // namespace waypost
