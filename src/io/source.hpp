// Where stored bytes are read from.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "io/file_system.hpp"

namespace waypost {

// Random access to a fixed number of bytes, from several threads at once.
class Source {
 public:
  virtual ~Source() = default;

  virtual std::uint64_t size() const = 0;
  // Fills `into` up to the end of the source. Throws IoError, or DamagedError if the file shrank.
  virtual void read(std::uint64_t offset, std::span<std::byte> into, Cache cache) const = 0;
  virtual bool is_cached(std::uint64_t /*offset*/, std::uint64_t /*size_bytes*/) const {
    return true;
  }
  // A private, writable view of all the bytes. Null if there can be none.
  virtual std::shared_ptr<std::byte> map() const { return nullptr; }

  // Shorter than `size_bytes` only at the end of the source.
  std::string read_string(std::uint64_t offset, std::uint64_t size_bytes) const;
};

// Goes on reading the same file if its name is removed or replaced.
std::shared_ptr<Source> open_source(FileSystem& fs, const Path& path);
// The same for a file that is known to be a regular one.
std::shared_ptr<Source> file_source(std::unique_ptr<File> file);

// The caller keeps `bytes` alive.
std::shared_ptr<Source> memory_source(std::span<const std::byte> bytes);

inline std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}

}  // namespace waypost
